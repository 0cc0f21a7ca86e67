"""GPTQ (Frantar et al., 2022) and Qronos (Zhang et al., 2025)."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, fx

from fxquant.calibration.solvers.base import Solver, register_solver
from fxquant.calibration.solvers.problem import LayerProblem
from fxquant.config.algorithms import GPTQConfig, QronosConfig
from fxquant.numerics import formats, gptq
from fxquant.numerics.gptq import Factor
from fxquant.numerics.grid import Affine, QParams
from fxquant.numerics.tensor import QuantizedTensor

if TYPE_CHECKING:
    from fxquant.calibration.engine import Engine


@register_solver(GPTQConfig)
class GPTQ(Solver[GPTQConfig]):
    def solve(self, problem: LayerProblem) -> list[QuantizedTensor] | None:
        damping = self.config.damp_percent * gptq.mean_diagonal(problem.moments.hessian)
        factor = problem.factor(damping, by_activity=self.config.desc_act)
        if factor is None:
            return None
        return _by_columns(problem, self.config, factor, problem.stack(problem.weights))

    def solve_block(self, engine: Engine, block: Sequence[fx.Node]) -> None:
        """Without `true_sequential`, the layers see their own block unquantized."""
        sources = engine.sources
        if not self.config.true_sequential:
            sources.quantized.advance_to(block[0])
            sources = dataclasses.replace(sources, quantized=sources.quantized.fork(engine.simulation.fork()))
        engine.walk(block, self, sources)


@register_solver(QronosConfig)
class Qronos(Solver[QronosConfig]):
    """It rounds its first column alone, then refits the rest to the float outputs. Given that column, GPTQ on the
    full least-squares fit arrives at the very same weights.
    """

    aims_at_float = True

    def solve(self, problem: LayerProblem) -> list[QuantizedTensor] | None:
        moments = problem.moments
        damping = self.config.alpha * gptq.largest_eigenvalue(moments.hessian)
        factor = problem.factor(damping, by_activity=self.config.desc_act)
        if factor is None:
            return None
        target, energy = problem.stack(problem.weights), factor.ordered(problem.diagonal())[:, 0]
        move = factor.ordered(moments.cross)[:, 0] / torch.where(energy > 0, energy, 1)
        first = factor.ordered(target)[:, 0] + move
        target += problem.by_rows(lambda rows: factor.solve(moments.cross[:, rows]))
        return _by_columns(problem, self.config, factor, target, first)


def _by_columns(
    problem: LayerProblem,
    config: GPTQConfig | QronosConfig,
    factor: Factor,
    target: Tensor,
    first: Tensor | None = None,
) -> list[QuantizedTensor]:
    grid = problem.grid
    params = problem.params(problem.weights, factor.column_costs())
    affine = problem.affine(params)

    def codes(rows: slice, regroup: _Regrouping | None = None) -> Tensor:
        elements = gptq.round_columns(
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

    def __init__(self, problem: LayerProblem, factor: Factor) -> None:
        self.problem, self.costs = problem, factor.column_costs()
        self.fitted: list[list[QParams]] = []

    def __call__(self, columns: Tensor, block: slice) -> Affine:
        shapes = [(*weight.shape[:-1], -1) for weight in self.problem.weights]
        weights = [
            columns[:, rows].reshape(shape) for rows, shape in zip(self.problem.rows, shapes, strict=True)
        ]
        part = dataclasses.replace(self.problem, weights=weights)
        self.fitted.append(part.params(weights, self.costs[..., block]))
        return part.affine(self.fitted[-1])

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
