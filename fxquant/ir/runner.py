"""Passes, and the runner that checks the program after each."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, TypeVar, get_args

import torch
from torch import Tensor, fx

from fxquant.compat.precision import full_precision
from fxquant.config.model import Config
from fxquant.errors import ConfigError, DataError, FxQuantError, PassError, first_line, warn
from fxquant.ir.batching import rows_in
from fxquant.ir.program import Event, Outcome, Program
from fxquant.ir.rounding_noise import drift
from fxquant.ir.table import LayerTable
from fxquant.ir.types import NODE_NOTE, SAMPLES, infer_types
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.runs import memory
from fxquant.runs.distributed import World
from fxquant.runs.resume import ResumeLog

Result = TypeVar("Result")
AfterPass = Callable[[str, Program], None]
# A program as a function from its graph's inputs to all of its outputs.
Forward = Callable[[list[Tensor]], list[Tensor]]
# What can hold when a pass runs: there is calibration data; the layers have their plans; the observers stand in the
# graph; the weights are still floats; they are packed codes.
Condition = Literal["data", "annotations", "observers", "float", "frozen"]


@dataclass
class Context:
    """What a pass may use beside the program."""

    config: Config
    # Calibration data as the graph's inputs, with padding removed.
    batches: Sequence[list[Tensor]] = ()
    # Batches that nothing is fitted on, for validating that a step helped.
    held_out: Sequence[list[Tensor]] = ()
    # What the float model would have fed this program for each of `batches` and `held_out`, where the program
    # is only a part of a model whose earlier parts are quantized.
    float_batches: Sequence[list[Tensor]] | None = None
    # The settled plan of the whole model, where the program is only a part of it.
    table: LayerTable | None = None
    # The error on the whole model's output if a function stands in for this program, which is then only a part of it.
    # Attempts are validated with this, and no batches are held out for them.
    model_error: Callable[[Forward], float] | None = None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    # The processes that share the work. All of them hold all the batches.
    world: World = field(default_factory=World)
    resume: ResumeLog = field(default_factory=ResumeLog)
    after_pass: AfterPass | None = None

    def show(self, name: str, program: Program) -> None:
        if self.after_pass is not None:
            self.after_pass(name, program)

    def within_memory(
        self,
        subject: str,
        program: Program,
        work: Callable[[Context], Result],
        undoing: Callable[[], Callable[[], None]] = lambda: lambda: None,
    ) -> Result:
        """As `memory.within_memory`. `undoing` is called first, and gives the function that undoes the work."""
        if not memory.is_gpu(self.device):
            return work(self)
        steps, reused, undo_work = self.resume.steps, self.resume.reused, undoing()

        def undo() -> None:
            self.resume.steps, self.resume.reused = steps, reused
            undo_work()

        def rows() -> int:
            batches = itertools.chain(self.batches, self.held_out)
            return max((rows_in(program.signature, inputs) for inputs in batches), default=1)

        def on(device: torch.device) -> Result:
            return work(self if device == self.device else dataclasses.replace(self, device=device))

        return memory.within_memory(subject, self.device, on, undo, rows, self.world)


class Pass:
    """Subclass this, set `name`, and change the program in `run`."""

    name: str = "pass"
    # A pass that sets this is checked on the example, and undone if the float outputs moved.
    preserves_outputs: ClassVar[bool] = False
    # What must hold before the pass, what holds after it, and what no longer does.
    requires: tuple[Condition, ...] = ()
    ensures: tuple[Condition, ...] = ()
    invalidates: tuple[Condition, ...] = ()

    def run(self, program: Program, context: Context) -> None:
        """Does the pass's work.

        Args:
            program: The graph and weights, to change in place.
            context: The config, the calibration batches and the device.
        """
        raise NotImplementedError

    def record(self, program: Program, outcome: Outcome, subject: str, detail: str = "") -> None:
        """Adds a line to the model's report.

        Args:
            program: The one that `run` got.
            outcome: Such as "changed", "skipped", "fallback" or "note".
            subject: What it concerns, such as a layer's name.
            detail: How, or why.
        """
        program.events.append(Event(self.name, outcome, subject, detail))

    def known_as(self) -> tuple[str, ...]:
        """Its names for `insert` and `after_pass`. Algorithms that do their work together share one pass."""
        return (self.name,)

    def __repr__(self) -> str:
        return ", ".join(self.known_as())


@dataclass(repr=False, eq=False)
class Nested(Pass):
    """A pass that runs others. The runner checks those, and shows them to `after_pass`, in its place."""

    steps: tuple[Pass, ...]

    def run_steps(self, program: Program, context: Context) -> Program:
        """Fallbacks are announced when the outermost pass ends, and so only those of the steps that were kept."""
        return run_passes(program, self.steps, context, announces=False)

    def __repr__(self) -> str:
        return f"{self.name}({'; '.join(map(repr, self.steps))})"


def flattened(passes: Iterable[Pass]) -> Iterator[Pass]:
    """Each pass, followed by those that are nested in it."""
    for step in passes:
        yield step
        if isinstance(step, Nested):
            yield from flattened(step.steps)


def is_built_in(step: Pass) -> bool:
    return type(step).__module__.startswith("fxquant.")


def check_order(passes: Iterable[Pass]) -> None:
    """Refuses a whole pipeline in which a pass comes where what it requires cannot hold."""
    steps = list(flattened(passes))
    holding: set[Condition] = {"float", "data"}  # whether there is data is known only when they run
    for step in steps:
        for condition in step.requires:
            if condition not in holding:
                raise ConfigError(f"The pass {step.name!r} requires {_unmet(condition, step, steps)}")
        holding = (holding - set(step.invalidates)) | set(step.ensures)


def _unmet(condition: Condition, step: Pass, steps: Sequence[Pass]) -> str:
    if condition not in get_args(Condition):
        return f"{step.requires!r}; it must be a tuple of some of {', '.join(get_args(Condition))}."
    bounds = [f"after {other.name!r}" for other in steps if condition in other.ensures]
    bounds += [f"before {other.name!r}" for other in steps if condition in other.invalidates]
    if not bounds:
        return f"{condition!r}, which no pass of this pipeline ensures. Start from fq.pipeline(config)."
    return f"{condition!r}, which holds only {' and '.join(bounds)}. Insert it there."


def run_passes(
    program: Program,
    passes: Iterable[Pass],
    context: Context,
    after_pass: AfterPass | None = None,
    *,
    announces: bool = True,
) -> Program:
    """Runs the passes on `program`, in place. Fallbacks are announced in one warning for each pass."""
    passes = list(passes)
    for step in flattened(passes):
        if "data" in step.requires and not len(context.batches):
            raise DataError(
                f"The pass {step.name!r} requires calibration data. Pass some to fq.quantize or fq.calibrate."
            )
    if after_pass is not None:
        context = dataclasses.replace(context, after_pass=after_pass)
    for step in passes:
        first_event = len(program.events)
        with torch.no_grad(), full_precision():
            if isinstance(step, Nested):
                step.run(program, context)
            else:
                work = functools.partial(_run_checked, program, step)
                context.within_memory(step.name, program, work, functools.partial(_undoing, program))
        if announces:
            announce(program.events[first_event:])
        if not isinstance(step, Nested):
            for name in step.known_as():
                context.show(name, program)
    return program


def announce(events: Iterable[Event]) -> None:
    fallbacks = [event for event in events if event.outcome == "fallback"]
    if fallbacks:
        rest = f", and {len(fallbacks) - 3} more (see fq.inspect)" if len(fallbacks) > 3 else ""
        warn("; ".join(map(str, fallbacks[:3])) + rest)


def _undoing(program: Program) -> Callable[[], None]:
    before = program.copy()
    return lambda: program.become(before.copy())


def _run_checked(program: Program, step: Pass, context: Context) -> None:
    types = _result_types(program)
    can_run = step.preserves_outputs and program.example is not None and program.device.type != "meta"
    before = program.copy() if can_run else None
    solved = {name: (program.weights[name], codes) for name, codes in program.solved.items()}
    unedited = None if is_built_in(step) else before or program.copy()
    _run_naming_faults(program, step, context)
    _verify(program, step, types)
    if unedited is not None and (
        _has_new_weights(program, unedited)
        if step.preserves_outputs
        else not _is_unchanged(program, unedited)
    ):
        program.originals = None  # nothing says how the graph now differs from the model's Python
    _drop_stale_codes(program, step, solved)
    if before is None or before.example is None or _is_unchanged(program, before):
        return
    if error := drift(program, before, before.example, context.device):
        program.become(before)
        step.record(
            program, "fallback", "the whole pass", f"undone: it moved the float outputs by {error:.2g}"
        )


def _run_naming_faults(program: Program, step: Pass, context: Context) -> None:
    """A node is typed as soon as a rule makes it, so a user's pass may fail on that within `run`."""
    try:
        step.run(program, context)
    except Exception as error:
        places = [note for note in getattr(error, "__notes__", ()) if note.startswith(NODE_NOTE)]
        if is_built_in(step) or not places:
            raise
        raise PassError(
            f"The pass {step.name!r} built a broken node: {first_line(error)} {places[0]}"
        ) from error


def _has_new_weights(program: Program, before: Program) -> bool:
    return any(weight is not before.weights.get(name) for name, weight in program.weights.items())


def _drop_stale_codes(
    program: Program, step: Pass, solved: Mapping[str, tuple[Tensor, QuantizedTensor]]
) -> None:
    """Freezing stores a weight's codes, and would ignore a later change to the weight itself."""
    for name, (old, codes) in solved.items():
        new = program.weights.get(name)
        if new is old or program.solved.get(name) is not codes:
            continue
        if new is None or not torch.equal(new.to(old.device), old):
            del program.solved[name]
            detail = "it was changed after its codes were chosen, so it is rounded to nearest"
            step.record(program, "fallback", name, detail)


def _is_unchanged(program: Program, before: Program) -> bool:
    def calls(of: Program) -> list[str]:
        return [f"{node.target}{node.args}{node.kwargs}" for node in of.graph.nodes]

    return not _has_new_weights(program, before) and calls(program) == calls(before)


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
