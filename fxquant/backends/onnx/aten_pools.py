"""Pooling."""

from __future__ import annotations

import functools
import math

import numpy as np
from onnx import helper

from fxquant.backends.onnx.builder import Attribute, Value
from fxquant.backends.onnx.translation import RULES, NodeTranslation
from fxquant.ir.layers import per_axis
from fxquant.ir.ops import aten


class _PoolWindow:
    """Runtimes, their kernels and ONNX's shape inference disagree on `ceil_mode`, so it becomes padding."""

    def __init__(self, call: NodeTranslation, spatial: int, dilation: int | list[int] = 1) -> None:
        self.kernel = per_axis(call["kernel_size"], spatial)
        self.strides = per_axis(call["stride"] or self.kernel, spatial)
        self.dilations, self.before = per_axis(dilation, spatial), per_axis(call["padding"], spatial)
        self.after = self.before
        if call["ceil_mode"]:  # the last window may overhang, but must start before the input ends
            sizes = zip(self.before, self.strides, self.kernel, self.dilations, strict=True)
            self.after = [min(pad + stride - 1, (size - 1) * gap) for pad, stride, size, gap in sizes]

    def pool(self, op_type: str, x: Value, pads: list[int], **attributes: Attribute) -> Value:
        is_batched = x.rank == len(self.kernel) + 2
        y = (x if is_batched else x.then("Unsqueeze", [0])).then(
            op_type, dtype=x.dtype, kernel_shape=self.kernel, strides=self.strides, pads=pads, **attributes
        )
        return y if is_batched else y.then("Squeeze", [0])


def _max_pool(spatial: int, call: NodeTranslation, x: Value, *_: object) -> Value:
    window = _PoolWindow(call, spatial, call["dilation"])
    pads = [*window.before, *window.after]
    if any(pad >= size for pad, size in zip(pads, window.kernel * 2, strict=True)):  # too wide for a pool
        lowest = -math.inf if x.is_float else np.iinfo(helper.tensor_dtype_to_np_dtype(x.dtype)).min
        x, pads = x.pad(window.before, window.after, lowest).with_rank(x.rank), [0] * len(pads)
    return window.pool("MaxPool", x, pads, dilations=window.dilations)


def _average_pool(spatial: int, call: NodeTranslation, x: Value, *_: object) -> Value:
    window, divisor = _PoolWindow(call, spatial), call["divisor_override"] if spatial > 1 else None
    pads, counts_padding = [*window.before, *window.after], call["count_include_pad"] and any(window.before)
    if not divisor and not (counts_padding and window.after != window.before):
        return window.pool("AveragePool", x, pads, count_include_pad=int(counts_padding))
    # The mean of a window's real values, times their number over PyTorch's divisor.
    y, factor = window.pool("AveragePool", x, pads), call.cast(1 / (divisor or 1))
    for axis in range(-spatial, 0):
        length, pad = x.size(axis), window.before[axis]
        start = call.graph.range(y.size(axis)).reshape(-1, *[1] * (-1 - axis)) * window.strides[axis] - pad
        end = (start + window.kernel[axis]).then("Min", length + pad)
        real = call.cast(end.then("Min", length) - start.then("Max", 0))
        factor = factor * (real if divisor else real / call.cast(end - start))
    return y * factor


def _adaptive_pool(spatial: int, call: NodeTranslation, x: Value, sizes: list[int]) -> Value:
    sizes = per_axis(sizes, spatial)
    if x.rank == spatial + 2 and all(size == 1 for size in sizes):
        return x.then("GlobalAveragePool")
    if kernel := _even_windows(x, sizes):
        return x.then("AveragePool", kernel_shape=kernel, strides=kernel)
    # Windows vary with the input's size, so each axis is averaged by a matrix that is made at run time.
    for axis, size in enumerate(sizes, -spatial):
        length = x.size(axis)
        place, window = call.graph.range(length).reshape(-1, 1), call.graph.range(size)
        inside = (place >= window * length / size) & (place * size < (window + 1) * length)
        means = call.cast(inside) / call.cast(inside).then("ReduceSum", [0])
        x = (x.swap(axis, -1, len(call.shape)) @ means).swap(axis, -1, len(call.shape))
    return x


def _even_windows(x: Value, sizes: list[int]) -> list[int] | None:
    """Those of an adaptive pool, if its input has fixed sizes that they divide."""
    pairs = list(zip(x.shape[2:], sizes, strict=False))
    kernel = [length // size for length, size in pairs if length and type(size) is int and not length % size]
    return kernel if len(kernel) == len(sizes) == x.rank - 2 else None


def _adaptive_max_pool(spatial: int, call: NodeTranslation, x: Value, sizes: list[int]) -> list[Value] | None:
    if any(user.args[1] != 0 for user in call.node.users):  # the places of the maxima
        return None
    sizes = per_axis(sizes, spatial)
    if kernel := _even_windows(x, sizes):
        return [x.then("MaxPool", kernel_shape=kernel, strides=kernel)]
    # Each window's values are gathered, with its last one repeated up to the length of the longest.
    for axis, size in enumerate(sizes, x.rank - spatial):
        length, window = x.size(axis), call.graph.range(size).reshape(-1, 1)
        last = ((window + 1) * length + size - 1) / size - 1
        places = (window * length / size + call.graph.range(length / size + 2)).then("Min", last)
        x = x.then("Gather", places, axis=axis).then("ReduceMax", [axis + 1], keepdims=0)
    return [x]


for _spatial in (1, 2, 3):
    RULES[getattr(aten, f"max_pool{_spatial}d").default] = functools.partial(_max_pool, _spatial)
    RULES[getattr(aten, f"avg_pool{_spatial}d").default] = functools.partial(_average_pool, _spatial)
    RULES[getattr(aten, f"adaptive_avg_pool{_spatial}d").default] = functools.partial(
        _adaptive_pool, _spatial
    )
    RULES[getattr(aten, f"adaptive_max_pool{_spatial}d").default] = functools.partial(
        _adaptive_max_pool, _spatial
    )
