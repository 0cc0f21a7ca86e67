"""What a frozen program holds: each layer's formats, and the bytes before and after."""

from __future__ import annotations

import dataclasses
import math
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from fxquant.inspection.dry_run import storage_key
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


class _WeakLink:
    """Does not keep a program alive, and is empty after pickling."""

    def __init__(self, program: Program | None = None) -> None:
        self.get = weakref.ref(program) if program else lambda: None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _WeakLink, ()


@dataclass(frozen=True)
class Summary:
    layers: tuple[LayerSummary, ...]
    events: tuple[Event, ...]
    float_bytes: int  # of the weights, were they all in the model's float type
    quantized_float_bytes: int  # the part of that which was quantized
    nbytes: int
    float_size: int = 4  # the bytes of one float weight
    # A lowered model keeps its summary, and must not keep a second copy of its weights with it.
    frozen: _WeakLink = field(default_factory=_WeakLink, compare=False, repr=False)

    @property
    def quantized_fraction(self) -> float:
        return self.quantized_float_bytes / max(self.float_bytes, 1)


def summarize(program: Program) -> Summary:
    if isinstance(program.metadata.summary, Summary):  # from before it was lowered
        return with_events(program.metadata.summary, program.events)
    quantized = sum(
        math.prod(argument(node, "shape")) * argument(node, "dtype").itemsize
        for node in program.calls(ops.dequantize_weight)
    )
    floats = sum(program.weights[name].nbytes for name in float_parameters(program)) + carried_bytes(program)
    layers = tuple(dict.fromkeys(_layer_summary(program, node) for node in layer_nodes(program)))
    nbytes = sum({storage_key(weight): weight.nbytes for weight in program.weights.values()}.values())
    nbytes += carried_bytes(program)
    size = next((argument(node, "dtype").itemsize for node in program.calls(ops.dequantize_weight)), 4)
    summary = Summary(layers, (), quantized + floats, quantized, nbytes, size, _WeakLink(program))
    return with_events(summary, program.events)


def carried_bytes(program: Program) -> int:
    """Of the source's float tensors that travel beside the graph."""
    tensors = (tensor for tensor in program.carried.tensors.values() if tensor.is_floating_point())
    return sum({storage_key(tensor): tensor.nbytes for tensor in tensors}.values())


def float_parameters(program: Program) -> list[str]:
    """The names of the model's parameters that are still float, one for each stored tensor."""
    packed = {node.args[0].target for node in program.calls(ops.dequantize_weight)}  # type: ignore[union-attr]
    names = {
        storage_key(weight): name
        for name, weight in program.weights.items()
        if name not in packed and weight.is_floating_point() and name in program.origins
        if program.origins[name].is_parameter
    }
    return list(names.values())


def with_events(summary: Summary, events: list[Event]) -> Summary:
    return with_kernels(dataclasses.replace(summary, events=tuple(events)), events)


def with_kernels(summary: Summary, events: list[Event]) -> Summary:
    """Marks how each layer runs, from a lowering's events. One simulated call makes a layer simulated."""
    runs = {e.subject: e.outcome for way in ("kernel", "simulation") for e in events if e.outcome == way}
    layers = (dataclasses.replace(layer, runs_on=runs.get(layer.name)) for layer in summary.layers)
    return dataclasses.replace(summary, layers=tuple(layers))


def _layer_summary(program: Program, node: fx.Node) -> LayerSummary:
    layer, inputs = layer_of(node), input_format(node.args[0])
    codes = quantized_weight(program, weight_of(node)) if kind_of(node) else None
    if codes is not None:
        return LayerSummary(
            layer.name, layer.kind, codes.grid.describe(), inputs, math.prod(codes.shape), codes.nbytes
        )
    weight = program.constant(weight_of(node)) if kind_of(node) else None
    sizes = (0, 0) if weight is None else (weight.numel(), weight.nbytes)
    return LayerSummary(layer.name, layer.kind, "float", inputs, *sizes)


def input_format(x: Any) -> str:
    timing = {ops.dequantize: "static", ops.fake_quantize: "dynamic", ops.cache_decode: "dynamic"}
    return f"{timing[x.target]} {grid_of(x).describe()}" if x.target in timing else "float"
