"""Where solvers would launch most of their operators. Each step is one kernel, in C or Triton, where that works."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fxquant import triton_kernels
from fxquant.numerics.grid import Affine, Grid

_CPU = torch.device("cpu")


def round_block(
    wanted: Tensor, start: Tensor, shares: Tensor, grid: Grid, affine: Affine
) -> tuple[Tensor, Tensor]:
    """Rounds column j from wanted_j + sum over i < j of shares_ji error_i, where error_i is start_i less its value.

    Returns the elements and the errors. Like `wanted`, `start` and `affine` they are [groups, columns, rows].
    """
    from fxquant.kernels import solving

    trial = functools.partial(_try_round_block, grid, affine)
    is_fused = _works("round_block", wanted.device, (grid.elements, _kind(affine)), trial)
    if not is_fused and (kernels := solving.library_for(wanted, grid, wanted.shape[1])):
        return solving.round_block(kernels, wanted, start, shares, grid, affine)
    return _round_block(wanted, start, shares, grid, affine, is_fused)


def _round_block(
    wanted: Tensor, start: Tensor, shares: Tensor, grid: Grid, affine: Affine, is_fused: bool
) -> tuple[Tensor, Tensor]:
    if is_fused:
        from fxquant.triton_kernels import solving

        return solving.round_block(wanted, start, shares, affine, grid.elements)
    elements, errors = [], torch.zeros_like(start)
    for j in range(wanted.shape[1]):
        here = slice(j, j + 1)
        column = torch.baddbmm(wanted[:, here], shares[:, here, :j], errors[:, :j])
        params = affine.map(operator.itemgetter((slice(None), here)))
        elements.append(grid.snap(column, params))
        errors[:, here] = start[:, here] - params.value(elements[-1])
    return torch.cat(elements, dim=1), errors


def _try_round_block(grid: Grid, like: Affine, device: torch.device, is_fused: bool) -> Sequence[Tensor]:
    wanted = _sample(device, 2, 6, 5) * grid.highest
    # One share for each column, so that the order of a sum cannot change a code.
    shares = torch.eye(6, device=device).repeat_interleave(2, dim=0)[:6].tril(-1).expand(2, 6, 6) / 2
    return _round_block(wanted, wanted * 0.75, shares, grid, _sample_affine(like, wanted), is_fused)


def rounding_errors(
    rows: Tensor, costs: Tensor, units: Tensor, grid: Grid, affine: Affine, power: int
) -> Tensor:
    """Each row's sum of cost * |error / unit| ** power. Like `units` and `affine` it is [rows, 1]."""
    from fxquant.kernels import solving

    width = min(rows.shape[1], 5000)  # past its widest tile, the kernel is the same
    trial = functools.partial(_try_rounding_errors, width, grid, affine, power)
    is_fused = _works("rounding_errors", rows.device, (width, grid.elements, _kind(affine), power), trial)
    if not is_fused and (kernels := solving.library_for(rows, grid)):
        return solving.rounding_errors(kernels, rows, costs, units, grid, affine, power)
    return _rounding_errors(rows, costs, units, grid, affine, power, is_fused)


def _rounding_errors(
    rows: Tensor, costs: Tensor, units: Tensor, grid: Grid, affine: Affine, power: int, is_fused: bool
) -> Tensor:
    if is_fused:
        from fxquant.triton_kernels import solving

        return solving.rounding_errors(rows, costs, units, affine, grid.elements, power)
    error = grid.nearest(rows, affine).sub_(rows).div_(units)
    error = error.square_() if power == 2 else error.abs_().pow_(power)
    return error.mul_(costs).sum(dim=1, keepdim=True)


def _try_rounding_errors(
    width: int, grid: Grid, like: Affine, power: int, device: torch.device, is_fused: bool
) -> Sequence[Tensor]:
    rows, units = _sample(device, 3, width) * grid.highest, _sample(device, 3, 1) + 2
    return [_rounding_errors(rows, rows.abs(), units, grid, _sample_affine(like, units), power, is_fused)]


def rescale_run(
    error: Tensor,
    scale: Tensor,
    steps: Tensor,
    damping: Tensor,
    products: tuple[Tensor, Tensor],
    dtype: torch.dtype,
) -> None:
    """Gives each row of a run of columns its best scale of type `dtype`, and updates its `error`, both in place.

    `products` are the run's columns of the whole error, and of `steps`, times the undamped Hessian.
    """
    trial = functools.partial(_try_rescale_run, error.shape[2], dtype)
    is_fused = _works("rescale_run", error.device, (error.shape[2], dtype), trial)
    _rescale_run(error, scale, steps, damping, products, dtype, is_fused)


def _rescale_run(
    error: Tensor,
    scale: Tensor,
    steps: Tensor,
    damping: Tensor,
    products: tuple[Tensor, Tensor],
    dtype: torch.dtype,
    is_fused: bool,
) -> None:
    if is_fused:
        from fxquant.triton_kernels import solving

        solving.rescale_run(error, scale, steps, damping, products, dtype)
        return
    gradient, curvature, old = products[0] + damping * error, products[1] + damping * steps, scale[..., :1]
    change = (steps * gradient).sum(dim=2, keepdim=True) / (steps * curvature).sum(dim=2, keepdim=True)
    new = (old + change).to(dtype).float()
    # A run of zeros says nothing of its scale.
    new = torch.where(new.isfinite() & (new / old > 0.5), new, old)
    error -= steps * (new - old)
    scale.copy_(new)


def _try_rescale_run(
    width: int, dtype: torch.dtype, device: torch.device, is_fused: bool
) -> Sequence[Tensor]:
    # The best scales have few digits, so that the order of a sum cannot change how they round.
    steps, best = (_sample(device, 2, 3, width) * 4).round(), (_sample(device, 2, 3, 1) * 16).round() / 16 + 1
    error, scale = steps * (best - 1), torch.ones_like(steps)
    _rescale_run(error, scale, steps, scale[:, :1] / 2, (error * 3, steps * 3), dtype, is_fused)
    return error, scale


def _works(
    kernel: str,
    device: torch.device,
    variant: tuple[object, ...],
    trial: Callable[[torch.device, bool], Sequence[Tensor]],
) -> bool:
    def agrees() -> bool:
        pairs = zip(trial(device, True), trial(_CPU, False), strict=True)
        return all(torch.allclose(got.cpu(), wanted, rtol=1e-5, atol=1e-5) for got, wanted in pairs)

    return triton_kernels.works(kernel, device, variant, agrees)


def _kind(affine: Affine) -> tuple[bool, ...]:
    return tuple(part is None for part in affine)


def _sample(device: torch.device, *shape: int) -> Tensor:
    """Values between -1 and 1, the same on every device."""
    return (
        torch.arange(1.0, math.prod(shape) + 1, dtype=torch.float32, device=_CPU).sin().view(shape).to(device)
    )


def _sample_affine(like: Affine, x: Tensor) -> Affine:
    """Of the shape of `x`, with the parts that `like` has."""
    noise = _sample(x.device, *x.shape)
    parts = (noise / 4 + 0.75, (noise + 1).round(), noise)
    return Affine._make(None if own is None else part for own, part in zip(like, parts, strict=True))
