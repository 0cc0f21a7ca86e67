"""Layers, and pooling."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TypedDict, Unpack

import torch

from fxquant.frontends.onnx.builder import (
    RULES,
    Declined,
    Function,
    Operand,
    ProgramBuilder,
    Size,
    broadcast,
    require,
    rule,
)
from fxquant.frontends.onnx.layout_rules import pad, permute, reshape, sliced
from fxquant.frontends.onnx.loading import LAST_INDEX
from fxquant.frontends.onnx.math_rules import total
from fxquant.ir.ops import aten


@rule("MatMul")
def _matmul(b: ProgramBuilder, x: Operand, y: Operand) -> Operand:
    dims = None
    if min(x.rank, y.rank) > 1:
        dims = [*broadcast([x.dims[:-2], y.dims[:-2]]), x.dims[-2], y.dims[-1]]
    return b.call(aten.matmul.default, x, y, dims=dims)


@rule("Gemm")
def _gemm(
    b: ProgramBuilder,
    x: Operand,
    y: Operand,
    bias: Operand | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Operand:
    x = b.call(aten.transpose.int, x, -2, -1, dims=[*x.dims[:-2], *x.dims[:-3:-1]]) if transA else x
    if transB and y.constant is not None and y.rank == 2 and y.dtype.is_floating_point:
        product = b.call(aten.linear.default, x, y, dims=[*x.dims[:-1], y.dims[0]])
    else:
        product = _matmul(b, x, permute(b, y, [*range(y.rank - 2), y.rank - 1, y.rank - 2]) if transB else y)
    product = product if alpha == 1 else b.to(b.like(aten.mul.Tensor, product, alpha), x.dtype)
    if bias is None or not beta:
        return product
    if bias.constant is not None and bias.dims == [1, product.dims[-1]]:
        bias = reshape(b, bias, bias.dims[1:])
    bias = bias if beta == 1 else b.to(b.like(aten.mul.Tensor, bias, beta), x.dtype)
    return b.call(aten.add.Tensor, product, bias)


RULES["Einsum"] = lambda b, *operands, equation: b.call(aten.einsum.default, equation, list(operands))


class _WindowAttributes(TypedDict, total=False):
    auto_pad: str
    pads: list[int]
    strides: list[int]
    dilations: list[int]


class _SlidingWindow:
    """What convolutions and pools share."""

    def __init__(
        self,
        x: Operand,
        kernel: Sequence[Size],
        *,
        auto_pad: str = "NOTSET",
        pads: list[int] | None = None,
        strides: list[int] | None = None,
        dilations: list[int] | None = None,
    ) -> None:
        self.x, self.count, self.auto_pad = x, x.rank - 2, auto_pad
        require(1 <= self.count <= 3, f"{self.count} spatial axes")
        sizes = [size for size in kernel if isinstance(size, int)]
        require(len(sizes) == len(kernel), "a kernel whose size varies")
        self.strides, self.dilations = strides or [1] * self.count, dilations or [1] * self.count
        self.spans = [(size - 1) * gap + 1 for size, gap in zip(sizes, self.dilations, strict=True)]
        pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * self.count
        self.given = list(zip(pads[: self.count], pads[self.count :], strict=True))

    def sides(self, b: ProgramBuilder) -> list[tuple[Size, Size]]:
        if not self.auto_pad.startswith("SAME"):
            return list(self.given)
        sides = []
        for length, span, stride in zip(self.x.dims[2:], self.spans, self.strides, strict=True):
            last = (
                b.compute(operator.mod, b.compute(operator.add, length, stride - 1), stride)
                if stride > 1
                else 0
            )
            width = b.compute(torch.sym_max, b.compute(operator.sub, span - 1, last), 0)
            less = b.compute(operator.floordiv, width, 2)
            more = b.compute(operator.sub, width, less)
            sides.append((less, more) if self.auto_pad == "SAME_UPPER" else (more, less))
        return sides

    def padded(
        self, b: ProgramBuilder, fill: float, most: Sequence[int] | None = None
    ) -> tuple[Operand, list[int]]:
        """The input and the padding that is left to the operator, which takes only the same on both sides."""
        sides = self.sides(b)
        even = [before for before, after in sides if isinstance(before, int) and before == after]
        if len(even) == self.count and all(map(operator.le, even, most or even)):
            return self.x, even
        return pad(b, self.x, dict(enumerate(sides, 2)), aten.constant_pad_nd.default, fill), [0] * self.count

    def call(self, b: ProgramBuilder, target: Function, x: Operand, *args: object, channels: Size) -> Operand:
        y = b.call(target, x, *args, dims=[x.dims[0], channels, *[None] * self.count])
        for axis in range(2, x.rank):
            y.dims[axis] = y.samples[0].shape[axis] if isinstance(self.x.dims[axis], int) else y.dims[axis]
        return y


@rule("Conv")
def _convolution(
    b: ProgramBuilder,
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    **rest: Unpack[_WindowAttributes],
) -> Operand:
    window = _SlidingWindow(x, kernel_shape or weight.dims[2:], **rest)
    x, padding = window.padded(b, 0)
    target, options = (
        getattr(aten, f"conv{window.count}d").default,
        (window.strides, padding, window.dilations),
    )
    return window.call(b, target, x, weight, bias, *options, group, channels=weight.dims[0])


@rule("ConvTranspose")
def _transposed_convolution(
    b: ProgramBuilder,
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    **rest: Unpack[_WindowAttributes],
) -> Operand:
    window = _SlidingWindow(x, kernel_shape or weight.dims[2:], **rest)
    extra, sides = output_padding or [0] * window.count, window.given
    if output_shape or window.auto_pad.startswith("SAME"):
        totals = [
            span + more - step for span, more, step in zip(window.spans, extra, window.strides, strict=True)
        ]
        for axis, size in enumerate((output_shape or [])[-window.count :]):
            if not isinstance(length := x.dims[axis + 2], int):
                raise Declined("an output_shape for inputs of any size")
            totals[axis] += length * window.strides[axis] - size
        extra = [more - min(width, 0) for more, width in zip(extra, totals, strict=True)]
        halves = [(max(width, 0) // 2, (max(width, 0) + 1) // 2) for width in totals]
        sides = halves if window.auto_pad == "SAME_UPPER" else [(more, less) for less, more in halves]
    padding = [min(side) for side in sides]
    target = getattr(
        getattr(aten, f"conv_transpose{window.count}d"), "default" if window.count == 1 else "input"
    )
    options = window.strides, padding, extra, group, window.dilations
    y = window.call(b, target, x, weight, bias, *options, channels=b.product([weight.dims[1], group]))
    for axis, (before, after) in enumerate(sides, 2):
        if before != after:
            y = sliced(b, y, axis, max(before - after, 0), before - after if after > before else LAST_INDEX)
    return y


@rule("MaxPool")
def _max_pool(
    b: ProgramBuilder,
    x: Operand,
    *,
    kernel_shape: list[int],
    ceil_mode: int = 0,
    storage_order: int = 0,
    **rest: Unpack[_WindowAttributes],
) -> Operand:
    require(b.output_count == 1, "indices among its results")
    require(x.dtype.is_floating_point, "integer inputs")
    window = _SlidingWindow(x, kernel_shape, **rest)
    padded, padding = window.padded(b, -torch.inf, [size // 2 for size in kernel_shape])
    require(padded is x or not ceil_mode, "ceil_mode with uneven padding")
    options = kernel_shape, window.strides, padding, window.dilations, bool(ceil_mode)
    return window.call(
        b, getattr(aten, f"max_pool{window.count}d").default, padded, *options, channels=x.dims[1]
    )


@rule("AveragePool")
def _average_pool(
    b: ProgramBuilder,
    x: Operand,
    *,
    kernel_shape: list[int],
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **rest: Unpack[_WindowAttributes],
) -> Operand:
    window = _SlidingWindow(x, kernel_shape, **rest)
    if set(window.dilations) != {1}:
        return _dilated_average(b, window, kernel_shape, bool(ceil_mode), bool(count_include_pad))
    padded, padding = window.padded(b, 0, [size // 2 for size in kernel_shape])
    require(padded is x or (count_include_pad and not ceil_mode), "uneven padding that does not count")
    options = kernel_shape, window.strides, padding, bool(ceil_mode), bool(count_include_pad)
    return window.call(
        b, getattr(aten, f"avg_pool{window.count}d").default, padded, *options, channels=x.dims[1]
    )


def _dilated_average(
    b: ProgramBuilder, window: _SlidingWindow, kernel: list[int], ceils: bool, counts_pad: bool
) -> Operand:
    """PyTorch has no such pool, so each axis in turn is averaged by a sum of slices."""
    x = window.x
    for axis, (before, after) in enumerate(window.sides(b)):
        length, stride, gap = x.dims[axis + 2], window.strides[axis], window.dilations[axis]
        if not (isinstance(length, int) and isinstance(before, int) and isinstance(after, int)):
            raise Declined("dilations over a size that varies")
        room = length + before + after - window.spans[axis]
        count = min((room + stride - 1 if ceils else room) // stride, (length + before - 1) // stride) + 1
        places = torch.arange(count)[:, None] * stride + torch.arange(kernel[axis]) * gap - before
        low, high = (-before, length + after) if counts_pad else (0, length)
        members = ((places >= low) & (places < high)).sum(1).view(-1, *[1] * (x.rank - axis - 3))
        padded = pad(b, x, {axis + 2: (before, after + stride)}, aten.constant_pad_nd.default, 0)
        taps = [
            sliced(b, padded, axis + 2, i * gap, i * gap + (count - 1) * stride + 1, stride)
            for i in range(kernel[axis])
        ]
        x = b.call(aten.div.Tensor, total(b, *taps), b.constant(members, x.dtype))
    return x


def _global_pool(target: Function, b: ProgramBuilder, x: Operand) -> Operand:
    return b.call(target, x, list(range(2, x.rank)), True, dims=[*x.dims[:2], *[1] * (x.rank - 2)])


RULES["GlobalAveragePool"] = functools.partial(_global_pool, aten.mean.dim)
RULES["GlobalMaxPool"] = functools.partial(_global_pool, aten.amax.default)
