"""From algorithms to passes, and the presets' choice of algorithms."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from fxquant.calibration.judging import output_error, reference_outputs
from fxquant.calibration.storage import Batches
from fxquant.config.algorithms import (
    AlgoConfig,
    AWQConfig,
    EqualizationConfig,
    RangeSearchConfig,
    RefitConfig,
    RotationConfig,
    ScalingConfig,
)
from fxquant.config.model import Config
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass, run_passes
from fxquant.passes.calibrate import Calibrate
from fxquant.passes.insert_observers import InsertObservers
from fxquant.passes.rescale import Rescale
from fxquant.passes.rotate import Rotate
from fxquant.passes.solve_weights import SolveWeights

_HELD_OUT_SHARE, _MOST_HELD_OUT = 16, 4


def needs_data(algorithm: AlgoConfig) -> bool:
    return not isinstance(algorithm, (RotationConfig, EqualizationConfig, RangeSearchConfig))


def is_rewrite(algorithm: AlgoConfig) -> bool:
    return isinstance(algorithm, (RotationConfig, ScalingConfig))


def passes_for(algorithms: Sequence[AlgoConfig]) -> tuple[list[Pass], list[Pass]]:
    """(the passes that can run before any data is seen, those that must wait for it).

    Rewrites run in the order given. The solver runs last wherever it is listed, since a rewrite would move
    weights off their grid.
    """
    rewrites = [algorithm for algorithm in algorithms if is_rewrite(algorithm)]
    steps: list[Pass] = [Rotate(r) if isinstance(r, RotationConfig) else Rescale(r) for r in rewrites]  # type: ignore[arg-type]
    early = len(list(itertools.takewhile(lambda algorithm: not needs_data(algorithm), rewrites)))
    solves = any(not is_rewrite(a) or (isinstance(a, AWQConfig) and a.search_clipping) for a in algorithms)
    if early == len(steps) and not solves:
        return [*steps, InsertObservers()], []
    return steps[:early], [*steps[early:], InsertObservers(), SolveWeights() if solves else Calibrate()]


def best_algorithms(program: Program, config: Config, *, has_data: bool) -> list[AlgoConfig]:
    """What measures best for the planned grids; docs/algorithms.md has the reasons."""
    return [RefitConfig()] if has_data else [RangeSearchConfig()]


class BestRecipe(Pass):
    """Runs `best_algorithms`, and backs off where they do worse than plain rounding on held-out batches."""

    name = "best_recipe"

    def run(self, program: Program, context: Context) -> None:
        algorithms = best_algorithms(program, context.config, has_data=len(context.batches) > 0)
        context.batches, context.held_out = _split(context.batches) if algorithms else (context.batches, ())
        attempts = [algorithms, [algorithm for algorithm in algorithms if not is_rewrite(algorithm)], []]
        attempts = (
            [attempt for attempt, _ in itertools.groupby(attempts)] if context.held_out else [algorithms]
        )
        expected = reference_outputs(program, context)
        limit = (
            output_error(*self._attempt(program, _quick(context), []), expected) if context.held_out else 0.0
        )
        for attempt in attempts:
            result, used = self._attempt(program, context, attempt)
            names = ", ".join(algorithm.name for algorithm in attempt) or "plain rounding"
            if attempt is attempts[-1] or output_error(result, used, expected) <= limit:
                break
            self.record(program, "skipped", names, "plain rounding did better on the held-out batches")
        program.become(result)
        context.solved = used.solved
        self.record(program, "note", "the recipe", names)

    def _attempt(
        self, program: Program, context: Context, algorithms: list[AlgoConfig]
    ) -> tuple[Program, Context]:
        config = dataclasses.replace(context.config, algo_config=algorithms)
        context = dataclasses.replace(context, config=config, solved={})
        early, late = passes_for(algorithms)
        return run_passes(
            program.copy(), [*early, *(late or [Calibrate()])], context, announces=False
        ), context


def _split(batches: Sequence[list]) -> tuple[Sequence[list], Sequence[list]]:
    """(fitted, held out). With under four batches all are needed for fitting."""
    if not isinstance(batches, Batches) or len(batches) < 4:
        return batches, ()
    count = min(max(len(batches) // _HELD_OUT_SHARE, 1), _MOST_HELD_OUT)
    held = [(2 * index + 1) * len(batches) // (2 * count) for index in range(count)]
    return batches.pick([index for index in range(len(batches)) if index not in held]), batches.pick(held)


def _quick(context: Context) -> Context:
    """A few batches give plain rounding ranges that are good enough to compare with."""
    return dataclasses.replace(context, batches=context.batches[:_MOST_HELD_OUT])
