"""Shuffles, windows and statistics that vision models often have. torch.onnx would take seconds for each call."""

from __future__ import annotations

import math

from fxquant.backends.onnx.builder import FLOAT, Size, Value
from fxquant.backends.onnx.translation import NodeTranslation, listed, rule
from fxquant.ir.layers import per_axis
from fxquant.ir.ops import aten


@rule(aten.pixel_shuffle.default)
def _pixel_shuffle(call: NodeTranslation, x: Value, factor: int) -> Value | None:
    is_picture = x.rank == 4 and x.dtype == FLOAT and 0 not in x.shape
    return x.then("DepthToSpace", blocksize=factor, mode="CRD") if is_picture else None


@rule(aten.roll.default)
def _roll(call: NodeTranslation, x: Value, shifts: list[Size], axes: list[int]) -> Value | None:
    if not axes or not x.rank or 0 in x.shape:
        return None
    for shift, axis in zip(shifts, listed(axes), strict=True):
        cut = (x.size(axis) - shift) % x.size(axis)
        x = call.graph.op("Concat", x.slice(axis, cut), x.slice(axis, 0, cut), axis=axis)
    return x


def _windows(x: Value, axis: int, size: Size, step: Size, gap: int = 1) -> Value:
    """The axis becomes two: the windows, and the places in each."""
    starts = x.graph.range((x.size(axis) - (size - 1) * gap - 1) / step + 1) * step
    return x.then("Gather", starts.reshape(-1, 1) + x.graph.range(size) * gap, axis=axis)


@rule(aten.unfold.default)
def _unfold(call: NodeTranslation, x: Value, axis: int, size: Size, step: Size) -> Value | None:
    if not x.rank or 0 in x.shape:
        return None
    axis %= x.rank
    return _windows(x, axis, size, step).permute([*range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1])


@rule(aten.im2col.default)
def _im2col(call: NodeTranslation, x: Value, *settings: list[int]) -> Value | None:
    if x.rank != 4 or 0 in x.shape:
        return None
    kernel, gaps, padding, strides = (per_axis(own, 2) for own in settings)
    y = x.pad(padding, padding) if any(padding) else x
    for index, axis in [(1, 3), (0, 2)]:
        y = _windows(y, axis, kernel[index], strides[index], gaps[index])
    return y.permute([0, 1, 3, 5, 2, 4]).reshape(x.size(0), x.size(1) * math.prod(kernel), -1)


@rule(aten.linalg_vector_norm.default)
def _norm(
    call: NodeTranslation, x: Value, order: float, axes: list[int] | None, keep: bool, dtype: object
) -> Value | None:
    if order != 2 or x.dtype != FLOAT or dtype is not None or 0 in x.shape:
        return None
    return (x * x).then("ReduceSum", listed(axes) if axes else None, keepdims=int(keep)).then("Sqrt")


@rule(aten.var.dim, aten.std.dim, aten.var.correction, aten.std.correction)
def _spread(
    call: NodeTranslation, x: Value, axes: list[int] | None, correction: float | None, keep: bool
) -> Value | None:
    if not axes or x.dtype != FLOAT or not x.rank or 0 in x.shape:
        return None
    centred, count = x - x.then("ReduceMean", list(axes)), math.prod(x.size(axis) for axis in axes)
    degrees = (call.cast(count) - float(1 if correction is None else correction)).then("Max", 0)
    variance = (centred * centred).then("ReduceSum", list(axes), keepdims=int(keep)) / degrees
    return variance.then("Sqrt") if call.node.target in (aten.std.dim, aten.std.correction) else variance


rule(aten.square.default)(lambda call, x: call.cast(x) * call.cast(x))
rule(aten.addcmul.default)(
    lambda call, x, a, b, value: call.cast(x) + call.cast(a) * call.cast(b) * call.cast(value)
)
