"""Rounding columns one after another, each making up for the errors before it.

This is GPTQ (Frantar et al., 2022) in the form that needs no inverse. Write the Hessian as R R^T with R
upper triangular; then column j is rounded from w_j + sum over i < j of (w_i - q_i) R_ij / R_jj, and its
own rounding error costs R_jj^2. Weights are stacks [groups, out, in], as in `moments`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fxquant.numerics.grid import Affine, Grid
from fxquant.numerics.products import matmul

_DAMPING_STEPS = 6
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Factor:
    """The triangular factor of a damped Hessian whose columns are in processing order."""

    order: Tensor  # [groups, in]
    hessian: Tensor  # as it was given
    diagonal: Tensor  # damped and in order, [groups, in]
    upper: Tensor
    extra_damping: float = 0.0  # as a share of the mean diagonal; what it took to factorize

    @functools.cached_property
    def shares(self) -> Tensor:
        """At [j, i], how much of column i's error column j makes up for."""
        pivots = self.upper.diagonal(dim1=1, dim2=2)[..., None]
        return torch.div(self.upper.mT, pivots, out=self.upper.new_empty(self.upper.shape))

    @functools.cached_property
    def pull(self) -> Tensor:
        """The damped Hessian in order, each row over its diagonal entry."""
        matrix = _permuted(self.hessian, self.order)
        matrix.diagonal(dim1=1, dim2=2).copy_(self.diagonal)
        return matrix.div_(self.diagonal[..., None])

    def ordered(self, stack: Tensor) -> Tensor:
        """[groups, out, in] as [groups, in, out], in processing order, so that a column is contiguous."""
        return stack.mT[torch.arange(len(stack), device=stack.device)[:, None], self.order]

    def restored(self, columns: Tensor) -> Tensor:
        return columns[
            torch.arange(len(columns), device=columns.device)[:, None], self.order.argsort(dim=1)
        ].mT

    def column_costs(self) -> Tensor:
        """What a unit of rounding error costs in each column, [groups, 1, in]."""
        return self.restored(self.upper.diagonal(dim1=1, dim2=2).square()[..., None])

    def solve(self, stack: Tensor) -> Tensor:
        """stack @ inverse(hessian)"""
        half = torch.linalg.solve_triangular(self.upper, self.ordered(stack), upper=True)
        return self.restored(torch.linalg.solve_triangular(self.upper.mT, half, upper=False))


def _permuted(matrices: Tensor, order: Tensor) -> Tensor:
    """A few rows at a time, as a wide layer's Hessian is the largest thing in memory."""
    result = torch.empty_like(matrices, memory_format=torch.contiguous_format)
    groups = torch.arange(len(order), device=order.device)[:, None]
    for start in range(0, order.shape[1], _ROWS_AT_ONCE):
        rows = matrices[groups, order[:, start : start + _ROWS_AT_ONCE]]
        result[:, start : start + _ROWS_AT_ONCE] = rows.gather(2, order[:, None].expand(rows.shape))
    return result


def mean_diagonal(hessian: Tensor) -> Tensor:
    """[groups, 1]. It is 1 for a group that saw nothing, which then rounds to nearest."""
    mean = hessian.diagonal(dim1=1, dim2=2).mean(dim=1, keepdim=True)
    return torch.where(mean > 0, mean, 1)


def largest_eigenvalue(hessian: Tensor) -> Tensor:
    """[groups, 1], by power iteration."""
    unit = mean_diagonal(hessian)[..., None]
    vector = hessian.diagonal(dim1=1, dim2=2)[..., None] / unit
    for _ in range(40):
        vector = hessian @ torch.nn.functional.normalize(vector, dim=1) / unit
    return (vector.norm(dim=1) * unit[..., 0]).clamp(min=unit[..., 0])


def factorize(hessian: Tensor, damping: Tensor, *, by_activity: bool) -> Factor | None:
    """Adds `damping` to the diagonal, and more if that is not enough. None if nothing is."""
    groups, size, _ = hessian.shape
    order = torch.arange(size, device=hessian.device).expand(groups, size)
    if by_activity:
        order = hessian.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
    backwards = _permuted(hessian, order.flip(1))  # its lower factor, reversed, is the upper one
    base = (hessian.diagonal(dim1=1, dim2=2) + damping).gather(1, order)
    for extra in (0.0, *(10.0 ** (step + 1 - _DAMPING_STEPS) for step in range(_DAMPING_STEPS))):
        diagonal = base + extra * mean_diagonal(hessian)
        backwards.diagonal(dim1=1, dim2=2).copy_(diagonal.flip(1))
        lower, failures = torch.linalg.cholesky_ex(backwards)
        pivots = lower.diagonal(dim1=1, dim2=2).flip(1).square()
        # A pivot that is lost in float32's rounding would blow errors up as surely as a negative one.
        if not failures.any() and bool((pivots > 1e-6 * diagonal).all()):
            del backwards
            return Factor(order, hessian, diagonal, lower.flip(1, 2), extra)
    return None


def round_columns(
    weight: Tensor,
    factor: Factor,
    grid: Grid,
    affine: Affine,
    *,
    block_size: int = 128,
    first_column: Tensor | None = None,
    regroup: Callable[[Tensor, slice], Affine] | None = None,
) -> Tensor:
    """The chosen elements. `affine` has the weight's shape.

    `first_column` ([groups, out]) is rounded in place of the first processed column. `regroup` gets each
    group of columns as the earlier columns have left it, and returns that group's parameters, [groups, out, 1].
    """
    target, affine = factor.ordered(weight), affine.map(factor.ordered)
    size, shares = target.shape[1], factor.shares
    errors = torch.zeros_like(target)
    elements = []
    block_size = grid.group_size if regroup else block_size
    for start in range(0, size, block_size):
        block = slice(start, min(start + block_size, size))
        carried = (
            matmul(shares[:, block, :start], errors[:, :start])
            if start
            else torch.zeros_like(target[:, block])
        )
        if regroup is not None:
            moved = torch.linalg.solve_triangular(
                shares[:, block, block], carried, upper=False, unitriangular=True
            )
            group = regroup((target[:, block] + moved).mT, block).map(lambda part: part.mT)
        wanted = carried + target[:, block]
        if first_column is not None and not start:
            wanted[:, 0] = first_column
        for j in range(start, block.stop):
            here = slice(j, j + 1)
            column = torch.baddbmm(wanted[:, j - start, None], shares[:, here, start:j], errors[:, start:j])
            params = group if regroup else affine.map(operator.itemgetter((slice(None), here)))
            elements.append(grid.snap(column, params))
            errors[:, here] = target[:, here] - params.value(elements[-1])
    return factor.restored(torch.cat(elements, dim=1))


def descend(
    weight: Tensor, elements: Tensor, factor: Factor, grid: Grid, affine: Affine, sweeps: int
) -> Tensor:
    """Coordinate descent: each column in turn moves to its best grid point, given all the others."""
    affine, elements = affine.map(factor.ordered), factor.ordered(elements)
    values = affine.value(elements).float()
    target, size = factor.ordered(weight), values.shape[1]
    pull = factor.pull
    for _ in range(sweeps):
        for start in range(0, size, 128):
            block = slice(start, min(start + 128, size))
            wanted = values[:, block] + matmul(pull[:, block], target - values)
            undone = torch.zeros_like(wanted)
            for offset, j in enumerate(range(start, block.stop)):
                here = slice(j, j + 1)
                column = torch.baddbmm(wanted[:, offset, None], pull[:, here, start:j], undone[:, :offset])
                params = affine.map(operator.itemgetter((slice(None), here)))
                elements[:, here] = snapped = grid.snap(column, params)
                undone[:, offset, None] = values[:, here] - params.value(snapped)
            values[:, block] -= undone
    return factor.restored(elements)


def best_scales(
    weight: Tensor, elements: Tensor, factor: Factor, affine: Affine, group_size: int, dtype: torch.dtype
) -> Affine:
    """Each run of columns in turn takes the scale, of type `dtype`, that is best for its elements and all others."""
    steps = (elements if affine.zero_point is None else elements - affine.zero_point).float()
    damping = factor.restored(factor.diagonal[..., None]) - factor.hessian.diagonal(dim1=1, dim2=2)[:, None]
    error, scale = weight - affine.value(elements), affine.scale.clone()
    for start in range(0, weight.shape[2], group_size):
        run = slice(start, start + group_size)
        own, old = steps[..., run], scale[..., start : start + 1].clone()
        gradient = matmul(error, factor.hessian[:, run].mT) + damping[..., run] * error[..., run]
        curvature = matmul(own, factor.hessian[:, run, run]) + damping[..., run] * own
        change = (own * gradient).sum(dim=2, keepdim=True) / (own * curvature).sum(dim=2, keepdim=True)
        new = (old + change).to(dtype).float()
        # A run of zeros says nothing of its scale.
        new = torch.where(new.isfinite() & (new / old > 0.5), new, old)
        scale[..., run] = new
        error[..., run] -= own * (new - old)
    return affine._replace(scale=scale)
