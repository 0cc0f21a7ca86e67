"""Choosing the codes of layers that share an input, from their moments."""

from __future__ import annotations

from fxquant.calibration.solvers.columns import by_columns
from fxquant.calibration.solvers.learning import by_learning
from fxquant.calibration.solvers.problem import Problem, nearest
from fxquant.calibration.solvers.refit import refit
from fxquant.config.algorithms import (
    AdaQuantConfig,
    AdaRoundConfig,
    GPTQConfig,
    QronosConfig,
    RefitConfig,
    SolverConfig,
)
from fxquant.numerics.tensor import QuantizedTensor


def solve(problem: Problem, solver: SolverConfig | None) -> list[QuantizedTensor]:
    solved = None
    if isinstance(solver, (GPTQConfig, QronosConfig)):
        solved = by_columns(problem, solver)
    elif isinstance(solver, RefitConfig):
        solved = refit(problem, solver)
    elif isinstance(solver, (AdaRoundConfig, AdaQuantConfig)):
        solved = by_learning(problem, solver)
    return solved or nearest(problem)
