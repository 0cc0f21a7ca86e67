"""Which of tracing's guards a call must meet.

All of them, but those that are shown to make no difference. Operators test sizes to choose strides, and the graph
calls the same operators, so such a guard goes unless a trial faults it. Any other goes only if the graph gives
the model's results beyond it, and then a second trace says what the model tests there.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor
from torch.export import ExportedProgram

from fxquant.errors import CaptureError
from fxquant.frontends.torch import blame, budget, probes, tracing
from fxquant.frontends.torch.probes import Sizes
from fxquant.ir import guards
from fxquant.ir.guards import Formula, Guard
from fxquant.ir.program import Event, Outcome, Program
from fxquant.ir.rounding_noise import reproduces
from fxquant.models import float_model
from fxquant.runs.progress import progress

if TYPE_CHECKING:
    from fxquant.frontends.torch.symbols import Symbols

# Past this size, and past twice the example's, a guard is enforced, not tried out.
LARGEST_TRIAL = 600
_MOST_TRACES = 6
Verdict = Literal["agrees", "differs", "model fails"]


def symbols_of(exported: ExportedProgram, dims: Sequence[Sequence[Formula]]) -> Symbols:
    from fxquant.frontends.torch.symbols import Symbols  # sympy is slow to import

    return Symbols(exported, dims)


def try_model(flat: tracing.FlatModel, tensors: Sequence[Tensor]) -> list[object] | None:
    """The model's outputs, or None where the model itself refuses these inputs."""
    try:
        return flat.trial(tensors)
    except Exception:
        return None


def agrees(program: Program, tensors: Sequence[Tensor], expected: list[object]) -> bool:
    try:
        if program.device.type == "meta":  # there are no values to compare
            return True
        return reproduces(program, tensors, expected)
    except Exception:
        return False


def is_about_layout(guard: Guard) -> bool:
    """Whether an operator only asked if a size is 1, or if two strides are the same."""

    def only_differences(condition: Any) -> bool:
        is_joint = isinstance(condition, tuple) and condition[0] in ("and", "or")
        is_difference = isinstance(condition, tuple) and (condition[0] == "!=" or _is_above_one(condition))
        return all(map(only_differences, condition[1:])) if is_joint else is_difference

    return not guard.where and only_differences(guard.condition)


def _is_above_one(condition: tuple[Any, ...]) -> bool:
    """Of a size that was divided, tracing writes "it is not 1" in this way."""
    return condition[:2] == ("<=", 2) and isinstance(condition[2], tuple) and condition[2][0] == "//"


def _cuts_ordinary_calls(guard: Guard) -> bool:
    """Images mostly keep their size, and an equation only fixes a size as the example has it."""
    match guard.condition:
        case ("==", left, right) if 0 not in (left, right):
            return False
    return set(guards.dimensions(guard.condition)) in ({"batch"}, {"length"}, {"past", "length"})


def can_fail(guard: Guard, traced: Sizes) -> bool:
    """Operators leave many guards that are always true, in forms that sympy does not see through."""
    return bool(guard.where) or not all(map(guard.holds, probes.candidates(traced, [guard.condition])))


class Trials:
    """Runs a program beside its model, on the inputs that `inputs_at` makes for some sizes."""

    def __init__(
        self,
        program: Program,
        flat: tracing.FlatModel,
        dims: Sequence[Sequence[Formula]],
        traced: Sizes,
        inputs_at: Callable[[Sizes], list[Tensor]],
        graph: Program | None = None,
    ) -> None:
        """`graph` runs in the program's place, where `flat` is a thinned model."""
        self.program, self.flat, self.dims = program, flat, dims
        self.graph = program if graph is None else graph
        self.steps = iter(progress(itertools.count(), "Trying other sizes"))
        self.traced, self.inputs_at = traced, inputs_at
        self.verdicts: dict[tuple[int, ...], Verdict] = {}
        self.answers: dict[int, tuple[Guard, dict[tuple[int, ...], bool]]] = {}
        self.traces = 0
        self.beyond: list[Sizes] = []  # good sizes at which tracing's formulas may not hold

    def verdict(self, sizes: Sizes) -> Verdict:
        key = tuple(sizes[name] for name in self.traced)
        if key not in self.verdicts:
            next(self.steps)
            tensors = self.inputs_at(sizes)
            if (expected := try_model(self.flat, tensors)) is None:
                self.verdicts[key] = "model fails"
            else:
                self.verdicts[key] = "agrees" if agrees(self.graph, tensors, expected) else "differs"
        return self.verdicts[key]

    def needed_guards(self, exported: ExportedProgram, assumed: Sequence[Guard] = ()) -> list[Guard]:
        """`assumed` are tests of the model's that tracing does not record."""
        recorded = symbols_of(exported, self.dims).guards(self.traced)
        recorded = [guard for guard in (*recorded, *assumed) if can_fail(guard, self.traced)]
        binding = [guard for guard in recorded if not is_about_layout(guard)]
        needed = {guard: self._needed(guard, binding) for guard in binding}
        loosened = [guard for guard in binding if needed[guard] != guard]
        kept = [guard for guard in needed.values() if guard is not None]
        if len(loosened) > 1:  # each was tried with the others met
            any_holds = Guard(guards.joined("or", (guard.condition for guard in loosened)))
            if any(self.verdict(sizes) == "differs" for sizes in self._witnesses(any_holds, kept)[:1]):
                kept = list(dict.fromkeys([*binding, *kept]))
        for guard in filter(is_about_layout, recorded):
            if any(self.is_wrong_at(sizes, kept) for sizes in self._witnesses(guard, kept)[:1]):
                kept.append(guard)
        return kept

    def is_wrong_at(self, sizes: Sizes, kept: Sequence[Guard]) -> bool:
        """Whether a call of these sizes would meet the guards, and get other results than the model's."""
        return all(guard.holds(sizes) for guard in kept) and self.verdict(sizes) == "differs"

    def _parting_step(self, sizes: Sizes) -> blame.ExecutedLine | None:
        traced, other = self.inputs_at(self.traced), self.inputs_at(sizes)
        return blame.parting(lambda: self.flat.trial(traced), lambda: self.flat.trial(other))

    def parting(self, sizes: Sizes) -> str:
        """Where the model's code takes another path at these sizes, if it does."""
        step = self._parting_step(sizes)
        return "" if step is None else blame.short_place(step.filename, step.line)

    def report(self, kept: Sequence[Guard]) -> None:
        """Notes the model's own tests, and announces any guard that was seen to refuse a call of the model's.

        One that would refuse ordinary batches or lengths is an error now, and not after the long work.
        """
        seen = [
            dict(zip(self.traced, key, strict=True)) for key, v in self.verdicts.items() if v == "differs"
        ]
        for guard in kept:
            broken = [sizes for sizes in seen if not guard.holds(sizes)]
            alone = [sizes for sizes in broken if all(g is guard or g.holds(sizes) for g in kept)]
            if alone and _cuts_ordinary_calls(guard) and (step := self._parting_step(alone[0])):
                raise CaptureError(
                    f"The model branches on a size in {step.describe(self.flat.model)}. A graph holds only one "
                    f"arm, and this one would take only calls where {guard}. {blame.WAY_OUT}"
                )
            if guard.where or alone:
                outcome: Outcome = "fallback" if broken else "note"
                detail = f"the model branches on a size, and the graph takes only calls where {guard}"
                self.program.events.append(Event("capture", outcome, guard.where or "the sizes", detail))

    def _needed(self, guard: Guard, binding: list[Guard]) -> Guard | None:
        witnesses = self._witnesses(guard, [other for other in binding if other != guard])
        if not witnesses or self.verdict(witnesses[0]) != "agrees":
            return guard
        is_about_sides = not {"height", "width"}.isdisjoint(guards.dimensions(guard.condition))
        if is_about_sides and not budget.allows_retrace(len(self.graph.graph.nodes)):
            return guard
        if (there := self._guards_at(witnesses[0], binding)) is None:
            return guard
        inside = [sizes for sizes in witnesses if all(other.holds(sizes) for other in there)]
        if guards.dimensions(guard.condition) == ["batch"]:  # hundreds of samples would take minutes
            inside = inside[:1]
        farthest = max(inside, key=lambda sizes: sum(sizes.values()), default=witnesses[0])
        if any(self.verdict(sizes) == "differs" for sizes in (*inside[:2], farthest)):
            return guard
        self.beyond.append(witnesses[0])
        there = [other for other in there if self._can_both_fail(guard, other)]
        if not there:
            return None
        beyond = guards.joined("and", (other.condition for other in there))
        return Guard(("or", guard.condition, beyond), there[-1].where or guard.where)

    def _can_both_fail(self, guard: Guard, other: Guard) -> bool:
        """False for the other side of the same test."""
        match guard.condition, other.condition:
            case (("==", *a), ("!=", *b)) | (("!=", *a), ("==", *b)):
                return set(a) != set(b)
            case (("<=", *a), ("<", *b)) | (("<", *a), ("<=", *b)):
                return a != b[::-1]
            case (("<=", str(x), int(high)), ("<=", int(low), str(y))) | (
                ("<=", int(low), str(y)),
                ("<=", str(x), int(high)),
            ):
                return x != y or low > high + 1
        return True

    def _witnesses(self, guard: Guard, others: Sequence[Guard]) -> list[Sizes]:
        """Sizes that can be tried and that break this guard, and as few others as can be."""
        signature = self.program.signature
        most = max(1 << 20, 8 * probes.elements(signature, self.traced))
        found = [
            sizes
            for sizes in probes.candidates(self.traced, [guard.condition])
            if not guard.holds(sizes)
            and all(size <= max(LARGEST_TRIAL, 2 * self.traced[name]) for name, size in sizes.items())
            and sum(size > max(64, 2 * self.traced[name]) for name, size in sizes.items()) <= 1
            and probes.elements(signature, sizes) <= most
        ]
        ranked: dict[tuple[int, bool], list[Sizes]] = {}
        fewest = len(others)
        for sizes in found:
            broken = (other for other in others if not self._holds(other, sizes))
            count = len(list(itertools.islice(broken, fewest + 1)))
            fewest = min(fewest, count)
            ranked.setdefault((count, 1 in sizes.values()), []).append(sizes)
        return ranked[min(ranked)] if ranked else []

    def _holds(self, guard: Guard, sizes: Sizes) -> bool:
        """Remembered, since a model with windows has hundreds of long guards, and each meets the same sizes."""
        answers = self.answers.setdefault(id(guard), (guard, {}))[1]
        if (key := tuple(sizes.values())) not in answers:
            answers[key] = guard.holds(sizes)
        return answers[key]

    def _guards_at(self, sizes: Sizes, known: list[Guard]) -> list[Guard] | None:
        """The further guards of a trace at these sizes, if one can be had."""
        self.traces += 1
        if self.traces > _MOST_TRACES:
            return None
        tensors = self.inputs_at(sizes)
        dynamic = [
            [axis for axis, dim in enumerate(dims) if not isinstance(dim, int) and tensor.shape[axis] > 1]
            for dims, tensor in zip(self.dims, tensors, strict=True)
        ]
        try:
            with float_model.attributes_kept(self.flat.model):
                found = symbols_of(tracing.export(self.flat, tensors, dynamic), self.dims).guards(sizes)
        except CaptureError:
            return None
        conditions = {guard.condition for guard in known}
        new = (guard for guard in found if guard.condition not in conditions)
        return [guard for guard in new if not is_about_layout(guard) and can_fail(guard, sizes)]
