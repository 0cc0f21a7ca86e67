"""Which input sizes may vary, checked by running the graph beside the model."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from fxquant.capture import blame
from fxquant.capture.tracing import FlatModel, traced_inputs
from fxquant.errors import CaptureError
from fxquant.ir.interpreter import relative_error, rounding_tolerance, run_program
from fxquant.ir.program import Event, Program

# Past this size a bound that tracing assumed is enforced on each call, not tried out.
LARGEST_PROBE = 600
Place = tuple[int, int]  # (input, axis)


def resize(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Cuts or repeats a tensor along an axis, so that its values stay valid for the model."""
    return tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])


def resized(tensors: Sequence[Tensor], places: Iterable[Place], size: int) -> list[Tensor]:
    tensors = list(tensors)
    for index, axis in places:
        tensors[index] = resize(tensors[index], axis, size)
    return tensors


def try_model(flat: FlatModel, tensors: Sequence[Tensor]) -> list[Any] | None:
    """The model's outputs, or None where the model itself refuses these inputs."""
    try:
        return flat.run(tensors)
    except Exception:
        return None


def agrees(program: Program, tensors: Sequence[Tensor], expected: list[Any]) -> bool:
    try:
        if program.device.type == "meta":  # there are no values to compare
            return True
        return relative_error(run_program(program, tensors), expected) <= rounding_tolerance(program)
    except Exception:
        return False


def size_groups(
    names: Sequence[str], tensors: Sequence[Tensor], symbols: Sequence[Any] = ()
) -> list[list[Place]]:
    """Axes that vary together: equal in position and size on one side of the model, or in their symbol."""
    groups: list[tuple[set[object], list[Place]]] = []
    for index, (name, tensor) in enumerate(zip(names, tensors, strict=True)):
        for axis, size in enumerate(tensor.shape):
            symbol = str(symbols[index].shape[axis]) if symbols else "?"
            keys: set[object] = {(axis, size, axis > 0 and name.startswith("decoder_"), symbol.isdigit())}
            keys |= set() if symbol == "?" or symbol.isdigit() else {symbol}
            joined = [group for group in groups if group[0] & keys]
            groups = [group for group in groups if not group[0] & keys]
            places = [place for group in joined for place in group[1]]
            groups.append((keys.union(*(group[0] for group in joined)), sorted([*places, (index, axis)])))
    return sorted(places for _, places in groups)


def model_guards(exported: ExportedProgram) -> list[tuple[Any, str]]:
    """The conditions on sizes that the model's own code tested, each with its source line."""
    guards = []
    for guard in traced_inputs(exported)[0].fake_mode.shape_env.guards:  # type: ignore[attr-defined]
        frame = guard.sloc.framework_loc
        if hasattr(frame, "filename") and blame.is_model_code(frame.filename):
            guards.append((guard.expr, f"{frame.filename}, line {frame.lineno}"))
    return guards


def guard_sizes(guards: Iterable[tuple[Any, str]]) -> list[int]:
    """The sizes on both sides of each constant in the conditions."""
    constants = {abs(int(atom)) for condition, _ in guards for atom in condition.atoms() if atom.is_Integer}
    return sorted(
        {size + step for size in constants for step in (-1, 0, 1) if 0 < size + step <= LARGEST_PROBE}
    )


def report_untried_guards(program: Program, guards: Iterable[tuple[Any, str]]) -> None:
    for condition, where in guards:
        if (
            condition.is_Equality
            and condition.lhs.is_Symbol
            and condition.rhs.is_Integer
            and not program.signature.is_causal_lm
        ):
            continue  # the size is fixed in the signature
        if any(atom.is_Integer and LARGEST_PROBE <= abs(atom) < 2**31 for atom in condition.atoms()):
            detail = f"the graph follows the model only while {condition} holds; larger sizes were not tried"
            program.events.append(Event("capture", "fallback", where, detail))


def branch_error(flat: FlatModel, traced: Sequence[Tensor], other: Sequence[Tensor]) -> CaptureError | None:
    where = blame.branching_line(flat.model, lambda: flat.run(traced), lambda: flat.run(other))
    if where is None:
        return None
    shapes = [" and ".join(str(tuple(tensor.shape)) for tensor in call[:3]) for call in (traced, other)]
    return CaptureError(
        f"The model branches on a size in {where}. A graph holds only one arm: traced at {shapes[0]}, "
        f"it is wrong at {shapes[1]}. {blame.WAY_OUT}"
    )


class SizeCheck:
    """Settles the signature's dimensions, probes and limits for a program traced at `tensors`."""

    def __init__(
        self, program: Program, flat: FlatModel, exported: ExportedProgram, tensors: list[Tensor]
    ) -> None:
        self.program, self.flat, self.tensors = program, flat, tensors
        self.names = [entry.name for entry in program.signature.inputs]
        self.symbols = traced_inputs(exported)
        self.ranges = {str(symbol): bounds for symbol, bounds in exported.range_constraints.items()}
        self.guards = model_guards(exported) if tensors else []

    def settle(self) -> None:
        dims: list[list[int | str]] = [list(tensor.shape) for tensor in self.tensors]
        first: dict[str, int] = {}
        second: dict[str, int] = {}
        limits, varied = {}, self.tensors
        for places in size_groups(self.names, self.tensors, self.symbols):
            index, axis = places[0]
            size = self.tensors[index].shape[axis]
            taken = [second[name] for name in first if first[name] == size]
            other = self._second_size(places, size, varied, taken)
            if other is None:
                continue
            name = self._name(places[0], first)
            first[name], second[name], varied = size, other, resized(varied, places, other)
            limits[name] = self._limits(places)
            for index, axis in places:
                dims[index][axis] = name
        enforced = {str(self.symbols[i].shape[a]) for i, d in enumerate(dims) for a in range(len(d))}
        report_untried_guards(self.program, (g for g in self.guards if str(g[0].args[0]) not in enforced))
        signature = self.program.signature
        inputs = tuple(
            dataclasses.replace(e, dims=tuple(d)) for e, d in zip(signature.inputs, dims, strict=True)
        )
        limits = {name: bounds for name, bounds in limits.items() if bounds != (1, None)}
        self.program.signature = dataclasses.replace(
            signature, inputs=inputs, probes=(first, second), limits=limits
        )

    def _name(self, place: Place, used: Iterable[str]) -> str:
        index, axis = place
        usual = "batch" if axis == 0 else "length" if axis == 1 and self.tensors[index].dim() <= 3 else None
        return usual if usual and usual not in used else f"{self.names[index]}_{axis}"

    def _second_size(
        self, places: list[Place], size: int, varied: list[Tensor], taken: list[int]
    ) -> int | None:
        """Another size at which model and graph agree; None, with a report if need be, where it is fixed."""
        index, axis = places[0]
        is_free = isinstance(self.symbols[index].shape[axis], torch.SymInt)
        is_free = is_free and not str(self.symbols[index].shape[axis]).isdigit()
        candidates = [size + 1, size + 2, size + 3, size - 1, 2 * size, size // 2] if is_free else [size + 1]
        if is_free and axis > 0:  # far enough away that sizes still differ after pooling and strides
            candidates = [size + min(size, 64) + step for step in (1, 2)] + candidates
        model_varies = False
        for other in (c for c in candidates if c > 1 and c != size and c not in taken):
            tensors = resized(varied, places, other)
            if (expected := try_model(self.flat, tensors)) is None:
                continue
            model_varies = True
            if is_free and self._holds(tensors, expected) and self._holds_at_edges(places):
                return other
            break
        if model_varies or (axis == 0 and index == 0):
            subject = f"axis {axis} of {self.names[index]}"
            detail = f"the graph accepts only size {size} there, as in the example"
            self.program.events.append(Event("capture", "fallback", subject, detail))
        return None

    def _holds(self, tensors: list[Tensor], expected: list[Any]) -> bool:
        if agrees(self.program, tensors, expected):
            return True
        if error := branch_error(self.flat, self.tensors, tensors):
            raise error
        return False

    def _holds_at_edges(self, places: list[Place]) -> bool:
        """Tracing assumes that a free size is not 1, and that the model's own tests keep their answers."""
        symbols = {str(self.symbols[index].shape[axis]) for index, axis in places}
        guards = [guard for guard in self.guards if symbols & set(map(str, guard[0].free_symbols))]
        for size in sorted({1, *guard_sizes(guards)}):
            tensors = resized(self.tensors, places, size)
            expected = try_model(self.flat, tensors)
            if expected is not None and not self._holds(tensors, expected):
                return False
        return True

    def _limits(self, places: list[Place]) -> tuple[int, int | None]:
        bounds = [self.ranges.get(str(self.symbols[index].shape[axis])) for index, axis in places]
        low = max((int(b.lower) for b in bounds if b is not None), default=1)
        high = min((int(b.upper) for b in bounds if b is not None and b.upper.is_Integer), default=None)
        if high is not None and high < LARGEST_PROBE:
            tensors = resized(self.tensors, places, high + 1)
            expected = try_model(self.flat, tensors)
            high = None if expected is not None and self._holds(tensors, expected) else high
        return (low if low > LARGEST_PROBE else 1), high
