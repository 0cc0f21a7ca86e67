"""Linear layers that multiply codes by codes, with PyTorch's int8, FP8 and FP4 products."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from fxquant.backends.gpu.kernels import FEW_ROWS, MOST_TILED_ROWS, Linear
from fxquant.backends.gpu.rounding import Rounder
from fxquant.backends.gpu.weights import Weights
from fxquant.backends.lowering import hardware
from fxquant.compat import torch_api
from fxquant.config.dtypes import Dtype, ScaleType
from fxquant.numerics.grid import Grid
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.triton_kernels import products

_LEAST_INT8_ROWS = 32  # cuBLASLt needs more than 16


class NarrowLinear(Linear):
    """It rounds its own input. Its weights' columns are in order."""

    def __init__(self, weights: Weights, dtype: torch.dtype, rounder: Rounder) -> None:
        super().__init__(weights, dtype)
        self.rounder, words = rounder, self.matrix.words
        self.codes = words.view(torch.int8)[:, : self.matrix.depth * self.matrix.layout.bits // 8]
        self.prepare()

    def prepare(self) -> None:
        raise NotImplementedError

    def multiply(self, codes: Tensor, scales: Tensor, zeros: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def product(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        if len(rows) <= FEW_ROWS:
            return self._row_product(self.rounder(rows), bias)
        return self.multiply(*self.rounder.encode(rows), bias)

    def _row_product(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        """That kernel is slow on columns in order, so it reads the words as spans, against shuffled inputs."""
        layout = self.matrix.layout
        span = math.gcd(layout.group // layout.planes, 4)
        shuffled = rows.unflatten(1, (-1, span, layout.planes)).mT.flatten(1)
        return products.row_product(shuffled, self.matrix._replace(layout=layout._replace(span=span)), bias)


class Int8Linear(NarrowLinear):
    kernel = "torch._int_mm"

    def prepare(self) -> None:
        self.sums = self.codes.sum(1, dtype=torch.int32)

    def multiply(self, codes: Tensor, scales: Tensor, zeros: Tensor, bias: Tensor | None) -> Tensor:
        missing = _LEAST_INT8_ROWS - len(codes)
        sums = torch_api.int_mm(
            functional.pad(codes, (0, 0, 0, missing)) if missing > 0 else codes, self.codes.T
        )
        return products.finish(
            sums[None, : len(codes)], self.dtype, bias, scales, self.matrix.scales, zeros, self.sums
        )


class Float8Linear(NarrowLinear):
    kernel = "torch._scaled_mm"

    def prepare(self) -> None:
        fp8 = hardware.products_of(self.codes.device).fp8
        assert fp8 is not None
        self.fp8, self.scales = fp8, self.matrix.scales.float()
        if fp8 is torch.float8_e4m3fnuz:  # the same bits are worth half, and those of -0 are NaN
            self.codes.masked_fill_(self.codes == -128, 0)
            self.scales = self.scales * 4
        self.one = self.scales.new_ones(())

    def multiply(self, codes: Tensor, scales: Tensor, zeros: Tensor, bias: Tensor | None) -> Tensor:
        left, right = codes.view(self.fp8), self.codes.view(self.fp8).T
        # The only type in which every version of PyTorch scales rows and columns itself, which is slow for few rows.
        if self.dtype is torch.bfloat16 and len(codes) > MOST_TILED_ROWS:
            return torch_api.scaled_mm(left, right, scales, self.scales, bias, out_dtype=self.dtype)
        sums = torch_api.scaled_mm(left, right, self.one, self.one, out_dtype=torch.float32)
        return products.finish(sums[None], self.dtype, bias, scales, self.scales)


class Float4Linear(NarrowLinear):
    kernel = "torch.nn.functional.scaled_mm"

    def prepare(self) -> None:
        self.is_mx = self.weights.grid.scale_type is ScaleType.pof2
        blocks, outer = [], []
        for params, shape in zip(self.weights.params, self.weights.shapes.values(), strict=True):
            assert params.scale is not None
            blocks.append(params.scale)
            if params.outer_scale is not None:
                outer.append(params.outer_scale.expand(shape[0]))
        self.blocks, self.outer = self._tiled(torch.cat(blocks)), torch.cat(outer) if outer else None

    def _tiled(self, scales: Tensor) -> Tensor:
        """[rows, blocks] bytes. cuBLAS reads tiles of 128 by 4, in which rows that are 32 apart lie side by side."""
        if not torch.version.hip:
            scales = functional.pad(scales, (0, -scales.shape[1] % 4, 0, -len(scales) % 128))
            scales = scales.view(len(scales) // 128, 4, 32, -1, 4).transpose(1, 3).flatten()
        return scales.view(torch.float8_e8m0fnu if self.is_mx else torch.float8_e4m3fn)

    def multiply(self, codes: Tensor, scales: Tensor, zeros: Tensor, bias: Tensor | None) -> Tensor:
        if self.is_mx:
            recipe, outer = functional.ScalingType.BlockWise1x32, None
            blocks = (scales.view(torch.int32) >> 23).to(torch.uint8)
        else:
            assert self.rounder.scale is not None
            recipe = functional.ScalingType.BlockWise1x16
            outer = self.rounder.scale.expand(len(codes)).contiguous()
            blocks = (scales / self.rounder.scale).to(torch.float8_e4m3fn).view(torch.uint8)
        left, right = (
            part.view(torch.float4_e2m1fn_x2) for part in (codes[:, ::2] | codes[:, 1::2] << 4, self.codes)
        )
        swizzle = (
            functional.SwizzleType.NO_SWIZZLE if torch.version.hip else functional.SwizzleType.SWIZZLE_32_4_4
        )
        sums = functional.scaled_mm(
            left, right.T, self._tiled(blocks), recipe, self.blocks, recipe, swizzle, swizzle
        )
        return products.finish(sums[None], self.dtype, bias, outer, self.outer)


def narrow_linear(weight: QuantizedTensor, inputs: Grid, dtype: torch.dtype) -> type[NarrowLinear] | None:
    """The layer for these grids, if the weight's device has its product."""
    own, grid = hardware.products_of(weight.packed.device), weight.grid
    if any(size % 16 for size in weight.shape) or grid.has_zero_point or grid.float_offset:
        return None
    if "group" not in (grid.scope, inputs.scope):
        if own.int8 and grid.element is Dtype.int8 and inputs.format.is_integer and inputs.format.bits <= 8:
            return Int8Linear
        return Float8Linear if own.fp8 and grid.element is inputs.element is Dtype.fp8_e4m3 else None
    if dtype is not torch.bfloat16 or weight.shape[1] % 128:  # FP4 products give bfloat16
        return None
    blocks = {(side.element, side.group_size, side.scale_type) for side in (grid, inputs)}
    is_mx, is_nv = (
        blocks == {(Dtype.fp4, 32, ScaleType.pof2)},
        blocks == {(Dtype.fp4, 16, ScaleType.fp8_e4m3)},
    )
    return Float4Linear if (is_mx and own.mxfp4) or (is_nv and own.nvfp4) else None
