"""Replays the calibration data through the observers, after a rewrite made earlier statistics stale."""

from __future__ import annotations

import itertools

from fxquant.calibration.observing import observe, wants_data
from fxquant.calibration.progress import progress
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass


class Calibrate(Pass):
    name = "calibrate"

    def run(self, program: Program, context: Context) -> None:
        count = len(context.batches) + len(context.held_out)
        if count and wants_data(program):
            batches = progress(itertools.chain(context.batches, context.held_out), "Calibrating", count)
            for inputs in batches:
                observe(program, inputs, context.device)
            self.record(program, "changed", "the ranges", f"from {count} batches")
