"""Replays the calibration data through the observers, in float."""

from __future__ import annotations

import functools

from fxquant.calibration.engine import Engine
from fxquant.calibration.observing import wants_data
from fxquant.calibration.solving import Task
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass


class Calibrate(Pass):
    """Gives each observer that wants data the float model's values, from all batches, the held-out ones too."""

    name = "calibrate"
    requires = ("observers",)

    def run(self, program: Program, context: Context) -> None:
        count = len(context.batches) + len(context.held_out)
        if count and wants_data(program):
            Engine(program, context, Task(simulates=False)).run(functools.partial(self.record, program))
            self.record(program, "changed", "the ranges", f"from {count} batches")
