"""The presets' recipe."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fxquant.calibration.storage import picked
from fxquant.config.algorithms import AlgoConfig, SolverConfig
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Nested, Pass, run_passes
from fxquant.passes.insert_observers import InsertObservers
from fxquant.passes.spare_outlier_channels import SpareOutlierChannels
from fxquant.recipes.attempt import Attempt, Validation, with_algorithms
from fxquant.recipes.choice import best_algorithms, fixed_algorithms
from fxquant.recipes.steps import refitting_scales, rewriting, solving

_BATCHES_PER_HELD_OUT, _MOST_HELD_OUT, _FEWEST_TO_HOLD_OUT = 16, 4, 4


class Slot(Nested):
    """The place of passes that are known only once the algorithms are. It may stay empty."""

    def __init__(self, fill: Callable[[Sequence[AlgoConfig]], list[Pass]], *names: str) -> None:
        super().__init__(())
        self.fill, self.names, self.name = fill, names, " / ".join(names)

    def known_as(self) -> tuple[str, ...]:
        return self.names

    def run(self, program: Program, context: Context) -> None:
        run_passes(program, self.fill(context.config.algorithms), context, announces=False)

    def __repr__(self) -> str:
        return f"{self.name} (if chosen)"


def _rewriting_by(name: str, algorithms: Sequence[AlgoConfig]) -> list[Pass]:
    return rewriting([algorithm for algorithm in algorithms if algorithm.name == name])


def _sparing(algorithms: Sequence[AlgoConfig]) -> list[Pass]:
    """The solver improves the head's codes itself."""
    return [] if any(isinstance(a, SolverConfig) for a in algorithms) else [SpareOutlierChannels()]


def best_recipe() -> BestRecipe:
    rewrites = [
        Slot(functools.partial(_rewriting_by, name), name)
        for name in ("rotation", "autosmoothquant", "balance")
    ]
    return BestRecipe(
        (
            Attempt((*rewrites, Slot(refitting_scales, "fit_scales"))),
            Attempt((InsertObservers(), Slot(solving, "calibrate", "range_search", "refit"))),
            Slot(_sparing, "spare_outlier_channels"),
        )
    )


@dataclass(repr=False, eq=False)
class BestRecipe(Nested):
    """Chooses the algorithms for the planned grids, and runs its steps with them.

    - With data, its attempts are validated: on the whole model if the context can measure that, or else on batches
      that it holds out.
    - Outputs whose sizes follow the data, such as speech or boxes, cannot be compared, so there every step is kept.
    """

    name = "best_recipe"

    def run(self, program: Program, context: Context) -> None:
        fixed = fixed_algorithms(program, context.config)
        run_passes(program, rewriting(fixed), context, announces=False)
        has_data = len(context.batches) > 0
        context = with_algorithms(context, best_algorithms(program, context.config, has_data=has_data))
        validation = None
        if has_data and context.config.algorithms:
            if context.model_error is not None:
                validation = Validation(context)
            elif program.metadata.sizes_follow_data:
                detail = "not compared with plain rounding: the outputs' sizes follow the data"
                self.record(program, "note", "the recipe", detail)
            else:
                context = _holding_out(context)
                validation = Validation(context)
        steps = [
            dataclasses.replace(step, validation=validation) if isinstance(step, Attempt) else step
            for step in self.steps
        ]
        run_passes(program, steps, context, announces=False)
        names = ", ".join(algorithm.name for algorithm in (*fixed, *context.config.algorithms))
        self.record(program, "note", "the recipe", names or "plain rounding")
        context.show(self.name, program)


def held_out_indices(total: int) -> list[int]:
    """A few of so many batches, evenly spaced; none if all are needed for fitting."""
    if total < _FEWEST_TO_HOLD_OUT:
        return []
    count = min(max(total // _BATCHES_PER_HELD_OUT, 1), _MOST_HELD_OUT)
    return [(2 * index + 1) * total // (2 * count) for index in range(count)]


def _holding_out(context: Context) -> Context:
    total = len(context.batches)
    if context.held_out or not (held := held_out_indices(total)):
        return context
    fitted = [index for index in range(total) if index not in held]
    return dataclasses.replace(
        context,
        batches=picked(context.batches, fitted),
        held_out=picked(context.batches, held),
        float_batches=context.float_batches and picked(context.float_batches, [*fitted, *held]),
    )
