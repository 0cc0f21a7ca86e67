"""All calibration batches moving through a graph together, a stretch at a time."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.calibration.storage import Held, Store, batch_numbers
from fxquant.ir.interpreter import evaluate, last_uses
from fxquant.ir.observer import observer_at
from fxquant.ir.program import Program
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.runs.distributed import World
from fxquant.runs.progress import progress

_MOST_WEIGHT_BYTES = 128 << 20  # on the device at a time, unless one layer has more


@dataclass
class Simulation:
    """What makes a run quantized: the codes and biases chosen so far, and the observers' grids."""

    solved: dict[str, QuantizedTensor]
    biases: dict[str, Tensor] = field(default_factory=dict)

    def weights(
        self, program: Program, nodes: Iterable[fx.Node], device: torch.device
    ) -> dict[fx.Node, Tensor]:
        """The changed weights that `nodes` read."""
        found = {}
        for source in {
            source for node in nodes for source in node.all_input_nodes if source.op == "get_attr"
        }:
            if (codes := self.solved.get(str(source.target))) is not None:
                found[source] = codes.to(device).dequantize(program.weight(source).dtype)
            elif (bias := self.biases.get(str(source.target))) is not None:
                found[source] = bias.to(device)
        return found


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


def run_partition(
    program: Program,
    nodes: Sequence[fx.Node],
    values: dict[fx.Node, Any],
    device: torch.device,
    *,
    quantized: bool,
    dying: Mapping[fx.Node, list[fx.Node]],
) -> None:
    for node in nodes:
        value = evaluate(program, node, values, device)
        if quantized and (observer := observer_at(program, node)) is not None:
            rounded = observer.simulate(value.detach())
            value = value + (rounded - value.detach()) if value.requires_grad else rounded
        values[node] = value
        for source in dying[node]:
            values.pop(source, None)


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
        self.simulation = simulation
        self.place, self.dying = 0, last_uses(calls)
        self.index = {node: index for index, node in enumerate(calls)}
        self.live: list[dict[fx.Node, Held]] = [
            {node: store.hold(x.to(device)) for node, x in zip(program.placeholders, inputs, strict=True)}
            for inputs in batches
        ]

    def __len__(self) -> int:
        return len(self.live)

    def fork(self, simulation: Simulation | None) -> Stream:
        """A stream that goes on from here on its own."""
        twin = copy.copy(self)
        twin.live, twin.simulation = [dict(values) for values in self.live], simulation
        return twin

    def value(self, node: fx.Node, batch: int) -> Any:
        return (
            self.live[batch][node].get()
            if node.op != "get_attr"
            else self.program.weight(node).to(self.device)
        )

    def inputs_of(self, nodes: Sequence[fx.Node], batch: int) -> dict[fx.Node, Any]:
        live = self.live[batch]
        sources = {source for node in nodes for source in node.all_input_nodes if source in live}
        return {source: live[source].get() for source in sources}

    def advance_to(self, node: fx.Node, label: str | None = None) -> None:
        """Runs everything before `node`. With a `label`, it shows its progress."""
        stops, size = [], 0
        for index in range(self.place, self.index[node]):
            weights = map(self.program.constant, self.calls[index].all_input_nodes)
            own = sum(weight.nbytes for weight in weights if weight is not None)
            if size and size + own > _MOST_WEIGHT_BYTES:
                stops.append(index)
                size = 0
            size += own
        if self.place < self.index[node]:
            stops.append(self.index[node])
        for stop in progress(stops, label) if label else stops:
            self._run_until(stop)

    def _run_until(self, stop: int) -> None:
        stretch, self.place = self.calls[self.place : stop], stop
        sources = {source for call in stretch for source in call.all_input_nodes}
        weights = (
            {} if self.simulation is None else self.simulation.weights(self.program, stretch, self.device)
        )
        for source in sources - weights.keys():
            if (weight := self.program.constant(source)) is not None:
                weights[source] = weight.to(self.device)
        for batch, live in enumerate(self.live):
            values = self.inputs_of(stretch, batch) | weights
            quantized = self.simulation is not None
            run_partition(self.program, stretch, values, self.device, quantized=quantized, dying=self.dying)
            for source in sources - values.keys():
                live.pop(source, None)
            live |= {call: self.store.hold(values[call]) for call in stretch if call in values}
