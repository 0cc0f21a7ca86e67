"""The presets' recipe."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fxquant.calibration.storage import picked
from fxquant.calibration.streams import holding_out
from fxquant.config.algorithms import AlgoConfig, SolverConfig
from fxquant.ir.batching import rows_in
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Nested, Pass, run_passes
from fxquant.passes.insert_observers import InsertObservers
from fxquant.passes.spare_outlier_channels import SpareOutlierChannels
from fxquant.recipes.attempt import Attempt, Validation, with_algorithms
from fxquant.recipes.choice import best_algorithms, fixed_algorithms
from fxquant.recipes.steps import distilling, refitting_scales, rewriting, solving

# The effort "fast" takes one batch in so many, but not so few that a solver would fit their noise.
_FAST_SHARE, _FEWEST_BATCHES, _FEWEST_TOKENS, _FEWEST_SAMPLES = 6, 4, 2500, 32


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
        for name in ("rotation", "autosmoothquant", "learned_transform", "balance")
    ]
    return BestRecipe(
        (
            Attempt((*rewrites, Slot(refitting_scales, "fit_scales"))),
            Attempt((InsertObservers(), Slot(solving, "calibrate", "range_search", "refit"))),
            Slot(_sparing, "spare_outlier_channels"),
            Slot(distilling, "distill"),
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
            if context.config.effort == "fast":
                context = self._with_less_data(program, context)
            if context.model_error is not None:
                validation = Validation(context)
            elif program.metadata.sizes_follow_data:
                detail = "not compared with plain rounding: the outputs' sizes follow the data"
                self.record(program, "note", "the recipe", detail)
            else:
                context = holding_out(context)
                validation = Validation(context)
        steps = [
            dataclasses.replace(step, validation=validation) if isinstance(step, Attempt) else step
            for step in self.steps
        ]
        run_passes(program, steps, context, announces=False)
        names = ", ".join(algorithm.name for algorithm in (*fixed, *context.config.algorithms))
        self.record(program, "note", "the recipe", names or "plain rounding")
        context.show(self.name, program)

    def _with_less_data(self, program: Program, context: Context) -> Context:
        total, (first, *_) = len(context.batches), context.batches[0]
        rows = rows_in(program.signature, context.batches[0])
        enough = _FEWEST_SAMPLES / rows if first.is_floating_point() else _FEWEST_TOKENS / first.numel()
        count = max(total // _FAST_SHARE, _FEWEST_BATCHES, math.ceil(enough))
        if count >= total:
            return context
        taken = [index * total // count for index in range(count)]
        self.record(program, "note", "the data", f"the effort 'fast' takes {count} of the {total} batches")
        floats = [*taken, *range(total, total + len(context.held_out))]
        return dataclasses.replace(
            context,
            batches=picked(context.batches, taken),
            float_batches=context.float_batches and picked(context.float_batches, floats),
        )
