"""Which input sizes may vary, checked by running the graph beside the model."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from fxquant.frontends.torch import probes
from fxquant.frontends.torch.guarding import Trials, agrees, symbols_of, try_model
from fxquant.frontends.torch.probes import Sizes
from fxquant.frontends.torch.tracing import FlatModel, traced_inputs
from fxquant.ir import guards
from fxquant.ir.guards import Formula, Guard
from fxquant.ir.program import Event, Program
from fxquant.models import hugging_face

Place = tuple[int, int]  # (input, axis)
_LARGE_PICTURE = 192


def resize(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Cuts or repeats a tensor along an axis, so that its values stay valid for the model."""
    return tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])


def resized(tensors: Sequence[Tensor], places: Iterable[Place], size: int) -> list[Tensor]:
    tensors = list(tensors)
    for index, axis in places:
        tensors[index] = resize(tensors[index], axis, size)
    return tensors


def size_groups(
    names: Sequence[str], tensors: Sequence[Tensor], symbols: Sequence[Any] = ()
) -> list[list[Place]]:
    """Axes that vary together: equal in position and size on one side of the model, or in their symbol."""
    groups: list[tuple[set[object], list[Place]]] = []
    for index, (name, tensor) in enumerate(zip(names, tensors, strict=True)):
        lacks_channels = "mask" in name and _covers_picture(tensor, tensors)
        for axis, size in enumerate(tensor.shape):
            position = axis + 1 if axis and lacks_channels else axis
            symbol = str(symbols[index].shape[axis]) if symbols else "?"
            keys: set[object] = {(position, size, axis > 0 and name.startswith("decoder_"), symbol.isdigit())}
            keys |= set() if symbol == "?" or symbol.isdigit() else {symbol}
            joined = [group for group in groups if group[0] & keys]
            groups = [group for group in groups if not group[0] & keys]
            places = [place for group in joined for place in group[1]]
            groups.append((keys.union(*(group[0] for group in joined)), sorted([*places, (index, axis)])))
    return sorted(places for _, places in groups)


def _covers_picture(mask: Tensor, tensors: Sequence[Tensor]) -> bool:
    """Whether it has all axes of an input but the channels. By position, its width would be a square's height."""
    return mask.dim() > 2 and any(x.is_floating_point() and x.shape[2:] == mask.shape[1:] for x in tensors)


class SizeCheck:
    """Settles the signature's dimensions, probes and guards for a program traced at `tensors`."""

    def __init__(
        self,
        program: Program,
        flat: FlatModel,
        exported: ExportedProgram,
        tensors: list[Tensor],
        graph: Program,
    ) -> None:
        """`flat` and `graph` are compared. They are the model and `program`, or a thinned model and its graph."""
        self.graph = graph
        self.program, self.flat, self.exported, self.tensors = program, flat, exported, tensors
        self.names = [entry.name for entry in program.signature.inputs]
        self.symbols = traced_inputs(exported)
        self.places: dict[str, list[Place]] = {}  # of each dimension that may vary

    def settle(self) -> list[tuple[Formula, ...] | None]:
        """Returns the offset and strides of each result, where tracing's formulas hold for every call."""
        for group in size_groups(self.names, self.tensors, self.symbols):
            if not self._symbol(group[0]).isdigit():
                for places in self._independent(group):
                    self.places[self._name(places)] = places
            elif group[0] == (0, 0) or self._model_runs(group, self._size(group[0]) + 1):
                self._report_fixed(group[0])
        first = {name: self._size(places[0]) for name, places in self.places.items()}
        self._sign(probes=(first, first))
        trials = Trials(self.program, self.flat, self._dims(), first, self._inputs_at, self.graph)
        needed = trials.needed_guards(self.exported, self._tests_of_one(trials))
        needed += self._guards_of_one(trials, needed)
        second = self._smaller_picture(trials, needed) or dict(first)
        for name in first:
            if second[name] == first[name]:
                second = self._moved(trials, needed, name, second)
        fixed = {name: size for name, size in first.items() if second[name] == size}
        for name in fixed:
            self._report_fixed(self.places.pop(name)[0])

        def free(sizes: Sizes) -> Sizes:
            return {name: sizes[name] for name in self.places}

        needed = [Guard(guards.substitute(guard.condition, fixed), guard.where) for guard in needed]
        needed = [guard for guard in needed if guards.dimensions(guard.condition)]
        trials.report(needed)
        self._sign(self._broadcasts(), probes=(free(first), free(second)), guards=tuple(needed))
        symbols = symbols_of(self.exported, self._dims())
        probes.separate(self.program, symbols.sizes(), map(free, trials.beyond))
        return [None if trials.beyond else view for view in symbols.views()]

    def _size(self, place: Place) -> int:
        return self.tensors[place[0]].shape[place[1]]

    def _symbol(self, place: Place) -> str:
        return str(self.symbols[place[0]].shape[place[1]])

    def _dims(self) -> list[tuple[int | str, ...]]:
        named = {place: name for name, places in self.places.items() for place in places}
        return [
            tuple(named.get((index, axis), size) for axis, size in enumerate(tensor.shape))
            for index, tensor in enumerate(self.tensors)
        ]

    def _sign(self, broadcasts: Sequence[Place] = (), **fields: Any) -> None:
        signature = self.program.signature
        inputs = tuple(
            dataclasses.replace(entry, dims=dims, broadcasts=tuple(a for i, a in broadcasts if i == index))
            for index, (entry, dims) in enumerate(zip(signature.inputs, self._dims(), strict=True))
        )
        self.program.signature = dataclasses.replace(signature, inputs=inputs, **fields)

    def _inputs_at(self, sizes: Sizes) -> list[Tensor]:
        tensors = self.tensors
        for name, places in self.places.items():
            tensors = resized(tensors, places, sizes[name])
        return tensors

    def _model_runs(self, places: list[Place], size: int) -> bool:
        return try_model(self.flat, resized(self.tensors, places, size)) is not None

    def _report_fixed(self, place: Place) -> None:
        subject = f"axis {place[1]} of {self.names[place[0]]}"
        detail = f"the graph accepts only size {self._size(place)} there, as in the example"
        self.program.events.append(Event("capture", "fallback", subject, detail))

    def _name(self, places: list[Place]) -> str:
        """A size is named after the data that has it, not after that data's mask."""
        inputs = self.program.signature.inputs
        index, axis = min(places, key=lambda place: inputs[place[0]].marks_another)
        usual = self._side_of_picture(index, axis)
        if axis == 0 or (axis == 1 and self.tensors[index].dim() <= 3):
            usual = "length" if axis else "batch"
        return usual if usual and usual not in self.places else f"{self.names[index]}_{axis}"

    def _side_of_picture(self, index: int, axis: int) -> str | None:
        """Pictures, and videos of them, have fixed channels before or after two sizes that vary."""
        rank = self.tensors[index].dim()
        varies = [not self._symbol((index, other)).isdigit() for other in range(rank)]
        if rank < 4 or varies[-3:] not in ([False, True, True], [True, True, False]):
            return None
        height = rank - 2 if varies[-1] else rank - 3
        return {height: "height", height + 1: "width"}.get(axis)

    def _independent(self, group: list[Place]) -> list[list[Place]]:
        """Splits off the axes that only happen to be equal in the example. A mask stays with the input before it."""
        inputs = self.program.signature.inputs
        by_symbol: dict[str, list[Place]] = {}
        for place in sorted(group, key=lambda place: inputs[place[0]].marks_another):
            by_symbol.setdefault(self._symbol(place), []).append(place)
        parts = [next(iter(by_symbol.values()))]
        for places in list(by_symbol.values())[1:]:
            if inputs[places[0][0]].marks_another:
                earlier = [part for part in parts if part[0] < places[0]]
                (earlier or parts)[-1].extend(places)
            else:
                parts.append(places)
        joined, size = parts[:1], self._size(group[0])
        # An axis may be free only together with one in another position, such as that of a table of positions.
        groups = size_groups(self.names, self.tensors, self.symbols)
        others = [place for other in groups if other != group for place in other if self._size(place) == size]
        partners = [[], *([place] for place in others if not self._symbol(place).isdigit())]
        for places in parts[1:]:
            if any(self._model_runs([*places, *partner], size + 1) for partner in partners):
                joined.append(places)
            else:
                joined[0] += places
        return [sorted(places) for places in joined]

    def _tests_of_one(self, trials: Trials) -> list[Guard]:
        """Tracing assumes that no size is 1, and records no test of that. transformers' own only choose a kernel."""
        found = []
        for name in () if hugging_face.is_pretrained_model(self.flat.model) else self.places:
            sizes = trials.traced | {name: 1}
            if trials.verdict(sizes) == "agrees" and (where := trials.parting(sizes)):
                found.append(Guard(("!=", name, 1), where))
        return found

    def _guards_of_one(self, trials: Trials, needed: list[Guard]) -> list[Guard]:
        """Tries a size of 1 on each axis, on each two, and on all."""
        found: list[Guard] = []
        alone = [(name,) for name in self.places]
        for names in [*alone, *itertools.combinations(list(self.places)[:4], 2), tuple(self.places)]:
            sizes = trials.traced | dict.fromkeys(names, 1)
            if trials.is_wrong_at(sizes, [*needed, *found]):
                condition = guards.joined("or", (("!=", name, 1) for name in names))
                found.append(Guard(condition, trials.parting(sizes)))
        return found

    def _smaller_picture(self, trials: Trials, needed: list[Guard]) -> Sizes | None:
        """For large pictures one trial that moves all three sizes costs a sixth of what `_moved` does."""
        first = trials.traced
        if (
            first.keys() != {"batch", "height", "width"}
            or min(first["height"], first["width"]) < _LARGE_PICTURE
        ):
            return None
        second = {"batch": first["batch"] + 1, "height": first["height"] - 65, "width": first["width"] - 66}
        is_allowed = second["height"] != second["width"] and all(guard.holds(second) for guard in needed)
        return second if is_allowed and trials.verdict(second) == "agrees" else None

    def _moved(self, trials: Trials, needed: list[Guard], name: str, second: Sizes) -> Sizes:
        """`second` with another size for `name` at which model and graph agree, if there is one."""
        first = trials.traced
        size = first[name]
        sizes = [size + 1, size + 2, size + 3, size - 1, 2 * size, size // 2, *range(size + 4, size + 65)]
        if self.places[name][0][1] > 0:  # far enough away that sizes still differ after most strides
            sizes = [size + min(size, 64) + step for step in (1, 2)] + sizes
        alone = ({name: other} for other in sizes)
        # Where a guard ties sums of sizes together, a second one has to make up for the change.
        partners = [partner for partner in first if partner != name and second[partner] == first[partner]]
        pairs = (
            {name: other, partner: first[partner] + sign * (other - size)}
            for other, partner, sign in itertools.product(sizes, partners, (1, -1))
        )

        def is_allowed(change: Sizes) -> bool:
            trial = second | change
            histories = [(first[other], trial[other]) for other in first]
            return all(
                new > 1 and histories.count((first[other], new)) == 1 for other, new in change.items()
            ) and all(guard.holds(trial) for guard in needed)

        for change in itertools.islice(filter(is_allowed, itertools.chain(alone, pairs)), 8):
            if trials.verdict(second | change) == "agrees":
                return second | change
            if trials.verdict(second | change) == "differs":
                break
        return second

    def _broadcasts(self) -> list[Place]:
        """The axes at which a size of 1 means to the model what that one entry, repeated, means to the graph."""
        found = []
        for places in self.places.values():
            if len(places) == 1:
                continue
            good: list[Place] = []
            for place in places:
                together = [[*good, place]] if 0 < len(good) < len(places) - 1 else []
                if all(map(self._can_broadcast, [[place], *together])):
                    good.append(place)
            found += good
        return found

    def _can_broadcast(self, places: list[Place]) -> bool:
        ones = resized(self.tensors, places, 1)
        expected = try_model(self.flat, ones)
        return expected is not None and agrees(
            self.graph, resized(ones, places, self._size(places[0])), expected
        )
