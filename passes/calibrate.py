"""Replays the calibration data through the observers, in float."""

from __future__ import annotations

import functools

from fxquant.calibration.engine import Engine, Task
from fxquant.calibration.observing import wants_data
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass


class Calibrate(Pass):
    name = "calibrate"

    def run(self, program: Program, context: Context) -> None:
        count = len(context.batches) + len(context.held_out)
        if count and wants_data(program):
            Engine(program, context, [], Task(simulates=False), functools.partial(self.record, program)).run()
            self.record(program, "changed", "the ranges", f"from {count} batches")
