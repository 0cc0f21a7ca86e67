"""Passes, and the runner that checks the program after each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor, fx

from fxquant.config.model import Config
from fxquant.errors import FxQuantError, PassError, first_line, warn
from fxquant.ir.program import Event, Outcome, Program
from fxquant.ir.rounding_noise import drift
from fxquant.ir.table import LayerTable
from fxquant.ir.types import SAMPLES, infer_types
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.runs.distributed import World
from fxquant.runs.resume import ResumeLog


@dataclass
class Context:
    """What a pass may use beside the program."""

    config: Config
    # Calibration data as the graph's inputs, with padding removed.
    batches: Sequence[list[Tensor]] = ()
    # Batches that nothing is fitted on, for judging whether a step helped.
    held_out: Sequence[list[Tensor]] = ()
    # What the float model would have fed this program for each of `batches` and `held_out`, where the program
    # is only a part of a model whose earlier parts are quantized.
    float_batches: Sequence[list[Tensor]] | None = None
    # The settled plan of the whole model, where the program is only a part of it.
    table: LayerTable | None = None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    # The codes chosen so far, by weight. Freezing stores these, and rounds any other weight to nearest.
    solved: dict[str, QuantizedTensor] = field(default_factory=dict)
    # The processes that share the work. All of them hold all the batches.
    world: World = field(default_factory=World)
    resume: ResumeLog = field(default_factory=ResumeLog)


class Pass:
    """Subclass this, set `name`, and change the program in `run`."""

    name: str = "pass"
    # A pass that sets this is checked on the example, and undone if the float outputs moved.
    preserves_outputs: ClassVar[bool] = False

    def run(self, program: Program, context: Context) -> None:
        raise NotImplementedError

    def record(self, program: Program, outcome: Outcome, subject: str, detail: str = "") -> None:
        program.events.append(Event(self.name, outcome, subject, detail))

    def __repr__(self) -> str:
        return self.name


AfterPass = Callable[[str, Program], None]


def run_passes(
    program: Program,
    passes: Iterable[Pass],
    context: Context,
    after_pass: AfterPass | None = None,
    *,
    announces: bool = True,
) -> Program:
    """Runs the passes on `program`, in place. Fallbacks are announced in one warning for each pass."""
    for step in passes:
        first_event = len(program.events)
        with torch.no_grad():
            _run_checked(program, step, context)
        if announces:
            announce(program.events[first_event:])
        if after_pass is not None:
            after_pass(step.name, program)
    return program


def announce(events: Iterable[Event]) -> None:
    fallbacks = [event for event in events if event.outcome == "fallback"]
    if fallbacks:
        rest = f", and {len(fallbacks) - 3} more (see fq.inspect)" if len(fallbacks) > 3 else ""
        warn("; ".join(map(str, fallbacks[:3])) + rest)


def _run_checked(program: Program, step: Pass, context: Context) -> None:
    types = _result_types(program)
    can_run = step.preserves_outputs and program.example is not None and program.device.type != "meta"
    before = program.copy() if can_run else None
    step.run(program, context)
    _verify(program, step, types)
    if before is None or before.example is None or _is_unchanged(program, before):
        return
    if error := drift(program, before, before.example, context.device):
        program.become(before)
        step.record(
            program, "fallback", "the whole pass", f"undone: it moved the float outputs by {error:.2g}"
        )


def _is_unchanged(program: Program, before: Program) -> bool:
    def calls(of: Program) -> list[str]:
        return [f"{node.target}{node.args}{node.kwargs}" for node in of.graph.nodes]

    same_weights = all(weight is before.weights.get(name) for name, weight in program.weights.items())
    return same_weights and calls(program) == calls(before)


def _result_types(program: Program) -> list[object]:
    return [SAMPLES.get(result) if isinstance(result, fx.Node) else None for result in program.results]


def _verify(program: Program, step: Pass, types: list[object]) -> None:
    try:
        program.graph.lint()
        program.prune()
        infer_types(program)
    except FxQuantError:
        raise
    except Exception as error:
        where = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
        raise PassError(f"The pass {step.name!r} left a broken graph: {first_line(error)}{where}") from error
    if _result_types(program) != types:
        raise PassError(f"The pass {step.name!r} changed the shape or dtype of the model's outputs.")
