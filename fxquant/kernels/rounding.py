"""Activation grids, in the forms that the kernels read."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from fxquant.config.dtypes import Dtype, RoundType, ScaleRule, ScaleType
from fxquant.kernels.layout import C, Fields
from fxquant.numerics import formats
from fxquant.numerics.fitting import LEAST_SCALE
from fxquant.numerics.grid import Grid, QParams

_FP8_TYPES = {Dtype.fp8_e4m3: C.TYPE_E4M3, Dtype.fp8_e5m2: C.TYPE_E5M2}
# The float32 mantissa bits that each type of scale lacks.
_DROPPED_BITS = {ScaleType.float32: 0, ScaleType.float16: 13, ScaleType.bfloat16: 16, ScaleType.pof2: 23}


def _is_native(grid: Grid) -> bool:
    plain = not (grid.float_offset or grid.signed_scale or grid.outer_group_size)
    return plain and grid.format.bits <= 8 and grid.rounding is RoundType.half_even


def code_type(grid: Grid) -> int | None:
    """The kernels' element type for a tensor of this grid's codes, if they have one."""
    if grid.format.is_integer:
        return C.TYPE_I8 if grid.format.is_signed else C.TYPE_U8
    return _FP8_TYPES.get(grid.element)


@dataclass(frozen=True)
class Coding:
    """A static grid with one scale for the whole tensor."""

    grid: Grid
    scale: float
    zero: float

    @staticmethod
    def of(grid: Grid, params: QParams) -> Coding | None:
        if grid.scope != "tensor" or not _is_native(grid) or params.scale is None:
            return None
        scale, zero, _ = params.affine(grid)
        return Coding(grid, float(scale), 0.0 if zero is None else float(zero))

    @property
    def dtype(self) -> torch.dtype:
        return formats.code_dtype(self.grid.format)

    def fields(self) -> Fields:
        return {"scale": self.scale, "zero": self.zero, "low": self.grid.lowest, "high": self.grid.highest}


@dataclass(frozen=True)
class Rounder:
    """Rounds rows of activations: on a static coding, or with a scale fitted to each `span` values."""

    grid: Grid
    span: int
    coding: Coding | None = None
    is_optional: bool = False  # no part of the model: it only saves time, and must do no harm

    @staticmethod
    def static(coding: Coding, width: int) -> Rounder:
        return Rounder(coding.grid, width, coding)

    @staticmethod
    def dynamic(grid: Grid, rank: int, width: int) -> Rounder | None:
        along_rows = grid.scope in ("token", "group") and [axis % rank for axis in grid.axes] == [rank - 1]
        known_scale = grid.scale_type in _DROPPED_BITS and (
            grid.symmetric or grid.scale_type is not ScaleType.pof2 or grid.scale_rule is ScaleRule.rceil
        )
        if not (along_rows and known_scale and _is_native(grid)):
            return None
        return Rounder(grid, min(grid.group_size or width, width))

    @property
    def has_zero_point(self) -> bool:
        if self.coding is None:
            return not self.grid.symmetric
        return self.coding.zero != (128 if self.grid.highest > 127 and self.grid.format.is_integer else 0)

    @property
    def fits_a_byte(self) -> bool:
        """Whether every level is an int8 multiple of one step, as FP4's are."""
        format = self.grid.format
        return format.is_integer or format.highest / formats.float_values(format)[1] <= 127

    def fields(self, span: int) -> Fields:
        """`span` is this rounder's own, or anything longer when that is a whole row."""
        format = self.grid.format
        levels = {}
        if not format.is_integer:
            levels = {"least_binade": 2.0**format.min_exponent, "relative_step": 2.0**-format.mantissa_bits}
        if self.coding is not None:
            return {"kind": C.ROUND_STATIC, "grid": self.coding.fields(), "span": span, **levels}
        return {"span": span, **self._scale_fields(), **levels}

    def _scale_fields(self) -> Fields:
        """`numerics.fitting.fit_range`, as the numbers that the kernels' one formula takes."""
        grid, format = self.grid, self.grid.format
        # A symmetric unsigned grid is a signed one with its codes shifted, and stands for the same values.
        middle = (grid.highest + 1) // 2 if grid.symmetric and not format.is_signed else 0
        low, high = grid.lowest - middle, grid.highest - middle
        up, down = (high, -low) if grid.symmetric else (high - low, 1)
        dropped = _DROPPED_BITS[grid.scale_type]
        carry, least = (1 << dropped) - 1, LEAST_SCALE
        most = (
            2.0**127
            if grid.scale_type is ScaleType.pof2
            else torch.finfo(getattr(torch, grid.scale_type.name)).max
        )
        if grid.scale_type is ScaleType.pof2:
            least = 2.0**-126
            if grid.scale_rule is not ScaleRule.rceil:
                up = down = 2.0 ** math.floor(math.log2(high))
                even = 1 << max(22 - format.mantissa_bits, 0)
                carry = {ScaleRule.floor: 0, ScaleRule.even: even}.get(grid.scale_rule, carry)
        elif format.bits >= 8:
            down = up
        return {
            "kind": C.ROUND_SYMMETRIC if grid.symmetric else C.ROUND_ASYMMETRIC,
            "grid": {"low": low, "high": high},
            "up": up,
            "down": down,
            "least_scale": least,
            "most_scale": most,
            "scale_quantum": 2.0**-24 if grid.scale_type is ScaleType.float16 else 0,
            "scale_carry": carry,
            "scale_mask": 0xFFFFFFFF >> dropped << dropped,
        }
