"""Convolution and pooling. Images are NCHW to the caller, and channels-last in memory."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fxquant.errors import InputError
from fxquant.kernels.elementwise import as_rows, copy, operand
from fxquant.kernels.layout import C, Fields
from fxquant.kernels.linear import Epilogue, product_fields
from fxquant.kernels.plan import PlanBuilder, View
from fxquant.kernels.rounding import Coding, Rounder
from fxquant.kernels.weights import PackedMatrix

Pair = tuple[int, int]


@dataclass(frozen=True)
class Window:
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    ceil_mode: bool = False  # the last window may hang over the edge

    def along_width(self) -> Window:
        return Window((1, self.kernel[1]), (1, self.stride[1]), (0, self.padding[1]), (1, self.dilation[1]))

    def _places(self, size: int, axis: int) -> int:
        step, padding = self.stride[axis], self.padding[axis]
        room = size + 2 * padding - self.dilation[axis] * (self.kernel[axis] - 1) - 1
        if not self.ceil_mode:
            return room // step + 1
        return min(-(-room // step), (size + padding - 1) // step) + 1  # it must not start in the far padding

    def plan(
        self, builder: PlanBuilder, x: View, channels: int, coding: Coding | None
    ) -> tuple[tuple[int, ...], Fields]:
        """The output's (batch, height, width), and the fields that say what a step reads."""
        pixels, stride = as_rows(builder, _channels_last(x), channels, coding)
        if stride != channels:
            pixels = copy(builder, pixels)
        sizes = [self._places(size, axis) for axis, size in enumerate(x.shape[2:])]
        if min(*sizes, *x.shape[1:]) < 1:
            raise InputError(f"An image of shape {x.shape} is too small for a window of {self.kernel}.")
        geometry = {name: getattr(self, name) for name in ("kernel", "stride", "padding", "dilation")}
        return (x.shape[0], *sizes), {
            "input": operand(pixels, coding, [math.prod(x.shape[1:])]),
            "rows": x.shape[0] * math.prod(sizes),
            "patch": {**geometry, "channels": channels, "input": x.shape[2:], "output": sizes},
        }


def _channels_last(x: View) -> View:
    if len(x.shape) != 4:
        raise InputError(f"Images must have four dimensions, but these have the shape {x.shape}.")
    return x.permute(0, 2, 3, 1)


def _on_sequences(layer: Convolution | Pool, builder: PlanBuilder, x: View, residual: View | None) -> View:
    """A sequence of [batch, channels, length] is an image of height one."""
    images = [view.through(lambda tensor: tensor.unsqueeze(2)) for view in (x, residual) if view]
    return layer.plan(builder, *images).through(lambda tensor: tensor.squeeze(2))


@dataclass(frozen=True, eq=False)
class Convolution:
    """Takes integer codes on `input_coding`, or floats, whose patches `rounder` may round."""

    matrix: PackedMatrix
    window: Window
    input_coding: Coding | None = None
    after: Epilogue = Epilogue()
    rounder: Rounder | None = None

    def plan(self, builder: PlanBuilder, x: View, residual: View | None = None) -> View:
        if len(x.shape) == 3 and self.window.kernel[0] == 1:
            return _on_sequences(self, builder, x, residual)
        matrix = self.matrix
        channels, spare = divmod(matrix.storage.depth, math.prod(self.window.kernel))
        if spare:
            raise InputError(f"A convolution's weights do not fill its window of {self.window.kernel}.")
        pixels, source = self.window.plan(builder, x, channels, self.input_coding)
        shape = (*pixels, matrix.columns)
        output, after = self.after.plan(builder, shape, residual and _channels_last(residual))
        if self.window == Window((1, 1)):  # the pixels are the rows
            source = {"rows": source["rows"], "input": {**source["input"], "strides": [channels]}}
        builder.emit("linear", {**source, "after": after}, builder.template("linear", self._fixed_fields))
        return output.permute(0, 3, 1, 2)

    def _fixed_fields(self, builder: PlanBuilder) -> Fields:
        return product_fields(builder, self.matrix, self.rounder, self.input_coding, self.after)


@dataclass(frozen=True, eq=False)
class Pool:
    """Max or mean pooling, or with `taps` of [height, width, channels] a depthwise convolution.

    No window means the whole image. A mean counts padding as zeros.
    """

    pooling: int
    window: Window | None
    taps: Tensor | None = None
    input_coding: Coding | None = None
    after: Epilogue = Epilogue()

    def plan(self, builder: PlanBuilder, x: View, residual: View | None = None) -> View:
        if len(x.shape) == 3 and self.window and self.window.kernel[0] == 1:
            return _on_sequences(self, builder, x, residual)
        _, height, width, channels = _channels_last(x).shape
        window = self.window or Window((height, width))
        fits = self.taps is not None and self.taps.shape == (*window.kernel, channels)
        if self.pooling == C.POOL_DEPTHWISE and not fits:
            raise InputError(f"A depthwise convolution's weights do not fit an image of shape {x.shape}.")
        if self.input_coding and not self.input_coding.grid.format.is_integer:
            raise InputError("Pooling takes floats or integer codes.")
        pixels, source = window.plan(builder, x, channels, self.input_coding)
        output, after = self.after.plan(builder, (*pixels, channels), residual and _channels_last(residual))
        builder.emit(
            "pool", {**source, "after": after}, builder.template("pool", self._fixed_fields, channels)
        )
        return output.permute(0, 3, 1, 2)

    def _fixed_fields(self, builder: PlanBuilder, channels: int) -> Fields:
        return {
            "pooling": self.pooling,
            "taps": None if self.taps is None else self.taps.to("cpu", torch.float32),
            "after": self.after.fields(channels, builder.library.panel),
        }
