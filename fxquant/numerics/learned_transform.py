"""Learning the transform of a layer's input that makes rounding cost the output least.

The form is FlatQuant's (Sun et al., 2024): a scale for each channel, and a Kronecker product. The loss needs no run of
the model. A token's noise follows its range, and costs as much as its squared gradient, which transforms as weights do.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fxquant.numerics.fitting import fake_quantize_dynamic
from fxquant.numerics.grid import Grid
from fxquant.numerics.hadamard import hadamard_transform
from fxquant.numerics.kronecker import for_weights, kronecker_transform

_TOKENS_PER_STEP, _ROWS_PER_STEP, _JUDGED_ROWS = 256, 64, 512
_SCALE_RATE, _MATRIX_RATE = 0.04, 0.012
_LEFT_BY_SOLVER = 0.5  # of the weights' rounding error
_MOST_ERROR_WITH_MATRICES = 0.95  # they cost bytes and time


class Transform(NamedTuple):
    """The scales divide the channels. Any online rotation comes next, and then the two factors."""

    scales: Tensor
    factors: tuple[Tensor, Tensor] | None


@dataclass(frozen=True)
class TransformProblem:
    """Samples are [2, tokens, in]: inputs and their gradients. Like `weight`, they are past the rotation."""

    fitted: Tensor
    held_out: Tensor
    weight: Tensor
    input_grid: Grid
    weight_grid: Grid | None
    block: int  # of the rotation; 1 where there is none
    channels: Tensor  # which scale each input takes; -1 for none
    scale_count: int
    sizes: tuple[int, int] | None  # of the factors, if there may be any

    def solve(self, steps: int, generator: torch.Generator) -> tuple[Transform, float] | None:
        """The transform, and the share of the held-out error that it leaves. None if it does not help."""
        fitted, held_out, weight = map(self._unrotated, (self.fitted, self.held_out, self.weight))
        some_rows = weight[:: -(-len(weight) // _JUDGED_ROWS)]
        start = Transform(weight.new_ones(self.scale_count), None)
        share = _LEFT_BY_SOLVER * _relative_error(self.weight, self.weight_grid)
        share /= max(_relative_error(self.fitted[0], self.input_grid), 1e-30)
        with torch.inference_mode(False), torch.enable_grad():
            learned = self._learn(fitted.clone(), weight.clone(), share, steps, generator)

        def errors(transform: Transform) -> Tensor:
            x, (gradient, rows), volume = self._applied(transform, *held_out, some_rows)
            missed = fake_quantize_dynamic(x, _by_rows(self.input_grid)) - x
            return torch.stack([(missed * gradient).square().sum(), self._weight_noise(rows) * volume])

        best, least, first = None, 1.0, errors(start)
        candidates = [(learned._replace(factors=None), 1.0), (learned, _MOST_ERROR_WITH_MATRICES)]
        for transform, most in candidates[: 2 if learned.factors else 1]:
            of_inputs, of_weights = (errors(transform) / first).tolist()
            error = (of_inputs + share * of_weights) / (1 + share)
            if error < most * least:
                best, least = transform, error
        return None if best is None else (best, least)

    def _learn(
        self, samples: Tensor, weight: Tensor, share: float, steps: int, generator: torch.Generator
    ) -> Transform:
        logs = weight.new_zeros(self.scale_count, requires_grad=True)
        factors = [torch.eye(size, device=weight.device, requires_grad=True) for size in self.sizes or ()]
        rates = (_SCALE_RATE, _MATRIX_RATE)
        optimizer = torch.optim.Adam([{"params": [logs]}, {"params": factors}])

        def present() -> Transform:
            # With a determinant of one, values stay about as large as they were.
            own = [x * (-torch.linalg.slogdet(x)[1] / len(x)).exp() for x in factors]
            return Transform((logs - logs.mean()).exp(), (own[0], own[1]) if own else None)

        def noises(tokens: Tensor, rows: Tensor) -> Tensor:
            x, (gradient, rows), volume = self._applied(present(), *tokens, rows)
            grid = _by_rows(self.input_grid)
            costs = grid.rows(gradient, fill=0).square().sum(dim=1)
            return torch.stack([(_noise(x, grid) * costs).sum() / len(x), self._weight_noise(rows) * volume])

        with torch.no_grad():
            units = weight.new_tensor([1, share]) / noises(samples, weight[:_JUDGED_ROWS]).clamp(min=1e-30)
        for step in range(steps):
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * (1 - step / steps)
            tokens, rows = (
                torch.randint(size, (count,), generator=generator).to(weight.device)
                for size, count in ((samples.shape[1], _TOKENS_PER_STEP), (len(weight), _ROWS_PER_STEP))
            )
            optimizer.zero_grad()
            loss = (noises(samples[:, tokens], weight[rows]) * units).sum()
            if 0 < loss < torch.inf:
                loss.log().backward()
                optimizer.step()
        with torch.no_grad():
            return present()

    def _unrotated(self, x: Tensor) -> Tensor:
        return x if self.block == 1 else hadamard_transform(x, self.block)  # which is its own inverse

    def _applied(
        self, transform: Transform, x: Tensor, *duals: Tensor
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """The inputs, what multiplies them, and the factor by which the inputs' Hessian grows as a solver sees it."""
        scales = torch.cat([transform.scales, transform.scales.new_ones(1)])[self.channels]
        x, dual = self._unrotated(x / scales), self._unrotated(torch.cat(duals) * scales)
        if transform.factors:
            x = kronecker_transform(x, *transform.factors)
            dual = kronecker_transform(dual, *for_weights(*transform.factors))
        return x, list(dual.split([len(part) for part in duals])), (-2 * scales.log().mean()).exp()

    def _weight_noise(self, rows: Tensor) -> Tensor:
        return _noise(rows, _by_rows(self.weight_grid or self.input_grid)).mean()


def _by_rows(grid: Grid) -> Grid:
    """For a matrix whose rows are rounded apart."""
    if grid.scope == "group":
        return dataclasses.replace(grid, axes=(1,), group_rows=1)
    return dataclasses.replace(grid, scope="token", axes=(1,))


def _noise(x: Tensor, grid: Grid) -> Tensor:
    """In proportion to the squared error in each set of values that share a scale. Unlike that, it is smooth."""
    rows = grid.rows(x)
    # A float's steps follow each value, down to a least one that follows the largest.
    if not grid.format.is_integer:
        return rows.abs().amax(dim=1) * torch.linalg.vector_norm(rows, dim=1)
    return (rows.abs().amax(dim=1) if grid.symmetric else rows.amax(dim=1) - rows.amin(dim=1)).square()


def _relative_error(x: Tensor, grid: Grid | None) -> float:
    if grid is None:
        return 0.0
    x = torch.nn.functional.normalize(x[:: -(-len(x) // _JUDGED_ROWS)], dim=1)
    return float((fake_quantize_dynamic(x, _by_rows(grid)) - x).square().sum() / len(x))
