"""Fills the table of layers from graphs."""

from __future__ import annotations

from collections.abc import Sequence

from torch import fx, nn

from fxquant.analysis.layers import cache_appends, find_layers, producers
from fxquant.config.dtypes import Role
from fxquant.config.fields import class_name
from fxquant.ir.annotations import module_of
from fxquant.ir.layers import LAYER_OPS, Layer, bias_of, kind_of, takes_activations, takes_bias, weight_of
from fxquant.ir.program import Program
from fxquant.ir.signature import TensorType
from fxquant.ir.table import ActivationType, CacheEntry, LayerEntry, LayerTable
from fxquant.ir.types import dtype_of, is_tensor, sample_shape, shape_of


def table_of(programs: Sequence[Program]) -> LayerTable:
    """Of a model that consists of these programs. The first one says what the model is."""
    first = programs[0]
    table = LayerTable([], [], {}, first.metadata, first.carried, first.signature.is_causal_lm)
    for program in programs:
        entries = {node: _entry(program, node, layer) for node, layer in find_layers(program).items()}
        table.layers += entries.values()
        table.module_classes |= program.module_classes
        for name, (_, new) in named_caches(program).items():
            sources = [entries[node] for node in producers(new) if node in entries]
            table.caches.append(CacheEntry(name, ActivationType(shape_of(new), dtype_of(new)), sources))
    return table


def named_caches(program: Program) -> dict[str, tuple[fx.Node, fx.Node]]:
    """(append, new values) of each tensor of the KV cache."""
    caches: dict[str, tuple[fx.Node, fx.Node]] = {}
    for index, (append, new) in enumerate(cache_appends(program)):
        side = "value" if index % 2 else "key"
        name = f"{module_of(append)}.{side}_cache".lstrip(".")
        if name in caches:  # one module serves several layers
            name = f"{module_of(append)}.{index // 2}.{side}_cache".lstrip(".")
        caches[name] = (append, new)
    return caches


def layer_classes(program: Program, node: fx.Node, layer: Layer) -> tuple[str, ...]:
    """The classes that type rules see: the module's own, then the torch.nn class of its operator."""
    if layer.role is Role.attention:
        return ()
    path = layer.name
    while path not in program.module_classes and path:
        path = path.rpartition(".")[0]
    own = [name for name in program.module_classes.get(path, ()) if name != class_name(nn.Module)]
    return (*own, class_name(getattr(nn, LAYER_OPS[node.target][1])))


def _entry(program: Program, node: fx.Node, layer: Layer) -> LayerEntry:
    entry = LayerEntry(layer, layer_classes(program, node, layer), None, output=_activation_type(node))
    if layer.kind == "matmul":
        entry.inputs = tuple(map(_activation_type, node.args))
        return entry
    weight = weight_of(node)
    entry.weight = TensorType(sample_shape(weight), dtype_of(weight))
    entry.is_tied = len(weight.users) > 1
    entry.has_bias = program.constant(bias_of(node)) is not None
    entry.lacks_bias = takes_bias(node) and bias_of(node) is None
    if takes_activations(node):
        source = node.all_input_nodes[0]
        entry.inputs, entry.reads = (_activation_type(source),), source
        entry.reads_residual = any(kind_of(other) == "embedding" for other in producers(source))
    elif layer.kind == "experts":
        entry.why_activations_stay_float = "its weights are gathered"
    return entry


def _activation_type(value: fx.node.Argument) -> ActivationType | None:
    return ActivationType(shape_of(value), dtype_of(value)) if is_tensor(value) else None
