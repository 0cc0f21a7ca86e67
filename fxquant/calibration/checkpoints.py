"""A checkpoint for each block's work, so that an interrupted run goes on where it stopped."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxquant.calibration.snapshots import Snapshots
from fxquant.calibration.streams import Stream
from fxquant.ir.program import Outcome
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.runs.resume import ResumeLog


class Findings(NamedTuple):
    """All that a piece of work changes, as plain values that a checkpoint can hold."""

    codes: dict[str, QuantizedTensor]  # by weight
    biases: dict[str, Tensor]
    observed: list[tuple[str, object]]  # a watcher's name, and a state that it took in
    events: list[tuple[Outcome, str, str]]

    @staticmethod
    def none() -> Findings:
        return Findings({}, {}, [], [])


class Checkpoints:
    """Beside the findings it keeps the generator's state and, now and then, the streams' values."""

    def __init__(
        self, resume: ResumeLog, streams: Callable[[], Sequence[Stream]], generator: torch.Generator
    ) -> None:
        self.resume, self.generator, self.snapshots = resume, generator, Snapshots(resume, streams)

    def step(self, work: Callable[[], Findings], take_over: Callable[[Findings], None]) -> Findings:
        """Does the work, or hands what it found in an earlier run to `take_over`."""
        reused = self.resume.reused
        fields, random_state = self.resume.step("block", lambda: (work(), self.generator.get_state()))
        findings = Findings._make(fields)
        if self.resume.reused == reused:
            self.snapshots.save_if_due()
        else:
            self.generator.set_state(random_state)
            take_over(findings)
            self.snapshots.restore_if_here()
        return findings

    def close(self) -> None:
        self.snapshots.discard()
