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
from fxquant.numerics.inner_loops import rescale_run, round_block
from fxquant.numerics.pieces import values_at_once
from fxquant.numerics.products import matmul

_DAMPING_STEPS = 6
_VALUES_AT_ONCE = 1 << 20
_BLOCK_SIZE = 128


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
    step = max(values_at_once(order.device, _VALUES_AT_ONCE) // order.numel(), 1)
    for start in range(0, order.shape[1], step):
        rows = matrices[groups, order[:, start : start + step]]
        result[:, start : start + step] = rows.gather(2, order[:, None].expand(rows.shape))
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
        if ((failures == 0)[:, None] & (pivots > 1e-6 * diagonal)).all():
            del backwards
            return Factor(order, hessian, diagonal, lower.flip(1, 2), extra)
    return None


def round_columns(
    weight: Tensor,
    factor: Factor,
    grid: Grid,
    affine: Affine,
    *,
    block_size: int = _BLOCK_SIZE,
    first_column: Tensor | None = None,
    regroup: Callable[[Tensor, slice], Affine] | None = None,
) -> Tensor:
    """The chosen elements. `affine` has the weight's shape.

    `first_column` ([groups, out]) is rounded in place of the first processed column. `regroup` gets each
    group of columns as the earlier columns have left it, and returns that group's parameters in its shape.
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
            params = regroup((target[:, block] + moved).mT, block).map(lambda part: part.mT)
        else:
            params = affine.map(operator.itemgetter((slice(None), block)))
        wanted = carried + target[:, block]
        if first_column is not None and not start:
            wanted[:, 0] = first_column
        chosen, errors[:, block] = round_block(
            wanted, target[:, block], shares[:, block, block], grid, params
        )
        elements.append(chosen)
    return factor.restored(torch.cat(elements, dim=1))


def descend(
    weight: Tensor, elements: Tensor, factor: Factor, grid: Grid, affine: Affine, sweeps: int
) -> Tensor:
    """Coordinate descent: each column in turn moves to its best grid point, given all the others."""
    affine, elements = affine.map(factor.ordered), factor.ordered(elements)
    values = affine.value(elements).float()
    target, pull = factor.ordered(weight), factor.pull
    errors = target - values
    for _ in range(sweeps):
        for start in range(0, values.shape[1], _BLOCK_SIZE):
            block = slice(start, start + _BLOCK_SIZE)
            own, params = values[:, block], affine.map(operator.itemgetter((slice(None), block)))
            wanted = own + matmul(pull[:, block], errors)
            elements[:, block], undone = round_block(wanted, own, pull[:, block, block], grid, params)
            torch.sub(target[:, block], own.sub_(undone), out=errors[:, block])
    return factor.restored(elements)


def best_scales(
    weight: Tensor, elements: Tensor, factor: Factor, affine: Affine, group_size: int, dtype: torch.dtype
) -> Affine:
    """Each run of columns in turn takes the scale, of type `dtype`, that is best for its elements and all others."""
    steps = (elements if affine.zero_point is None else elements - affine.zero_point).float()
    hessian = factor.hessian
    damping = factor.restored(factor.diagonal[..., None]) - hessian.diagonal(dim1=1, dim2=2)[:, None]
    error, scale = weight - affine.value(elements), affine.scale.clone()
    for start in range(0, weight.shape[2], group_size):
        run = slice(start, start + group_size)
        products = matmul(error, hessian[:, run].mT), matmul(steps[..., run], hessian[:, run, run])
        rescale_run(error[..., run], scale[..., run], steps[..., run], damping[..., run], products, dtype)
    return affine._replace(scale=scale)
