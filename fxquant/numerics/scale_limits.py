"""Whether a grid's scales, in their stored type, can reach a tensor's magnitudes."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fxquant.config.dtypes import ScaleType
from fxquant.numerics.fitting import LEAST_SCALE, fit_range, single_level
from fxquant.numerics.grid import Affine, Grid

_MOST_NOISE = 1.5  # of the squared error that exact scales leave
_LEAST_REACH = 0.95


def scale_fault(low: Tensor, high: Tensor, grid: Grid) -> str | None:
    """Whether a tensor with these ranges is too "large" or "small" as a whole.

    The control is the same tensor times the power of two that brings it to 1, which no scale type fails at.
    """
    peak = float(torch.maximum(-low, high).max())
    if not 0 < peak < math.inf:
        return None
    if not grid.format.is_scaled:
        is_small = peak < 2.0**grid.format.min_exponent / 4
        return "large" if peak > grid.highest else "small" if is_small else None
    power = -math.ceil(math.log2(peak))

    def scaled(x: Tensor) -> Tensor:
        """In two steps, since float32 may not hold the factor itself."""
        return x.float() * 2.0 ** (power // 2) * 2.0 ** (power - power // 2)

    stored = fit_range(low, high, grid).affine(grid).map(scaled)
    control = fit_range(scaled(low), scaled(high), grid).affine(grid)
    if any(
        ours < _LEAST_REACH * theirs for ours, theirs in zip(_reach(stored), _reach(control), strict=True)
    ):
        return "large" if peak > 1 else "small"
    is_live = high > low if grid.float_offset else (high > 0) | (low < 0)
    noise, least = (float(affine.scale.square().where(is_live, 0).sum()) for affine in (stored, control))
    return "small" if noise > _MOST_NOISE * least else None


def loses_groups(low: Tensor, high: Tensor, grid: Grid) -> bool:
    """Whether float16 is too coarse for some scale. A later layer may well magnify a quiet group."""
    if grid.scale_type is not ScaleType.float16:
        return False
    stored, exact = (fit_range(low, high, own).affine(own).scale.abs() for own in (grid, single_level(grid)))
    return bool(((stored > _MOST_NOISE * exact) & (exact > LEAST_SCALE)).any())


def _reach(affine: Affine) -> list[float]:
    return [float(part.abs().max()) for part in (affine.scale, affine.offset) if part is not None]
