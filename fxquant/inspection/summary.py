"""What a frozen program holds: each layer's formats, and the bytes before and after."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import fx

from fxquant.analysis.sizes import carried_bytes, distinct_bytes, float_parameters
from fxquant.ir import ops
from fxquant.ir.layers import grid_of, kind_of, layer_nodes, layer_of, quantized_weight, weight_of
from fxquant.ir.program import Event, Program, argument


@dataclass(frozen=True)
class LayerSummary:
    """One layer. The errors are relative L2 distances; they are None where they were not measured."""

    name: str
    kind: str
    weight: str  # its format, or "float"
    inputs: str
    parameters: int = 0
    nbytes: int = 0
    runs_on: str | None = None  # "kernel" or "simulation"
    weight_error: float | None = None
    error_alone: float | None = None  # of its output, with all else in float
    error_accumulated: float | None = None  # of its output, in the quantized model
    clipped_weights: float | None = None  # the share that lies beyond the grid
    clipped_inputs: float | None = None
    outlier_channels: tuple[int, ...] = ()  # of its input, the largest first
    outlier_ratio: float | None = None  # the largest channel's peak over the median channel's
    effect: float | None = None  # the divergence of the model's output, with only this layer quantized
    is_effect_measured: bool = False  # by a run, and not estimated from gradients


@dataclass(frozen=True)
class Summary:
    layers: tuple[LayerSummary, ...]
    events: tuple[Event, ...]
    float_bytes: int  # of the weights, were they all in the model's float type
    quantized_float_bytes: int  # the part of that which was quantized
    nbytes: int
    float_size: int = 4  # the bytes of one float weight

    @property
    def quantized_fraction(self) -> float:
        return self.quantized_float_bytes / max(self.float_bytes, 1)


def summarize(frozen: Program, events: Sequence[Event] | None = None) -> Summary:
    """It needs no values, so a lowered model's outline will do, with that model's `events`."""
    programs, events = [frozen, *frozen.regions.values()], frozen.events if events is None else events
    layers = dict.fromkeys(_layer_summary(p, node) for p in programs for node in layer_nodes(p))
    programs += frozen.carried.draft.layers.values() if frozen.carried.draft else ()
    packed = [node for program in programs for node in program.calls(ops.dequantize_weight)]
    quantized = sum(math.prod(argument(node, "shape")) * argument(node, "dtype").itemsize for node in packed)
    floats = distinct_bytes(p.weights[name] for p in programs for name in float_parameters(p))
    stored = distinct_bytes(weight for program in programs for weight in program.weights.values())
    carried = sum(map(carried_bytes, programs))
    size = argument(packed[0], "dtype").itemsize if packed else 4
    summary = Summary(
        tuple(layers), tuple(events), quantized + floats + carried, quantized, stored + carried, size
    )
    return with_kernels(summary, events)


def with_kernels(summary: Summary, events: Sequence[Event]) -> Summary:
    """Marks how each layer runs, from a lowering's events. One simulated call makes a layer simulated."""
    runs = {e.subject: e.outcome for way in ("kernel", "simulation") for e in events if e.outcome == way}
    layers = (dataclasses.replace(layer, runs_on=runs.get(layer.name)) for layer in summary.layers)
    return dataclasses.replace(summary, layers=tuple(layers))


def _layer_summary(program: Program, node: fx.Node) -> LayerSummary:
    layer, inputs = layer_of(node), input_format(node.all_input_nodes[0])
    codes = quantized_weight(program, weight_of(node)) if kind_of(node) else None
    if codes is not None:
        return LayerSummary(
            layer.name, layer.kind, codes.grid.describe(), inputs, math.prod(codes.shape), codes.nbytes
        )
    weight = program.constant(weight_of(node)) if kind_of(node) else None
    sizes = (0, 0) if weight is None else (weight.numel(), weight.nbytes)
    return LayerSummary(layer.name, layer.kind, "float", inputs, *sizes)


def input_format(x: fx.Node) -> str:
    timing: dict[object, str] = {
        ops.dequantize: "static",
        ops.fake_quantize: "dynamic",
        ops.cache_decode: "dynamic",
    }
    return f"{timing[x.target]} {grid_of(x).describe()}" if x.target in timing else "float"
