"""All calibration batches moving through a graph together, a partition at a time."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from fxquant.calibration.simulation import Simulation
from fxquant.calibration.storage import Batches, Held, Store, batch_numbers, picked
from fxquant.ir import batching
from fxquant.ir.control_flow import joined
from fxquant.ir.interpreter import Interpreter, Values, last_uses
from fxquant.ir.program import Program
from fxquant.ir.runner import Context
from fxquant.runs import memory
from fxquant.runs.distributed import World
from fxquant.runs.progress import progress
from fxquant.runs.transfers import Shelf, on_device

_MOST_WEIGHT_BYTES = 128 << 20  # on the device at a time, unless one layer has more
# Of a GPU's room, this share is for the weights that come next, up to a block of a very large model.
_AHEAD_SHARE, _MOST_BYTES_AHEAD = 1 / 8, 2 << 30
_BATCHES_PER_HELD_OUT, _MOST_HELD_OUT, _FEWEST_TO_HOLD_OUT = 16, 4, 4


def in_allowed_batches(program: Program, context: Context) -> Context:
    """With its batches split, if the GPU has run out of memory on them."""
    most = memory.allowance().rows
    return context if most is None else in_batches_of(program, context, most)


def in_batches_of(program: Program, context: Context, most: int) -> Context:
    """With batches of at most so many rows, as far as they can be split."""
    signature, given = program.signature, context.float_batches
    fitted, held_out, floats, index = Batches(), Batches(), Batches(), 0
    for whole, pieces in ((context.batches, fitted), (context.held_out, held_out)):
        for number, inputs in zip(batch_numbers(whole), whole, strict=True):
            count = batching.piece_count(signature, inputs, most)
            for piece in batching.split(signature, inputs, count):
                pieces.append(piece, number)
            for piece in batching.split(signature, given[index], count) if given else ():
                floats.append(piece, number)
            index += 1
    return dataclasses.replace(context, batches=fitted, held_out=held_out, float_batches=floats)


def held_out_indices(total: int, fewest: int = _FEWEST_TO_HOLD_OUT) -> list[int]:
    """A few of so many batches, evenly spaced; none if all are needed for fitting."""
    if total < fewest:
        return []
    count = min(max(total // _BATCHES_PER_HELD_OUT, 1), _MOST_HELD_OUT)
    return [(2 * index + 1) * total // (2 * count) for index in range(count)]


def holding_out(context: Context, fewest: int = _FEWEST_TO_HOLD_OUT) -> Context:
    total = len(context.batches)
    if context.held_out or not (held := held_out_indices(total, fewest)):
        return context
    fitted = [index for index in range(total) if index not in held]
    return dataclasses.replace(
        context,
        batches=picked(context.batches, fitted),
        held_out=picked(context.batches, held),
        float_batches=context.float_batches and picked(context.float_batches, [*fitted, *held]),
    )


@dataclass(frozen=True)
class Share:
    """One process's part of some batches: their indices among all, and the numbers that the user knows."""

    batches: Sequence[Sequence[Tensor]]
    indices: Sequence[int]
    numbers: Sequence[int]

    @staticmethod
    def of(batches: Sequence[list[Tensor]], world: World) -> Share:
        own = world.share(len(batches))
        part = slice(own.start, None, own.step)
        return Share(batches[part], own, batch_numbers(batches)[part])


class Stream:
    """The live values of every batch at one place in `calls`. Each call runs once for each batch."""

    def __init__(
        self,
        program: Program,
        calls: Sequence[fx.Node],
        batches: Iterable[Sequence[Tensor]],
        device: torch.device,
        store: Store,
        simulation: Simulation | None = None,
    ) -> None:
        self.program, self.calls, self.device, self.store = program, calls, device, store
        self.interpreter = simulation or Interpreter(program, device)
        self.place, self.dying = 0, last_uses(calls)
        self.index = {node: index for index, node in enumerate(calls)}
        self.ahead = Shelf(device, min(int(_AHEAD_SHARE * memory.room_on(device)), _MOST_BYTES_AHEAD))
        self.live: list[dict[fx.Node, Held]] = [
            {node: store.hold(x.to(device)) for node, x in zip(program.placeholders, inputs, strict=True)}
            for inputs in batches
        ]

    def __len__(self) -> int:
        return len(self.live)

    def fork(self, simulation: Simulation | None) -> Stream:
        """A stream that goes on from here on its own."""
        fork = copy.copy(self)
        fork.live = [dict(values) for values in self.live]
        fork.interpreter = simulation or Interpreter(self.program, self.device)
        return fork

    def value(self, node: fx.Node, batch: int) -> Tensor:
        """A weight's is the float one, whatever is simulated."""
        if node.op == "get_attr":
            return on_device(self.program.weight(node), self.device)
        return joined(self.live[batch][node].get())

    def inputs_of(self, nodes: Sequence[fx.Node], batch: int) -> Values:
        live = self.live[batch]
        sources = {source for node in nodes for source in node.all_input_nodes if source in live}
        return {source: live[source].get() for source in sources}

    def advance_to(self, node: fx.Node, label: str | None = None) -> None:
        """Runs everything before `node`. With a `label`, it shows its progress."""
        self._advance(self.index[node], label)

    def advance_past(self, node: fx.Node) -> None:
        self._advance(self.index[node] + 1)

    def _advance(self, end: int, label: str | None = None) -> None:
        stops, size = [], 0
        most = max(_MOST_WEIGHT_BYTES, self.ahead.room // 4) if memory.allowance().share else 0
        for index in range(self.place, end):
            weights = map(self.program.constant, self.calls[index].all_input_nodes)
            own = sum(weight.nbytes for weight in weights if weight is not None)
            if size and size + own > most:
                stops.append(index)
                size = 0
            size += own
        if self.place < end:
            stops.append(end)
        for stop in progress(stops, label) if label else stops:
            self._run_until(stop)

    def _weights_ahead(self) -> Iterator[Tensor]:
        for call in self.calls[self.place :]:
            for source in call.all_input_nodes:
                if self.program.constant(source) is not None:
                    yield from self.interpreter.stored_as(source)

    def _run_until(self, stop: int) -> None:
        if self.ahead.room:
            self.ahead.hold_first(self._weights_ahead())
        partition, self.place = self.calls[self.place : stop], stop
        sources = {source for call in partition for source in call.all_input_nodes}
        weights = self.interpreter.load_weights(partition)
        for batch, live in enumerate(self.live):
            values = self.inputs_of(partition, batch) | weights
            self.interpreter.run_calls(partition, values, self.dying)
            for source in sources - values.keys():
                live.pop(source, None)
            live |= {call: self.store.hold(values[call]) for call in partition if call in values}
