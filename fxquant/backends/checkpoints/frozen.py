"""The table of a frozen program's layers: what its graph does to each weight, to activations and to the KV cache."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, fx

from fxquant.analysis.layers import is_residual, producers
from fxquant.backends.exports.state_dict import Weight
from fxquant.errors import ExportError
from fxquant.ir import ops
from fxquant.ir.annotations import module_of
from fxquant.ir.dataflow import CLAMPS, sole_user, value_users
from fxquant.ir.layers import (
    CACHE,
    LAYER,
    LayerPlan,
    Quantizer,
    grid_of,
    kind_of,
    layer_nodes,
    layer_of,
    params_of,
    takes_activations,
    weight_of,
)
from fxquant.ir.program import Program, argument
from fxquant.ir.signature import TensorType
from fxquant.ir.table import ActivationType, CacheEntry, LayerEntry, LayerTable
from fxquant.ir.types import dtype_of, sample_shape, shape_of
from fxquant.numerics.grid import QParams
from fxquant.numerics.tensor import QuantizedTensor


class Activation(NamedTuple):
    quantizer: Quantizer
    params: QParams

    def nvfp4_outer_scale(self) -> Tensor:
        if self.params.outer_scale is None:
            raise ExportError("NVFP4 activations need a calibrated outer scale. Quantize again, with data.")
        return self.params.outer_scale


class Cache(NamedTuple):
    module: str  # the attention module
    is_key: bool
    activation: Activation
    projection: str  # the first layer that feeds it, if any is known


class FrozenLayer(NamedTuple):
    entry: LayerEntry
    weight: Weight
    input: Activation | None
    output: Activation | None


class FrozenTable:
    """`layers` has the values behind the table's entries, by their weights' names in the state_dict."""

    def __init__(self, program: Program, weights: Mapping[str, Weight], format: str) -> None:
        _refuse_other_activations(program, format)
        self._program = program
        self._nodes = {layer_of(node).name: node for node in layer_nodes(program) if kind_of(node)}
        self._entries = {name: _entry(node) for name, node in self._nodes.items()}
        self.table = LayerTable(
            list(self._entries.values()),
            module_classes=program.module_classes,
            metadata=program.metadata,
            is_causal_lm=program.signature.is_causal_lm,
        )
        self.layers = {
            name: self._layer(module, weight)
            for name, weight in weights.items()
            if (module := name.removesuffix(".weight")) in self._nodes
        }
        self.caches: list[Cache] = []
        for node in program.outputs:
            if isinstance(node, fx.Node) and node.target is ops.aten.cat.default:
                self._add_cache(node)

    def _layer(self, name: str, weight: Weight) -> FrozenLayer:
        entry, node = self._entries[name], self._nodes[name]
        input, output = _input_of(self._program, node), _output_of(self._program, node)
        calls = (user for user in weight.users if LAYER.get(user) == entry.layer)
        if (input or output) and not all(_same(_input_of(self._program, call), input) for call in calls):
            raise ExportError(f"{name} is called with several input scales, and has room for one.")
        entry.plan = LayerPlan(
            weight=Quantizer(weight.value.grid) if isinstance(weight.value, QuantizedTensor) else None,
            inputs=(input.quantizer,) if input else (),
            output=output.quantizer if output else None,
        )
        return FrozenLayer(entry, weight, input, output)

    def _add_cache(self, append: fx.Node) -> None:
        cache = CacheEntry(
            CACHE.get(append, append.name), ActivationType(shape_of(append), dtype_of(append)), []
        )
        self.table.caches.append(cache)
        if not CACHE.has(append):
            return
        new = argument(append, "tensors")[1]
        activation = _activation(self._program, new)
        assert activation is not None
        names = [layer_of(node).name for node in producers(new) if LAYER.has(node)]
        cache.producers = [self._entries[name] for name in names if name in self._entries]
        cache.quantizer = activation.quantizer
        module, _, side = cache.name.rpartition(".")
        projection = cache.producers[0].name if cache.producers else ""
        self.caches.append(Cache(module, side.startswith("key"), activation, projection))


def _entry(node: fx.Node) -> LayerEntry:
    weight, source = weight_of(node), node.all_input_nodes[0]
    entry = LayerEntry(layer_of(node), (), TensorType(sample_shape(weight), dtype_of(weight)))
    while source.target in (ops.quantize, ops.dequantize, ops.fake_quantize):
        source = source.all_input_nodes[0]
    entry.reads, entry.is_tied = source, len(weight.users) > 1
    entry.reads_residual = is_residual(source)
    return entry


def _same(a: Activation | None, b: Activation | None) -> bool:
    if a is None or b is None:
        return a is b
    return a.quantizer == b.quantizer and a.params.equals(b.params)


def _activation(program: Program, node: fx.Node) -> Activation | None:
    if node.target in (ops.quantize, ops.dequantize):
        return Activation(Quantizer(grid_of(node)), params_of(program, node).map(lambda part: part.cpu()))
    if node.target in (ops.fake_quantize, ops.cache_encode):
        outer = program.constant(argument(node, "outer_scale")) if node.target is ops.fake_quantize else None
        params = QParams(outer_scale=outer).map(lambda part: part.cpu())
        return Activation(Quantizer(grid_of(node), is_dynamic=True), params)
    return None


def _input_of(program: Program, layer: fx.Node) -> Activation | None:
    return _activation(program, layer.all_input_nodes[0]) if takes_activations(layer) else None


def _output_node(layer: fx.Node) -> fx.Node | None:
    """The rounded values that stand for a layer's output, unless they are just the next layers' input."""
    node = sole_user(layer)
    if node is not None and node.target in CLAMPS:
        node = sole_user(node)
    if node is not None and node.target is ops.quantize:
        node = sole_user(node)
    is_rounded = node is not None and node.target in (ops.dequantize, ops.fake_quantize)
    return node if node is not None and is_rounded and not _feeds_only_layers(node) else None


def _output_of(program: Program, layer: fx.Node) -> Activation | None:
    node = _output_node(layer)
    return None if node is None else _activation(program, node)


def _feeds_only_layers(node: fx.Node) -> bool:
    return all(takes_activations(user) and user.args[0] is node for user in value_users(node))


def _refuse_other_activations(program: Program, format: str) -> None:
    outputs = {_output_node(node) for node in program.graph.nodes if takes_activations(node)}
    for node in program.calls(ops.dequantize, ops.fake_quantize):
        if not (node in outputs or _feeds_only_layers(node) or CACHE.has(node.all_input_nodes[0])):
            raise ExportError(
                f"{format} quantizes only the inputs and outputs of layers, and the KV cache, but this model "
                f"also quantizes a value in {module_of(node) or 'its top module'}. Remove the "
                "rules for attention and for output_tensors, or export to ONNX."
            )
