"""Channel scales that leave the least rounding noise in a model's output, where whole tensors share a step.

A tensor's step follows its largest entry, and each entry's rounding costs the square of that step times how much
the output depends on the entry. Both are products of powers of the channels' scales, so the sum over all tensors
is convex in the scales' logarithms.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_POWER = 24  # of the norm that stands for a maximum, since that has no useful gradient
_STEPS, _LARGEST_LOG = 60, 7.0
_OVERFLOW_COST = 16  # the power by which a tensor's cost grows once it exceeds its fixed range
_PULL = 1e-3  # towards scales of 1, for the channels on which nothing depends


@dataclass(frozen=True)
class Term:
    """One rounded tensor, as groups of matrices whose entries grow with their row's scale over their column's.

    An activation or a bias has one column, of the class whose scale is 1.
    """

    rows: Tensor  # [groups, rows] classes
    columns: Tensor  # [groups, columns] classes
    peaks: Tensor  # [groups, rows, columns] largest magnitudes, in units of the grid's highest code
    row_costs: Tensor  # an entry's rounding costs its row's cost times its column's
    column_costs: Tensor
    is_per_row: bool = False  # each row has its own step
    is_power_of_two: bool = False


class _Noise:
    def __init__(self, term: Term) -> None:
        self.term, self.unit = term, term.peaks.max().double().clamp(min=1e-30)
        self.powers = (term.peaks.double() / self.unit) ** _POWER
        self.fixed_step: Tensor | None = None

    def step(self, logs: Tensor) -> Tensor:
        rows, columns = logs[self.term.rows], logs[self.term.columns]
        sums = (_POWER * rows).exp() * (self.powers @ (-_POWER * columns).exp()[..., None])[..., 0]
        return self.unit * ((sums if self.term.is_per_row else sums.sum()) + 1e-300) ** (1 / _POWER)

    def exact_step(self, logs: Tensor) -> Tensor:
        factors = (logs[self.term.rows][..., None] - logs[self.term.columns][:, None]).exp()
        return (self.term.peaks * factors).max().clamp(min=1e-30)

    def __call__(self, logs: Tensor) -> Tensor:
        term, step = self.term, self.step(logs)
        columns = (term.column_costs * (2 * logs[term.columns]).exp()).sum(dim=1, keepdim=True)
        costs = term.row_costs * (-2 * logs[term.rows]).exp() * columns
        if self.fixed_step is None:
            return (step.square() * costs).sum()
        return (self.fixed_step.square() * (1 + (step / self.fixed_step) ** _OVERFLOW_COST) * costs).sum()


def balanced_scales(terms: Sequence[Term], count: int) -> tuple[Tensor, float]:
    """A scale for each of `count` classes, the first of which stays 1; and the share of the noise that is left."""
    noises = [_Noise(term) for term in terms]

    def total(logs: Tensor) -> Tensor:
        return torch.stack([noise(logs) for noise in noises]).sum() + 1e-300

    start = torch.zeros(count, dtype=torch.float64)
    logs = _minimized(total, start)
    share = float(total(logs) / total(start))
    # A step is rounded up to a power of two, so the channels can grow until they fill that range.
    rounded = [noise for noise in noises if noise.term.is_power_of_two and not noise.term.is_per_row]
    for noise in rounded:
        noise.fixed_step = noise.exact_step(logs).log2().ceil().exp2()
    return (_minimized(total, logs) if rounded else logs).exp().float(), share


def _minimized(total: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    def bounded(free: Tensor) -> Tensor:
        return torch.cat([free.new_zeros(1), free]).clamp(-_LARGEST_LOG, _LARGEST_LOG)

    with torch.inference_mode(False), torch.enable_grad():
        free = start[1:].clone().requires_grad_()
        optimizer = torch.optim.LBFGS([free], max_iter=_STEPS, line_search_fn="strong_wolfe", history_size=10)

        def loss() -> Tensor:
            optimizer.zero_grad()
            value = len(free) * (total(bounded(free)).log() + _PULL * free.square().mean())
            value.backward()
            return value

        optimizer.step(loss)
    return bounded(free.detach()).nan_to_num(0.0)
