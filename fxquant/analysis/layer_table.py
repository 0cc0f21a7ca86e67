"""Fills the table of layers from graphs."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Container, Sequence

from torch import fx, nn

from fxquant.analysis.layers import cache_appends, find_layers, is_residual, producers
from fxquant.analysis.operators import operator_names
from fxquant.compat.torch_api import storage_key
from fxquant.config.dtypes import Role
from fxquant.config.fields import class_name
from fxquant.ir.annotations import module_of
from fxquant.ir.layers import LAYER_OPS, Layer, bias_of, takes_activations, takes_bias, weight_of
from fxquant.ir.program import Program
from fxquant.ir.signature import TensorType
from fxquant.ir.table import ActivationType, CacheEntry, LayerEntry, LayerTable
from fxquant.ir.types import dtype_of, is_tensor, sample_shape, shape_of


def table_of(programs: Sequence[Program], within: LayerTable | None = None) -> LayerTable:
    """Of a model that consists of these programs. The first one says what the model is.

    A graph that holds only a part of a model cannot show a lone head's role, or what layers in other graphs read.
    `within` is the whole model's table, from its modules or a run. It then supplies those, and says what the model is.
    """
    first = programs[0]
    model = within or LayerTable([], [], {}, first.metadata, first.carried, first.signature.is_causal_lm)
    table = LayerTable([], [], dict(model.module_classes), model.metadata, model.carried, model.is_causal_lm)
    table.signature = first.signature if within is None and len(programs) == 1 else None
    readers = collections.Counter(
        w for program in programs for w in set(map(storage_key, program.weights.values()))
    )
    for program in programs:
        graph = object()  # what a layer reads goes by its name, as a node would keep its program alive
        entries = {node: _entry(program, node, layer, graph) for node, layer in find_layers(program).items()}
        for node, entry in entries.items():
            if entry.weight is not None:
                weight = program.weight(weight_of(node))
                entry.is_tied = len(weight_of(node).users) > 1 or readers[storage_key(weight)] > 1
                if entry.layer.kind == "linear":
                    table.weights[entry.name] = weight
        table.layers += entries.values()
        table.operators += operator_names(program).values()
        table.module_classes |= program.module_classes
        for name, (_, new) in named_caches(program).items():
            sources = [entries[node] for node in producers(new) if node in entries]
            table.caches.append(CacheEntry(name, ActivationType(shape_of(new), dtype_of(new)), sources))
    for entry, known in zip(table.layers, model.look_up(e.layer for e in table.layers), strict=True):
        if known is not None and known.weight and entry.weight and known.weight.shape == entry.weight.shape:
            _complete(entry, known)
    return table


def _complete(entry: LayerEntry, known: LayerEntry) -> None:
    entry.is_tied |= known.is_tied
    if known.is_guessed:
        entry.layer = dataclasses.replace(entry.layer, role=entry.layer.role or known.layer.role)
    else:
        entry.layer, entry.reads, entry.reads_residual = known.layer, known.reads, known.reads_residual


def named_caches(program: Program) -> dict[str, tuple[fx.Node, fx.Node]]:
    """(append, new values) of each tensor of the KV cache."""
    states = {present: state for state, _, present in program.states}
    caches: dict[str, tuple[fx.Node, fx.Node]] = {}
    for append, new in cache_appends(program):
        state = states[append]
        caches[cache_name(module_of(append), state.layer, state.kind, caches)] = (append, new)
    return caches


def cache_name(module: str, layer: int, side: str, taken: Container[str]) -> str:
    name = f"{module}.{side}_cache".lstrip(".")
    # One module may serve several layers.
    return f"{module}.{layer}.{side}_cache".lstrip(".") if name in taken else name


def layer_classes(program: Program, node: fx.Node, layer: Layer) -> tuple[str, ...]:
    """The classes that type rules see: the module's own, then the torch.nn class of its operator."""
    if layer.role is Role.attention:
        return ()
    path = layer.name
    while path not in program.module_classes and path:
        path = path.rpartition(".")[0]
    own = [name for name in program.module_classes.get(path, ()) if name != class_name(nn.Module)]
    return (*own, class_name(getattr(nn, LAYER_OPS[node.target][1])))


def _entry(program: Program, node: fx.Node, layer: Layer, graph: object) -> LayerEntry:
    entry = LayerEntry(layer, layer_classes(program, node, layer), None, output=_activation_type(node))
    if layer.kind == "matmul":
        entry.inputs = tuple(map(_activation_type, node.args))
        return entry
    weight = weight_of(node)
    entry.weight = TensorType(sample_shape(weight), dtype_of(weight))
    entry.has_bias = program.constant(bias_of(node)) is not None
    entry.lacks_bias = takes_bias(node) and bias_of(node) is None
    if takes_activations(node):
        source = node.all_input_nodes[0]
        entry.inputs, entry.reads = (_activation_type(source),), (graph, source.name)
        entry.reads_residual = is_residual(source)
    elif layer.kind == "experts":
        entry.why_activations_stay_float = "its weights are gathered"
    elif layer.kind == "recurrent":
        entry.why_activations_stay_float = "it multiplies a recurrence's own state"
    return entry


def _activation_type(value: fx.node.Argument) -> ActivationType | None:
    return ActivationType(shape_of(value), dtype_of(value)) if is_tensor(value) else None
