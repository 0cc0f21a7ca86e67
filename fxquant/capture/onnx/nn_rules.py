"""Layers, norms, pooling, resizing and attention."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from fxquant.capture.onnx.builder import RULES, Builder, Size, Value, broadcast, require, rule
from fxquant.capture.onnx.layout_rules import flatten, pad, permute, reshape, sliced
from fxquant.capture.onnx.math_rules import add, multiply
from fxquant.ir import onnx_ops
from fxquant.ir.dataflow import ATTENTION
from fxquant.ir.ops import aten

_COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
_GRID_MODES = {"linear": 0, "bilinear": 0, "nearest": 1}
_GRID_PADDINGS = ("zeros", "border", "reflection")


@rule("MatMul")
def _matmul(b: Builder, x: Value, y: Value) -> Value:
    dims = None
    if min(x.rank, y.rank) > 1:
        dims = [*broadcast([x.dims[:-2], y.dims[:-2]]), x.dims[-2], y.dims[-1]]
    return b.call(aten.matmul.default, x, y, dims=dims)


@rule("Gemm")
def _gemm(
    b: Builder,
    x: Value,
    y: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    x = permute(b, x) if transA else x
    if transB and y.constant is not None and y.dtype.is_floating_point:
        product = b.call(aten.linear.default, x, y, dims=[x.dims[0], y.dims[0]])
    else:
        product = _matmul(b, x, permute(b, y) if transB else y)
    product = product if alpha == 1 else b.to(b.like(aten.mul.Tensor, product, alpha), x.dtype)
    if bias is None or not beta:
        return product
    if bias.constant is not None and bias.dims == [1, product.dims[1]]:
        bias = reshape(b, bias, bias.dims[1:])
    bias = bias if beta == 1 else b.to(b.like(aten.mul.Tensor, bias, beta), x.dtype)
    return b.call(aten.add.Tensor, product, bias)


RULES["Einsum"] = lambda b, *operands, equation: b.call(aten.einsum.default, equation, list(operands))


class _Window:
    """The attributes that convolutions and pools share."""

    def __init__(
        self,
        x: Value,
        kernel: Sequence[Any],
        *,
        auto_pad: str = "NOTSET",
        pads: list[int] | None = None,
        strides: list[int] | None = None,
        dilations: list[int] | None = None,
    ) -> None:
        self.x, self.count, self.auto_pad = x, x.rank - 2, auto_pad
        require(1 <= self.count <= 3, f"{self.count} spatial axes")
        require(all(isinstance(size, int) for size in kernel), "a kernel whose size varies")
        self.strides, self.dilations = strides or [1] * self.count, dilations or [1] * self.count
        self.spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, self.dilations, strict=True)]
        pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * self.count
        self.given = list(zip(pads[: self.count], pads[self.count :], strict=True))

    def shared(self, b: Builder, total: Size) -> tuple[Any, Any]:
        less = b.compute(operator.floordiv, total, 2)
        more = b.compute(operator.sub, total, less)
        return (less, more) if self.auto_pad == "SAME_UPPER" else (more, less)

    def sides(self, b: Builder) -> list[tuple[Any, Any]]:
        if not self.auto_pad.startswith("SAME"):
            return self.given
        sides = []
        for length, span, stride in zip(self.x.dims[2:], self.spans, self.strides, strict=True):
            last = (
                b.compute(operator.mod, b.compute(operator.add, length, stride - 1), stride)
                if stride > 1
                else 0
            )
            sides.append(self.shared(b, b.compute(torch.sym_max, b.compute(operator.sub, span - 1, last), 0)))
        return sides

    def padded(self, b: Builder, fill: float, most: Sequence[int] | None = None) -> tuple[Value, list[int]]:
        """The input and the padding that is left to the operator, which takes only the same on both sides."""
        sides = self.sides(b)
        limits = most or [side[0] for side in sides]
        if all(type(p) is int and p == q and p <= limit for (p, q), limit in zip(sides, limits, strict=True)):
            return self.x, [side[0] for side in sides]
        return pad(b, self.x, dict(enumerate(sides, 2)), aten.constant_pad_nd.default, fill), [0] * self.count

    def call(self, b: Builder, target: Any, x: Value, *args: Any, channels: Size) -> Value:
        y = b.call(target, x, *args, dims=[x.dims[0], channels, *[None] * self.count])
        for axis in range(2, x.rank):
            y.dims[axis] = y.samples[0].shape[axis] if isinstance(self.x.dims[axis], int) else y.dims[axis]
        return y


@rule("Conv")
def _convolution(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Any = None,
    *,
    group: int = 1,
    kernel_shape: Any = None,
    **rest: Any,
) -> Value:
    window = _Window(x, kernel_shape or weight.dims[2:], **rest)
    x, padding = window.padded(b, 0)
    target, options = (
        getattr(aten, f"conv{window.count}d").default,
        (window.strides, padding, window.dilations),
    )
    return window.call(b, target, x, weight, bias, *options, group, channels=weight.dims[0])


@rule("ConvTranspose")
def _transposed_convolution(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Any = None,
    *,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    **rest: Any,
) -> Value:
    window = _Window(x, kernel_shape or weight.dims[2:], **rest)
    extra, sides = output_padding or [0] * window.count, window.given
    if output_shape or window.auto_pad.startswith("SAME"):
        totals = [
            span + more - step for span, more, step in zip(window.spans, extra, window.strides, strict=True)
        ]
        for axis, size in enumerate((output_shape or [])[-window.count :]):
            require(isinstance(length := x.dims[axis + 2], int), "an output_shape for inputs of any size")
            totals[axis] += length * window.strides[axis] - size  # type: ignore[operator]
        extra = [more - min(total, 0) for more, total in zip(extra, totals, strict=True)]
        sides = [window.shared(b, max(total, 0)) for total in totals]
    padding = [min(side) for side in sides]
    target = getattr(
        getattr(aten, f"conv_transpose{window.count}d"), "default" if window.count == 1 else "input"
    )
    options = window.strides, padding, extra, group, window.dilations
    y = window.call(b, target, x, weight, bias, *options, channels=b.product([weight.dims[1], group]))
    for axis, (before, after) in enumerate(sides, 2):
        if before != after:
            y = sliced(b, y, axis, max(before - after, 0), before - after if after > before else 2**63 - 1)
    return y


@rule("MaxPool")
def _max_pool(
    b: Builder, x: Value, *, kernel_shape: list[int], ceil_mode: int = 0, storage_order: int = 0, **rest: Any
) -> Value:
    require(b.output_count == 1, "indices among its results")
    require(x.dtype.is_floating_point, "integer inputs")
    window = _Window(x, kernel_shape, **rest)
    padded, padding = window.padded(b, -torch.inf, [size // 2 for size in kernel_shape])
    require(padded is x or not ceil_mode, "ceil_mode with uneven padding")
    options = kernel_shape, window.strides, padding, window.dilations, bool(ceil_mode)
    return window.call(
        b, getattr(aten, f"max_pool{window.count}d").default, padded, *options, channels=x.dims[1]
    )


@rule("AveragePool")
def _average_pool(
    b: Builder,
    x: Value,
    *,
    kernel_shape: list[int],
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **rest: Any,
) -> Value:
    window = _Window(x, kernel_shape, **rest)
    require(set(window.dilations) == {1}, "dilations")
    padded, padding = window.padded(b, 0, [size // 2 for size in kernel_shape])
    require(padded is x or (count_include_pad and not ceil_mode), "uneven padding that does not count")
    options = kernel_shape, window.strides, padding, bool(ceil_mode), bool(count_include_pad)
    return window.call(
        b, getattr(aten, f"avg_pool{window.count}d").default, padded, *options, channels=x.dims[1]
    )


def _global_pool(target: Any, b: Builder, x: Value) -> Value:
    return b.call(target, x, list(range(2, x.rank)), True, dims=[*x.dims[:2], *[1] * (x.rank - 2)])


RULES["GlobalAveragePool"] = functools.partial(_global_pool, aten.mean.dim)
RULES["GlobalMaxPool"] = functools.partial(_global_pool, aten.amax.default)


@rule("BatchNormalization")
def _batch_norm(
    b: Builder,
    x: Value,
    *statistics: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Value:
    require(not training_mode and b.output_count == 1, "training mode")
    return b.like(
        aten.batch_norm.default, x, *(b.to(s, x.dtype) for s in statistics), False, 0.0, epsilon, False
    )


@rule("InstanceNormalization")
def _instance_norm(b: Builder, x: Value, gain: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return b.like(aten.group_norm.default, x, gain.samples[0].numel(), gain, bias, epsilon)


@rule("GroupNormalization")
def _group_norm(
    b: Builder,
    x: Value,
    gain: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    if b.opset < 21:  # one gain for each group
        repeats = x.samples[0].shape[1] // gain.samples[0].numel()
        gain, bias = (b.call(aten.repeat_interleave.self_int, part, repeats, 0) for part in (gain, bias))
    return b.like(aten.group_norm.default, x, num_groups, gain, bias, epsilon)


def _normed_shape(x: Value, axis: int) -> list[Size]:
    """A size that is the same at both probes and that a gain spans is fixed by that gain."""
    first, second = (list(sample.shape[axis:]) for sample in x.samples)
    return [a if a == c else size for a, c, size in zip(first, second, x.dims[axis:], strict=True)]


@rule("LayerNormalization")
def _layer_norm(
    b: Builder,
    x: Value,
    gain: Value,
    bias: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    require(b.output_count == 1, "its statistics among its results")
    shape = _normed_shape(x, axis)
    if all(part is None or part.dims == shape for part in (gain, bias)):
        return b.like(aten.layer_norm.default, x, shape, gain, bias, epsilon)
    y = multiply(b, b.like(aten.layer_norm.default, x, x.dims[axis:], None, None, epsilon), gain)
    return y if bias is None else add(b, y, bias)


@rule("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_norm(
    b: Builder, x: Value, gain: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    shape = _normed_shape(x, axis)
    normed = b.like(aten.rms_norm.default, x, shape if gain.dims == shape else x.dims[axis:], None, epsilon)
    return multiply(b, b.to(normed, gain.dtype), gain)


def _softmax(target: Any, b: Builder, x: Value, *, axis: int | None = None) -> Value:
    axis = (-1 if b.opset >= 13 else 1) if axis is None else axis
    if b.opset >= 13 or axis % x.rank == x.rank - 1:
        return b.like(target, x, axis)
    return reshape(b, b.like(target, flatten(b, x, axis=axis), 1), x.dims)  # it spanned all later axes


RULES["Softmax"] = functools.partial(_softmax, aten.softmax.int)
RULES["LogSoftmax"] = functools.partial(_softmax, aten.log_softmax.int)


@rule("Dropout")
def _dropout(b: Builder, x: Value, ratio: Any = None, training: Any = None, *, seed: int = 0) -> list[Value]:
    require(training is None or not b.fixed(training, "a training mode")[0], "training mode")
    return [x, b.like(aten.ones_like.default, x, dtype=torch.bool)]


@rule("Resize")
def _resize(
    b: Builder,
    x: Value,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: list[int] | None = None,
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> Value:
    coordinates, axes = coordinate_transformation_mode, [axis % x.rank for axis in axes or range(x.rank)]
    require(mode == "nearest" or (mode == "linear" and x.dtype.is_floating_point), f"the mode {mode}")
    require(coordinates in _COORDINATES, f"the coordinates {coordinates}")
    require(not antialias and keep_aspect_ratio_policy == "stretch", "antialiasing or a fixed aspect ratio")
    if sizes is not None and (wanted := b.numbers(sizes)):
        given = dict(zip(axes, wanted, strict=True))
        dims = [given.get(axis, size) for axis, size in enumerate(x.dims)]
        return b.call(onnx_ops.resize, x, dims, [], mode, coordinates, nearest_mode, dims=dims)
    given = dict(zip(axes, b.fixed(scales, "scales"), strict=True))
    factors = [given.get(axis, 1.0) for axis in range(x.rank)]
    require(
        coordinates != "align_corners" or all(f % 1 == 0 for f in factors), "aligned corners at a fraction"
    )
    kept = [size if factor == 1 else None for size, factor in zip(x.dims, factors, strict=True)]
    return b.call(onnx_ops.resize, x, [], factors, mode, coordinates, nearest_mode, dims=kept)


@rule("GridSample")
def _grid_sample(
    b: Builder,
    x: Value,
    grid: Value,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Value:
    require(mode in _GRID_MODES, f"the mode {mode}")
    options = _GRID_MODES[mode], _GRID_PADDINGS.index(padding_mode), bool(align_corners)
    return b.call(aten.grid_sampler.default, x, grid, *options, dims=[*x.dims[:2], *grid.dims[1:-1]])


@rule("Attention")
def _attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    *cache: Any,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float = 0.0,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 0,
) -> Value:
    require(b.output_count == 1 and not any(cache), "a cache, or scores among its results")
    require(not softcap and not (is_causal and mask), "a softcap, or two masks")
    is_flat, parts = query.rank == 3, [query, key, value]
    if is_flat:
        heads = zip(parts, (q_num_heads, kv_num_heads, kv_num_heads), strict=True)
        parts = [permute(b, reshape(b, x, [*x.dims[:2], count, -1]), [0, 2, 1, 3]) for x, count in heads]
    is_whole = mask is None or all(
        m.shape[-1] == k.shape[2] for m, k in zip(mask.samples, parts[1].samples, strict=True)
    )
    require(is_whole, "a mask that is shorter than its keys")
    is_grouped = parts[0].samples[0].shape[1] != parts[1].samples[0].shape[1]
    dims = [*parts[0].dims[:3], parts[2].dims[3]]
    y = b.call(ATTENTION, *parts, mask, 0.0, bool(is_causal), scale=scale, enable_gqa=is_grouped, dims=dims)
    return reshape(b, permute(b, y, [0, 2, 1, 3]), [*query.dims[:2], -1]) if is_flat else y
