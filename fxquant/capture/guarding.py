"""Which of tracing's guards a call must meet.

All of them, but those that are shown to make no difference. Operators test sizes to choose strides, and the graph
calls the same operators, so such a guard goes unless a trial faults it. Any other goes only if the graph gives
the model's results beyond it, and then a second trace says what the model tests there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor
from torch.export import ExportedProgram

from fxquant.capture import blame, probes, tracing
from fxquant.capture.probes import Sizes
from fxquant.errors import CaptureError
from fxquant.ir import guards
from fxquant.ir.guards import Formula, Guard
from fxquant.ir.program import Event, Program
from fxquant.ir.rounding_noise import reproduces

if TYPE_CHECKING:
    from fxquant.capture.symbols import Symbols

# Past this size, and past twice the example's, a guard is enforced, not tried out.
LARGEST_TRIAL = 600
_MOST_TRACES = 6
Verdict = Literal["agrees", "differs", "model fails"]


def symbols_of(exported: ExportedProgram, dims: Sequence[Sequence[Formula]]) -> Symbols:
    from fxquant.capture.symbols import Symbols  # sympy is slow to import

    return Symbols(exported, dims)


def try_model(flat: tracing.FlatModel, tensors: Sequence[Tensor]) -> list[Any] | None:
    """The model's outputs, or None where the model itself refuses these inputs."""
    try:
        return flat.run(tensors)
    except Exception:
        return None


def agrees(program: Program, tensors: Sequence[Tensor], expected: list[Any]) -> bool:
    try:
        if program.device.type == "meta":  # there are no values to compare
            return True
        return reproduces(program, tensors, expected)
    except Exception:
        return False


def branch_error(
    flat: tracing.FlatModel, traced: Sequence[Tensor], other: Sequence[Tensor]
) -> CaptureError | None:
    where = blame.branching_line(flat.model, lambda: flat.run(traced), lambda: flat.run(other))
    if where is None:
        return None
    shapes = [" and ".join(str(tuple(tensor.shape)) for tensor in call[:3]) for call in (traced, other)]
    return CaptureError(
        f"The model branches on a size in {where}. A graph holds only one arm: traced at {shapes[0]}, "
        f"it is wrong at {shapes[1]}. {blame.WAY_OUT}"
    )


def is_about_layout(guard: Guard) -> bool:
    """Whether an operator only asked if a size is 1, or if two strides are the same."""

    def only_differences(condition: Any) -> bool:
        is_joint = isinstance(condition, tuple) and condition[0] in ("and", "or")
        is_difference = isinstance(condition, tuple) and condition[0] == "!="
        return all(map(only_differences, condition[1:])) if is_joint else is_difference

    return not guard.where and only_differences(guard.condition)


def _cuts_a_range(guard: Guard) -> bool:
    """Whether a guard would refuse ordinary sizes of a dimension that stays free. An equation pins it instead."""
    match guard.condition:
        case ("==", left, right) if 0 not in (left, right):
            return False
    return len(guards.dimensions(guard.condition)) == 1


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
    ) -> None:
        self.program, self.flat, self.dims = program, flat, dims
        self.traced, self.inputs_at = traced, inputs_at
        self.verdicts: dict[tuple[int, ...], Verdict] = {}
        self.traces = 0
        self.beyond: list[Sizes] = []  # good sizes at which tracing's formulas may not hold

    def verdict(self, sizes: Sizes) -> Verdict:
        key = tuple(sizes[name] for name in self.traced)
        if key not in self.verdicts:
            tensors = self.inputs_at(sizes)
            if (expected := try_model(self.flat, tensors)) is None:
                self.verdicts[key] = "model fails"
            else:
                self.verdicts[key] = "agrees" if agrees(self.program, tensors, expected) else "differs"
        return self.verdicts[key]

    def refuse_branch(self, sizes: Sizes) -> None:
        if error := branch_error(self.flat, self.inputs_at(self.traced), self.inputs_at(sizes)):
            raise error

    def needed_guards(self, exported: ExportedProgram, assumed: Sequence[Guard] = ()) -> list[Guard]:
        """`assumed` are tests of the model's that tracing does not record."""
        recorded = symbols_of(exported, self.dims).guards(self.traced)
        recorded = [guard for guard in (*recorded, *assumed) if can_fail(guard, self.traced)]
        binding = [guard for guard in recorded if not is_about_layout(guard)]
        needed = {guard: self._needed(guard, binding) for guard in recorded}
        loosened = [guard for guard in binding if needed[guard] != guard]
        kept = [guard for guard in needed.values() if guard is not None]
        if len(loosened) > 1:  # each was tried with the others met
            any_holds = Guard(guards.joined("or", (guard.condition for guard in loosened)))
            if any(self.verdict(sizes) == "differs" for sizes in self._witnesses(any_holds, kept)[:1]):
                kept = list(dict.fromkeys([*binding, *kept]))
        for guard in (guard for guard in kept if guard.where):
            self.program.events.append(Event("capture", "note", guard.where, f"calls must meet: {guard}"))
        return kept

    def _needed(self, guard: Guard, binding: list[Guard]) -> Guard | None:
        others = [other for other in binding if other != guard]
        witnesses = self._witnesses(guard, others)
        verdict = self.verdict(witnesses[0]) if witnesses else None
        if is_about_layout(guard):
            return guard if verdict == "differs" else None
        if verdict == "differs" and _cuts_a_range(guard):
            self.refuse_branch(witnesses[0])
        if verdict != "agrees" or (there := self._guards_at(witnesses[0], binding)) is None:
            return guard
        inside = [sizes for sizes in witnesses if all(other.holds(sizes) for other in there)]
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
        faults = [(sum(not other.holds(sizes) for other in others), 1 in sizes.values()) for sizes in found]
        fewest = min(faults, default=None)
        return [sizes for sizes, count in zip(found, faults, strict=True) if count == fewest]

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
            found = symbols_of(tracing.export(self.flat, tensors, dynamic), self.dims).guards(sizes)
        except CaptureError:
            return None
        conditions = {guard.condition for guard in known}
        new = (guard for guard in found if guard.condition not in conditions)
        return [guard for guard in new if not is_about_layout(guard) and can_fail(guard, sizes)]
