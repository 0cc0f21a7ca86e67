"""From algorithms to the passes that run them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from fxquant.config.algorithms import (
    AlgoConfig,
    DistillConfig,
    LearnedTransformConfig,
    RotationConfig,
    ScalingConfig,
    SolverConfig,
)
from fxquant.ir.runner import Pass
from fxquant.passes.balance import Balance
from fxquant.passes.calibrate import Calibrate
from fxquant.passes.distill import Distill
from fxquant.passes.fit_scales import FitScales
from fxquant.passes.insert_observers import InsertObservers
from fxquant.passes.learn_transforms import LearnTransforms
from fxquant.passes.rescale import Rescale
from fxquant.passes.rotate import Rotate
from fxquant.passes.solve_weights import SolveWeights


def rewriting(algorithms: Sequence[AlgoConfig]) -> list[Pass]:
    """A pass for each rewrite, in the order given."""
    return [_rewrite(algorithm) for algorithm in algorithms if algorithm.is_rewrite]


def _rewrite(algorithm: AlgoConfig) -> Pass:
    if isinstance(algorithm, RotationConfig):
        return Rotate(algorithm)
    if isinstance(algorithm, LearnedTransformConfig):
        return LearnTransforms(algorithm)
    return Rescale(algorithm) if isinstance(algorithm, ScalingConfig) else Balance()


def refitting_scales(algorithms: Sequence[AlgoConfig]) -> list[Pass]:
    """Rewritten weights have new magnitudes."""
    return [FitScales()] if any(algorithm.is_rewrite for algorithm in algorithms) else []


def solving(algorithms: Sequence[AlgoConfig]) -> list[Pass]:
    """One walk through the data takes the ranges, and runs all the algorithms that choose codes."""
    choosers = [a for a in algorithms if not (a.is_rewrite or isinstance(a, DistillConfig))]
    if not choosers and not any(algorithm.searches_ranges for algorithm in algorithms):
        return [Calibrate()]
    choosers.sort(key=lambda algorithm: isinstance(algorithm, SolverConfig))
    return [SolveWeights(*(algorithm.name for algorithm in choosers))]


def distilling(algorithms: Sequence[AlgoConfig]) -> list[Pass]:
    return [Distill(algorithm) for algorithm in algorithms if isinstance(algorithm, DistillConfig)]


def passes_for(algorithms: Sequence[AlgoConfig]) -> tuple[list[Pass], list[Pass]]:
    """(the passes that can run before any data is seen, those that must wait for it).

    The solver runs after the rewrites wherever it is listed, since they would move weights off their grid.
    Distillation comes last.
    """
    rewrites = [algorithm for algorithm in algorithms if algorithm.is_rewrite]
    early = list(itertools.takewhile(lambda algorithm: not algorithm.needs_data, rewrites))
    late = rewrites[len(early) :]
    before, after = rewriting(early), rewriting(late)
    (after if late else before).extend(refitting_scales(rewrites))
    if not any(algorithm.uses_data for algorithm in algorithms):
        return [*before, InsertObservers()], []
    return before, [*after, InsertObservers(), *solving(algorithms), *distilling(algorithms)]
