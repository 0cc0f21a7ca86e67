"""What a frozen graph does to the activations around each layer, and to its KV cache."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import fx

from fxquant.analysis.serving import cache_projections
from fxquant.errors import ExportError
from fxquant.ir import ops
from fxquant.ir.annotations import module_of
from fxquant.ir.dataflow import CLAMPS, sole_user, value_users
from fxquant.ir.layers import CACHE, Quantizer, grid_of, layer_of, params_of, takes_activations
from fxquant.ir.program import Program, argument
from fxquant.numerics.grid import QParams


class Activation(NamedTuple):
    quantizer: Quantizer
    params: QParams


class Cache(NamedTuple):
    module: str  # the attention module
    is_key: bool
    activation: Activation
    projection: str  # the first layer that feeds it, if any is known


def _activation(program: Program, node: Any) -> Activation | None:
    if node.target in (ops.quantize, ops.dequantize):
        return Activation(Quantizer(grid_of(node)), params_of(program, node).map(lambda part: part.cpu()))
    if node.target in (ops.fake_quantize, ops.cache_encode):
        outer = program.constant(argument(node, "outer_scale")) if node.target is ops.fake_quantize else None
        params = QParams(outer_scale=outer).map(lambda part: part.cpu())
        return Activation(Quantizer(grid_of(node), is_dynamic=True), params)
    return None


def input_of(program: Program, layer: fx.Node) -> Activation | None:
    return _activation(program, layer.args[0]) if takes_activations(layer) else None


def _output_node(layer: fx.Node) -> fx.Node | None:
    """The rounded values that stand for a layer's output, unless they are just the next layers' input."""
    node = sole_user(layer)
    if node is not None and node.target in CLAMPS:
        node = sole_user(node)
    if node is not None and node.target is ops.quantize:
        node = sole_user(node)
    is_rounded = node is not None and node.target in (ops.dequantize, ops.fake_quantize)
    return node if node is not None and is_rounded and not _feeds_only_layers(node) else None


def output_of(program: Program, layer: fx.Node) -> Activation | None:
    node = _output_node(layer)
    return None if node is None else _activation(program, node)


def _feeds_only_layers(node: fx.Node) -> bool:
    return all(takes_activations(user) and user.args[0] is node for user in value_users(node))


def caches_of(program: Program) -> list[Cache]:
    caches = []
    for append, sources in cache_projections(program).items():
        activation = _activation(program, argument(append, "tensors")[1])
        assert activation is not None
        module, _, name = CACHE.of(append).rpartition(".")
        projection = layer_of(sources[0]).name if sources else ""
        caches.append(Cache(module, name.startswith("key"), activation, projection))
    return caches


def refuse_other_activations(program: Program, format: str) -> None:
    outputs = {_output_node(node) for node in program.graph.nodes if takes_activations(node)}
    for node in program.calls(ops.dequantize, ops.fake_quantize):
        if not (node in outputs or _feeds_only_layers(node) or CACHE.has(node.all_input_nodes[0])):
            raise ExportError(
                f"{format} quantizes only the inputs and outputs of layers, and the KV cache, but this model "
                f"also quantizes a value in {module_of(node) or 'its top module'}. Remove the "
                "rules for attention and for output_tensors, or export to ONNX."
            )
