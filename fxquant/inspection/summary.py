"""What a frozen program holds: each layer's formats, and the bytes before and after."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from torch import fx

from fxquant.ir import ops
from fxquant.ir.layers import grid_of, kind_of, layer_nodes, quantized_weight, weight_of
from fxquant.ir.program import Event, Program, argument


@dataclass(frozen=True)
class LayerSummary:
    name: str
    kind: str
    weight: str  # its format, or "float"
    inputs: str


@dataclass(frozen=True)
class Summary:
    layers: tuple[LayerSummary, ...]
    events: tuple[Event, ...]
    float_bytes: int  # of the weights, were they all in the model's float type
    quantized_float_bytes: int  # the part of that which was quantized
    nbytes: int


def summarize(program: Program) -> Summary:
    if "summary" in program.metadata:  # from before it was lowered
        return dataclasses.replace(program.metadata["summary"], events=tuple(program.events))
    quantized = sum(
        math.prod(argument(node, "shape")) * argument(node, "dtype").itemsize
        for node in program.calls(ops.dequantize_weight)
    )
    packed = {node.args[0].target for node in program.calls(ops.dequantize_weight)}  # type: ignore[union-attr]
    floats = {
        weight.data_ptr() or name: weight.nbytes
        for name, weight in program.weights.items()
        if name not in packed and weight.is_floating_point() and name in program.origins
        if program.origins[name].is_parameter
    }
    layers = dict.fromkeys(_layer_summary(program, node) for node in layer_nodes(program))
    nbytes = sum(
        {weight.data_ptr() or name: weight.nbytes for name, weight in program.weights.items()}.values()
    )
    return Summary(tuple(layers), tuple(program.events), quantized + sum(floats.values()), quantized, nbytes)


def _layer_summary(program: Program, node: fx.Node) -> LayerSummary:
    weight = quantized_weight(program, weight_of(node)) if kind_of(node) else None
    layer = node.meta["layer"]
    return LayerSummary(
        layer.name, layer.kind, weight.grid.describe() if weight else "float", _timing(node.args[0])
    )


def _timing(x: Any) -> str:
    timing = {ops.dequantize: "static", ops.fake_quantize: "dynamic"}.get(x.target)
    return f"{timing} {grid_of(x).describe()}" if timing else "float"
