"""Trains what the codes leave free, against the float model's outputs."""

from __future__ import annotations

from fxquant.calibration.backprop import why_gradients_fail
from fxquant.calibration.distillation import Distillation
from fxquant.calibration.rounding import round_to_nearest, unsolved_layers
from fxquant.calibration.streams import holding_out, in_allowed_batches, in_batches_of
from fxquant.calibration.validation import compared_results, error_measure
from fxquant.config.algorithms import DistillConfig
from fxquant.ir.batching import rows_in
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass

_FEWEST_BATCHES = 64  # large batches are split towards so many, as each is one step


class Distill(Pass):
    """Trains the scales, offsets, norm weights and biases on the distance from the float model's outputs.

    - Only parameters that are stored as floats train, so the result is on the grid that is exported.
    - It is judged on batches that it did not train on, and undone unless it did better there.
    """

    name = "distill"
    requires = ("annotations", "observers", "float")

    def __init__(self, config: DistillConfig) -> None:
        self.config = config

    def run(self, program: Program, context: Context) -> None:
        if program.metadata.sizes_follow_data or not compared_results(program):
            self.record(program, "fallback", "the model", "skipped: it has no float outputs of a fixed size")
            return
        context = _for_training(program, context)
        if not context.held_out and context.model_error is None:
            self.record(program, "fallback", "the model", "skipped: too few samples to hold one out")
            return
        rest = unsolved_layers(program, program.solved)
        program.solved |= round_to_nearest(
            program, rest, context.device, search=False, world=context.world, resume=context.resume
        )
        teacher, trial = program.uncorrected(), program.copy()
        distillation = Distillation(trial, teacher, context, self.config)
        if not distillation.variables:
            self.record(program, "skipped", "the model", "it has no float scale or vector to train")
            return
        try:
            distillation.run()
        except RuntimeError as error:
            self.record(program, "fallback", "the model", f"skipped: {why_gradients_fail(error)}")
            return
        del distillation
        measure = error_measure(teacher, context)
        before, after = context.resume.step("errors", lambda: (measure(program), measure(trial)))
        if after < before:
            program.become(trial)
            detail = f"the error on held-out data fell by {1 - after / before:.0%}"
            self.record(program, "changed", "the scales and vectors", detail)
        else:
            self.record(program, "skipped", "the scales and vectors", "undone: no gain on held-out data")


def _for_training(program: Program, context: Context) -> Context:
    rows = sum(rows_in(program.signature, inputs) for inputs in context.batches)
    context = in_allowed_batches(program, in_batches_of(program, context, max(rows // _FEWEST_BATCHES, 1)))
    return context if context.model_error is not None else holding_out(context, fewest=2)
