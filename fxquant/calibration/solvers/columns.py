"""GPTQ and Qronos."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from fxquant.calibration.solvers.problem import Problem
from fxquant.config.algorithms import (
    GPTQConfig,
    QronosConfig,
)
from fxquant.numerics import formats, gptq
from fxquant.numerics.gptq import Factor
from fxquant.numerics.grid import Affine, QParams
from fxquant.numerics.tensor import QuantizedTensor


def by_columns(problem: Problem, config: GPTQConfig | QronosConfig) -> list[QuantizedTensor] | None:
    moments, grid = problem.moments, problem.grid
    if isinstance(config, GPTQConfig):
        damping = config.damp_percent * gptq.mean_diagonal(moments.hessian)
    else:
        damping = config.alpha * gptq.largest_eigenvalue(moments.hessian)
    factor = problem.factor(damping, by_activity=config.desc_act)
    if factor is None:
        return None
    target, first = problem.stack(problem.weights), None
    if isinstance(config, QronosConfig):
        # Qronos (Zhang et al., 2025) rounds its first column alone, then refits the rest to the float outputs.
        # Given that column, feedback from the full least-squares fit arrives at the very same weights.
        energy = factor.ordered(problem.diagonal())[:, 0]
        first = factor.ordered(target)[:, 0] + factor.ordered(moments.cross)[:, 0] / torch.where(
            energy > 0, energy, 1
        )
        target += problem.by_rows(lambda rows: factor.solve(moments.cross[:, rows]))
    params = problem.params(problem.weights, factor.column_costs())
    affine = problem.affine(params)

    def codes(rows: slice, regroup: _Regrouping | None = None) -> Tensor:
        elements = gptq.round_with_feedback(
            target[:, rows],
            factor,
            grid,
            affine.map(lambda stack: stack[:, rows]),
            block_size=config.block_size,
            first_column=None if first is None else first[:, rows],
            regroup=regroup,
        )
        return formats.encode(elements, grid.format)

    if not config.static_groups and grid.scope == "group" and not problem.groups_are_runs:
        problem.remarks.append("its groups cannot be refitted one at a time, so they stayed static")
    if config.static_groups or not problem.groups_are_runs:
        return problem.encoded(problem.by_rows(codes), params)
    regroup = _Regrouping(problem, factor)
    return problem.encoded(codes(slice(None), regroup), regroup.params())


class _Regrouping:
    """Fits each group's parameters when its turn comes."""

    def __init__(self, problem: Problem, factor: Factor) -> None:
        self.problem, self.costs = problem, factor.column_costs()
        self.fitted: list[list[QParams]] = []

    def __call__(self, columns: Tensor, block: slice) -> Affine:
        shapes = [(*weight.shape[:-1], -1) for weight in self.problem.weights]
        weights = [
            columns[:, rows].reshape(shape) for rows, shape in zip(self.problem.rows, shapes, strict=True)
        ]
        part = dataclasses.replace(self.problem, weights=weights)
        self.fitted.append(part.params(weights, self.costs[..., block]))
        return part.affine(self.fitted[-1]).map(lambda stack: stack[..., :1])

    def params(self) -> list[QParams]:
        return [
            QParams(
                *(
                    None if parts[0] is None else torch.cat(parts, dim=-1)
                    for parts in zip(*groups, strict=True)
                )
            )
            for groups in zip(*self.fitted, strict=True)
        ]
