"""Elementwise operators, and the copies that put a view into the form that a kernel needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fxquant.errors import InputError
from fxquant.kernels.layout import C, Fields
from fxquant.kernels.plan import PlanBuilder, View
from fxquant.kernels.rounding import Coding, code_type

ELEMENT_TYPES = {
    torch.float32: C.TYPE_F32,
    torch.float16: C.TYPE_F16,
    torch.bfloat16: C.TYPE_BF16,
    torch.uint8: C.TYPE_U8,
    torch.int8: C.TYPE_I8,
}
# A shorter innermost axis wastes most of each vector.
_SHORT_AXIS = 8


@dataclass(frozen=True)
class Curve:
    """An activation function: one of the C enum `curve`, with a clamp's bounds."""

    kind: int
    low: float = -math.inf
    high: float = math.inf

    def fields(self) -> Fields:
        return {"curve": self.kind, "low": self.low, "high": self.high}


def operand(x: View, coding: Coding | None = None, strides: Sequence[int] | None = None) -> Fields:
    """Bytes without a coding pass through unchanged."""
    if x.dtype not in ELEMENT_TYPES or (coding is not None and x.dtype is not coding.dtype):
        wanted = "floats" if coding is None else f"codes of type {coding.dtype}"
        raise InputError(f"A kernel that takes {wanted} was given a tensor of type {x.dtype}.")
    fields = {
        "data": x,
        "type": ELEMENT_TYPES[x.dtype],
        "strides": tuple(x.strides if strides is None else strides),
    }
    if coding is not None:
        return {**fields, "type": code_type(coding.grid), "grid": coding.fields()}
    if x.dtype.is_floating_point:
        return fields
    return {**fields, "grid": {"scale": 1, "low": torch.iinfo(x.dtype).min, "high": torch.iinfo(x.dtype).max}}


@dataclass(frozen=True)
class Map:
    """curve(combine(first(left * multiplier + addend), right)), with broadcasting. Any side may hold codes."""

    multiplier: float = 1.0
    addend: float = 0.0
    combine: int = C.COMBINE_NONE
    curve: Curve | None = None
    left_coding: Coding | None = None
    right_coding: Coding | None = None
    output_coding: Coding | None = None
    channels_last: bool = False  # for an image that a convolution will read
    first: Curve | None = None  # only with `combine`

    def plan(self, builder: PlanBuilder, left: View, right: View | None = None) -> View:
        shape = left.shape
        if right is not None and right.shape != shape:
            shape = left.through(lambda x: torch.broadcast_tensors(x, x.new_empty(right.shape))[0]).shape
        # The output keeps the layout of a full-sized input, as PyTorch's own operators do.
        model = left if right is None or left.shape == shape else right.expand(shape)
        order = sorted(range(len(shape)), key=lambda axis: -(model.strides[axis] or math.inf))
        order = [0, 2, 3, 1] if self.channels_last else order
        dtype = torch.float32 if self.output_coding is None else self.output_coding.dtype
        output = builder.empty([shape[axis] for axis in order], dtype)
        output = output.permute(*map(order.index, range(len(shape))))
        self.write(builder, output, left, right)
        return output

    def write(self, builder: PlanBuilder, output: View, left: View, right: View | None = None) -> None:
        if 0 in output.shape:
            return
        views = [view.expand(output.shape) for view in (output, left, left if right is None else right)]
        axes = _merged_axes(views)
        if len(axes) > 4:
            axis = output.strides.index(axes[0][1])
            while output.shape[axis] == 1:
                axis = output.strides.index(axes[0][1], axis + 1)
            slices = [view.through(lambda x: x.unbind(axis)) for view in views]
            for part, left_part, right_part in zip(*slices, strict=True):
                self.write(builder, part, left_part, None if right is None else right_part)
            return
        shape, *strides = zip(*[(1, 0, 0, 0)] * (4 - len(axes)), *axes, strict=True)
        builder.emit(
            "map",
            {
                "shape": shape,
                "output": operand(output, self.output_coding, strides[0]),
                "left": operand(left, self.left_coding, strides[1]),
                "right": None if right is None else operand(right, self.right_coding, strides[2]),
                "multiplier": self.multiplier,
                "addend": self.addend,
                "first": self.first and self.first.fields(),
                "combine": self.combine,
                "last": self.curve and self.curve.fields(),
            },
        )


def _merged_axes(views: Sequence[View]) -> list[tuple[int, ...]]:
    """(size, each view's stride) for as few axes as describe all the views, outermost first."""
    axes = [
        axis for axis in zip(views[0].shape, *(view.strides for view in views), strict=True) if axis[0] > 1
    ]
    merged: list[tuple[int, ...]] = []
    for size, *strides in sorted(axes, key=lambda axis: -axis[1]):
        if merged and all(far == size * near for far, near in zip(merged[-1][1:], strides, strict=True)):
            size *= merged.pop()[0]
        merged.append((size, *strides))
    if len(merged) > 1 and merged[-1][0] < _SHORT_AXIS <= merged[-2][0]:
        merged[-2:] = merged[-1], merged[-2]
    return merged


def copy(builder: PlanBuilder, x: View, dtype: torch.dtype | None = None) -> View:
    """A dense copy."""
    output = builder.empty(x.shape, dtype or x.dtype)
    Map().write(builder, output, x)
    return output


def as_rows(builder: PlanBuilder, x: View, width: int, coding: Coding | None = None) -> tuple[View, int]:
    """`x` as evenly spaced dense rows of float32 or of codes, and the distance between them."""
    if x.shape[-1:] != (width,) or not (
        x.dtype.is_floating_point if coding is None else x.dtype is coding.dtype
    ):
        wanted = "floats" if coding is None else f"codes of type {coding.dtype}"
        raise InputError(
            f"A layer that takes rows of {width} {wanted} got a {x.dtype} tensor of shape {x.shape}."
        )
    dtype = torch.float32 if coding is None else x.dtype
    stride = x.row_stride()
    return (x, stride) if stride is not None and x.dtype is dtype else (copy(builder, x, dtype), width)


def dense_floats(builder: PlanBuilder, x: View, shape: Sequence[int]) -> View:
    """`x`, broadcast to `shape`, as float32 with a dense last axis."""
    if not x.dtype.is_floating_point or not broadcasts(x.shape, shape):
        raise InputError(
            f"A kernel needs floats of shape {tuple(shape)}, but got {x.dtype} of shape {x.shape}."
        )
    x = x.expand((*x.shape[:-1], shape[-1]))
    is_ready = x.dtype is torch.float32 and (x.strides[-1] == 1 or shape[-1] == 1)
    return (x if is_ready else copy(builder, x, torch.float32)).expand(shape)


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return 0 < len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in pairs)


def index_count(indices: View, dtype: torch.dtype = torch.int64) -> int:
    """How many there are. Refuses those that a kernel cannot read as an array."""
    if indices.dtype is not dtype or not indices.is_dense():
        raise InputError(f"A kernel takes contiguous indices of type {dtype}, but got {indices.dtype} ones.")
    return math.prod(indices.shape)


@dataclass(frozen=True)
class Repeat:
    """`repeat_interleave`, by one count."""

    count: int
    axis: int

    def plan(self, builder: PlanBuilder, x: View) -> View:
        axis = self.axis % len(x.shape)
        shape = (*x.shape[: axis + 1], self.count, *x.shape[axis + 1 :])
        repeated = copy(builder, x.through(lambda tensor: tensor.unsqueeze(axis + 1).expand(shape)))
        return repeated.through(lambda tensor: tensor.flatten(axis, axis + 1))


@dataclass(frozen=True)
class Concatenate:
    axis: int

    def plan(self, builder: PlanBuilder, *parts: View) -> View:
        axis = self.axis % len(parts[0].shape)
        others = {(part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
        if len(others) > 1:
            raise InputError(f"Tensors of shapes {[part.shape for part in parts]} cannot be concatenated.")
        (before, after), sizes = others.pop(), [part.shape[axis] for part in parts]
        output = builder.empty((*before, sum(sizes), *after))
        for place, part in zip(output.through(lambda x: x.split(sizes, axis)), parts, strict=True):
            Map().write(builder, place, part)
        return output
