"""Whether a grid's scales, in their stored type, can reach a tensor's magnitudes."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fxquant.numerics.fitting import fit_range, value_range
from fxquant.numerics.grid import Affine, Grid

_MOST_NOISE = 1.5  # of the squared error that exact scales leave
_LEAST_REACH = 0.95


def scale_fault(x: Tensor, grid: Grid) -> str | None:
    """ "large" or "small", if the values are too much so. Dead groups are no fault: they add little to the error.

    The control is the same tensor times the power of two that brings it to 1, which no scale type fails at.
    """
    low, high = value_range(x, grid)
    peak = float(torch.maximum(-low, high).max())
    if not 0 < peak < math.inf:
        return None
    if not grid.format.is_scaled:
        is_small = peak < 2.0**grid.format.min_exponent / 4
        return "large" if peak > grid.highest else "small" if is_small else None
    factor = 2.0 ** -math.ceil(math.log2(peak))
    stored = fit_range(low, high, grid).affine(grid).map(lambda part: part.double() * factor)
    control = fit_range(*((bound.double() * factor).float() for bound in (low, high)), grid).affine(grid)
    if any(
        ours < _LEAST_REACH * theirs for ours, theirs in zip(_reach(stored), _reach(control), strict=True)
    ):
        return "large" if peak > 1 else "small"
    is_live = high > low if grid.float_offset else (high > 0) | (low < 0)
    noise, least = (float(affine.scale.double().square().mul(is_live).sum()) for affine in (stored, control))
    return "small" if noise > _MOST_NOISE * least else None


def _reach(affine: Affine) -> list[float]:
    return [float(part.abs().max()) for part in (affine.scale, affine.offset) if part is not None]
