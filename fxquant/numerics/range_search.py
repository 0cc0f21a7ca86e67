"""Choosing each range where the rounding error, weighted by what it costs, is least."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from fxquant.config.dtypes import Dtype, ScaleType
from fxquant.numerics.fitting import fit, fit_range, single_level, value_range
from fxquant.numerics.grid import Affine, Grid, QParams, repeat_along
from fxquant.numerics.inner_loops import rounding_errors
from fxquant.numerics.pieces import values_at_once

_CHUNK = 1 << 19  # values searched at a time, so that they stay in the cache
_WIDEST, _WIDENINGS = 1.5, 256

Chunk = tuple[Tensor, Tensor]  # rows, and the cost of an error in each value
Mapper = Callable[[Callable[[Chunk], Tensor], Sequence[Chunk]], Iterable[Tensor]]


def search_params(
    x: Tensor, grid: Grid, costs: Tensor | None = None, power: int = 2, mapper: Mapper = map
) -> QParams:
    """`costs` broadcasts against `x`. The full range is always a candidate. `mapper` may share the work out."""
    if not grid.format.is_scaled or grid.format.bits > 8 or grid.group_rows > 1:  # FP8 blocks gain nothing
        return fit(x, grid)
    outer_scale = None
    if grid.scale_type is ScaleType.fp8_e4m3:
        outer_scale = fit(x * max(_factors(grid)), grid).outer_scale  # room for the widest candidate
    searched = single_level(grid) if grid.outer_group_size else grid
    searched = dataclasses.replace(searched, scope="channel", axes=(0,), group_size=0)
    rows = grid.rows(x.float())
    weights = grid.rows((x.new_ones(()) if costs is None else costs).expand(x.shape), fill=0)
    step = max(values_at_once(x.device, _CHUNK) // rows.shape[1], 1)
    chunks = list(zip(rows.split(step), weights.split(step), strict=True))
    found = mapper(lambda chunk: _RangeSearch(chunk[0], chunk[1], searched, outer_scale, power).run(), chunks)
    bounds = torch.cat([part.to(x.device) for part in found])
    low, high = (bound.reshape(grid.param_shape(x.shape)) for bound in bounds.unbind(1))
    params = fit_range(low, high, grid, outer_scale)
    return _best_sub_scales(params, grid, searched, chunks, power) if grid.outer_group_size else params


def _best_sub_scales(
    params: QParams, grid: Grid, by_row: Grid, chunks: Sequence[Chunk], power: int
) -> QParams:
    """Rounding a searched scale to a few bits undoes part of the search. So its neighbours are tried too."""
    assert params.scale is not None
    inner, shape, axis = Dtype[grid.scale_type.name].format, params.scale.shape, grid.axes[0]
    sizes, ratio = [len(rows) for rows, _ in chunks], grid.outer_group_size // grid.group_size
    pairs = [(params.scale, params.outer_scale), (params.offset, params.outer_offset)]
    kept = [(own, outer) for own, outer in pairs if own is not None and outer is not None]
    starts = torch.stack([own.flatten() for own, _ in kept], dim=1)
    units = torch.stack([repeat_along(outer, axis, ratio, shape[axis]).flatten() for _, outer in kept], dim=1)
    moves = torch.tensor(list(itertools.product((0.0, -1.0, 1.0), repeat=len(kept))), device=starts.device)
    found = []
    for (rows, costs), start, unit in zip(chunks, starts.split(sizes), units.split(sizes), strict=True):
        peak = rows.abs().amax(dim=1, keepdim=True).clamp(min=1e-30)
        best, least = start.float(), torch.full_like(peak, torch.inf)
        for move in moves:
            steps = (start + move).clamp_(inner.lowest, inner.highest)
            scale, offset = (steps * unit).tensor_split([1], dim=1)
            affine = Affine(scale, offset=offset if grid.float_offset else None)
            error = rounding_errors(rows, costs, peak, by_row, affine, power)
            is_better = (error < least) & (scale != 0)
            best, least = torch.where(is_better, steps, best), torch.where(is_better, error, least)
        found.append(best.to(starts.dtype))
    chosen = [part.reshape(shape) for part in torch.cat(found).unbind(1)]
    return params._replace(scale=chosen[0], offset=chosen[1] if grid.float_offset else None)


def spare_columns(x: Tensor, grid: Grid, costs: Tensor, is_spared: Tensor) -> QParams:
    """Widens each row's range until the few spared columns fall near grid points.

    `costs` has one entry for each column. The other columns count with the mean error of rounding.
    """
    (low, high), spared = value_range(x, grid), x[:, is_spared].float()
    own_costs, other_costs = costs[is_spared], costs[~is_spared].sum()
    best, least = torch.ones_like(low), torch.full_like(low, torch.inf)
    for factor in torch.linspace(1, _WIDEST, _WIDENINGS).tolist():
        affine = fit_range(low * factor, high * factor, grid).affine(grid)
        error = grid.nearest(spared, affine).sub_(spared).square_().mul_(own_costs).sum(dim=1, keepdim=True)
        error += other_costs * affine.scale.square() / 12
        best, least = torch.where(error < least, factor, best), torch.minimum(error, least)
    return fit_range(low * best, high * best, grid)


def _factors(grid: Grid) -> Sequence[float]:
    """Multiples of the full range to try. Coarser grids gain from clipping more."""
    if grid.scale_type is ScaleType.pof2:
        return (2.0, 0.5)
    if grid.format.levels:  # a negative factor mirrors the table, which is not symmetric
        factors = torch.linspace(0.86, 1.22, 10).tolist()
        return [*factors, -1.0, -1.05, -1.1, -1.15, -1.21] if grid.signed_scale else factors
    if not grid.format.is_integer:  # a float's steps are uneven, so a wider range can fit better
        return (0.85, 0.92, 1.08, 1.17, 1.27, 1.38, 1.5)
    least = {2: 0.35, 3: 0.55, 4: 0.7}.get(grid.format.bits, 0.85)
    least = least**2 if grid.scope != "group" else least  # long rows have longer tails
    if grid.signed_scale and grid.format.bits <= 3 and grid.scope == "group":
        # A mirrored grid has a level less on the side of the largest value, and one more on the other.
        return [*torch.linspace(0.7, 0.96, 8).tolist(), 1.05, 1.11, 1.18, 1.27, -1.0, -1.1, -1.2, -1.32]
    count = 16 if grid.symmetric else 7
    factors = torch.linspace(least, 1, count + 1)[:-1].tolist()
    return [*factors, 1.04, 1.09, 1.14] if grid.signed_scale else factors


class _RangeSearch:
    def __init__(
        self, rows: Tensor, costs: Tensor, grid: Grid, outer_scale: Tensor | None, power: int
    ) -> None:
        self.rows, self.costs, self.grid, self.outer_scale, self.power = rows, costs, grid, outer_scale, power
        self.full = torch.stack([rows.amin(dim=1), rows.amax(dim=1)], dim=1)
        # Ranges shrink towards zero, or towards their nearer end where they do not hold zero.
        self.centre = torch.zeros_like(self.full[:, :1]).clamp(self.full[:, :1], self.full[:, 1:])
        self.centre *= grid.float_offset
        self.best = torch.ones_like(self.full)
        # Keeps powers of errors finite.
        self.unit = self.full.abs().amax(dim=1, keepdim=True).clamp(min=1e-30)
        self.least = self._error(self.best)

    def _bounds(self, factors: Tensor) -> Tensor:
        bounds = self.centre + (self.full - self.centre) * factors
        return torch.where(factors < 0, bounds.flip(1), bounds) if self.grid.signed_scale else bounds

    def _error(self, factors: Tensor) -> Tensor:
        bounds = self._bounds(factors)
        affine = fit_range(bounds[:, :1], bounds[:, 1:], self.grid, self.outer_scale).affine(self.grid)
        return rounding_errors(self.rows, self.costs, self.unit, self.grid, affine, self.power)

    def _try(self, factors: Tensor) -> None:
        error = self._error(factors)
        is_better = error < self.least
        self.best = torch.where(is_better, factors, self.best)
        self.least = torch.where(is_better, error, self.least)

    def run(self) -> Tensor:
        factors = _factors(self.grid)
        for factor in factors:
            self._try(torch.full_like(self.best, factor))
        if not self.grid.symmetric and self.grid.scale_type is not ScaleType.pof2:
            stride = factors[1] - factors[0]
            for size in (2 * stride, stride, stride / 2):  # then each end alone, in ever finer steps
                for end, move in itertools.product((0, 1), (size, -size)):
                    moved = self.best.clone()
                    moved[:, end].add_(move)
                    self._try(moved.clamp_(0.05, 1.1))
        return self._bounds(self.best)
