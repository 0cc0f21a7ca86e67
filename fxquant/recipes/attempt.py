"""Trying steps, and backing off where they do not beat plain rounding."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from fxquant.calibration.validation import error_measure
from fxquant.config.algorithms import AlgoConfig
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Nested, flattened, is_built_in, run_passes
from fxquant.passes.calibrate import Calibrate
from fxquant.passes.insert_observers import InsertObservers

# Operators at run time cost speed and shut some exporters out, so they may leave only this share of the error.
_MOST_ERROR_WITH_NEW_OPERATORS = 0.8
_BATCHES_FOR_RANGES = 2  # these give ranges that are good enough to compare by


def with_algorithms(context: Context, algorithms: Sequence[AlgoConfig]) -> Context:
    return dataclasses.replace(context, config=dataclasses.replace(context.config, algo_config=algorithms))


class Validation:
    """Compares a recipe's attempts with plain rounding of one program, the baseline."""

    def __init__(self, context: Context) -> None:
        self.has_unseen_data = bool(context.held_out) or context.model_error is not None
        self.context = dataclasses.replace(
            with_algorithms(context, []),
            batches=context.batches[:_BATCHES_FOR_RANGES],
            held_out=context.held_out or context.batches[:1],
            after_pass=None,
        )
        self.has_baseline = False

    def set_baseline(self, program: Program, *, is_calibrated: bool = False) -> None:
        baseline = program.copy()
        self.has_baseline, self.size = True, len(baseline.graph.nodes)
        self.measure = error_measure(baseline, self.context)
        self.bar = functools.cache(lambda: self._error(baseline, is_calibrated))

    def accepts(self, program: Program, *, is_calibrated: bool) -> bool:
        if is_calibrated and not self.has_unseen_data:  # codes always do well on the data that chose them
            return True
        has_grown = not is_calibrated and len(program.graph.nodes) > self.size
        share = _MOST_ERROR_WITH_NEW_OPERATORS if has_grown else 1.0
        return self._error(program, is_calibrated) <= share * self.bar()

    def _error(self, program: Program, is_calibrated: bool) -> float:
        def measured() -> float:
            steps = [] if is_calibrated else [InsertObservers(), Calibrate()]
            return self.measure(run_passes(program.copy(), steps, self.context, announces=False))

        return self.context.resume.step("error", measured)


@dataclass(repr=False, eq=False)
class Attempt(Nested):
    """Runs its steps, and undoes their algorithms unless the result beats plain rounding.

    - The steps run on a copy, and `after_pass` sees each of them there.
    - To undo them, the same steps run on the original without the algorithms. So a pass that was inserted among
      them takes effect once, either way. `after_pass` sees only that result, as "undo".
    - An inserted pass may itself be what moved the outputs, so the two results are then compared with each other.
    - Undone algorithms leave the context's config, and the later steps no longer see them.
    """

    name = "attempt"
    validation: Validation | None = None  # with none, the steps are always kept

    def run(self, program: Program, context: Context) -> None:
        steps, validation = list(flattened(self.steps)), self.validation
        names = {name for step in steps for name in step.known_as()}
        tried = [algorithm for algorithm in context.config.algorithms if algorithm.name in names]
        if not tried or validation is None:
            self.run_steps(program, context)
            return
        if not validation.has_baseline:
            validation.set_baseline(program)
        is_calibrated = any("observers" in step.ensures for step in steps)
        trial = self.run_steps(program.copy(), context)
        if validation.accepts(trial, is_calibrated=is_calibrated):
            program.become(trial)
            return
        without = with_algorithms(context, [a for a in context.config.algorithms if a not in tried])
        self.run_steps(program, dataclasses.replace(without, after_pass=None))
        if not all(map(is_built_in, steps)):
            validation.set_baseline(program, is_calibrated=is_calibrated)
            if validation.accepts(trial, is_calibrated=is_calibrated):
                program.become(trial)
                return
        context.config = without.config
        subject = ", ".join(algorithm.name for algorithm in tried)
        self.record(program, "skipped", subject, "no gain over plain rounding on the held-out batches")
        context.show("undo", program)
