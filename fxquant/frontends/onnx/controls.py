"""ONNX's If, Loop and Scan, as its specification defines them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx
import torch
from onnx import helper
from torch import Tensor

from fxquant.errors import InputError
from fxquant.frontends.onnx.loading import name_of, subgraphs
from fxquant.frontends.onnx.runtime import is_random
from fxquant.ir.control_flow import Control, Step


class OnnxControl(Control):
    """Its operands are the node's inputs, and then the values that its bodies capture. A body gets its own inputs,
    and then those values. `shell` is the node with only the inputs and outputs of its subgraphs.
    """

    def __init__(self, node: onnx.NodeProto) -> None:
        super().__init__(f"onnx_{node.op_type}")
        self.name, self.count, self.is_random = name_of(node), len(node.input), is_random([node])
        self.shell = helper.make_node(node.op_type, node.input, node.output)
        for entry in node.attribute:
            if entry.HasField("g"):
                graph = helper.make_graph([], entry.name, entry.g.input, entry.g.output)
                entry = helper.make_attribute(entry.name, graph)
            self.shell.attribute.append(entry)
        self.empties: list[Tensor] = []  # for each of the body's outputs, what no trips stack up to

    def __repr__(self) -> str:
        return f"the ONNX operator {self.shell.op_type}"

    def first_inputs(self, operands: Sequence[Any]) -> list[Any]:
        """Those of a body, if it were to run."""
        raise NotImplementedError

    def next_inputs(self, operands: Sequence[Any], trip: int, outputs: Sequence[Any]) -> list[Any]:
        """Those of the body on a later `trip`, from the outputs of the one before."""
        raise NotImplementedError

    def _stacked(
        self, trips: Iterable[list[Any]], states: Sequence[Any], start: int
    ) -> tuple[list[Any], list[Tensor]]:
        """The last states and the stacks of the other outputs. The states lie at `start` among a trip's outputs."""
        rows, end = [], start + len(states)
        for outputs in trips:
            states = outputs[start:end]
            rows.append(outputs[end:])
        return list(states), list(map(torch.stack, zip(*rows, strict=True))) if rows else self.empties[end:]


class If(OnnxControl):
    repeats = False

    def branch(self, condition: Tensor) -> int:
        names = [graph.name for graph in subgraphs(self.shell)]
        return names.index("then_branch" if condition else "else_branch")

    def first_inputs(self, operands: Sequence[Any]) -> list[Any]:
        return list(operands[1:])

    def drive(self, operands: Sequence[Any], steps: Sequence[Step]) -> Iterator[list[Any]]:
        yield steps[self.branch(operands[0])](self.first_inputs(operands))

    def collect(self, operands: Sequence[Any], trips: Iterable[list[Any]]) -> list[Any]:
        (outputs,) = trips
        return outputs


class Loop(OnnxControl):
    """The node takes (most trips, condition, *states), and its body maps (trip, condition, *states) to
    (condition, *states, *rows).
    """

    def _counter(self, trip: int) -> Tensor:
        declared = subgraphs(self.shell)[0].input[0].type.tensor_type.shape
        return torch.full([1] * len(declared.dim), trip)

    def first_inputs(self, operands: Sequence[Any]) -> list[Any]:
        declared = subgraphs(self.shell)[0].input[1].type.tensor_type.shape
        goes_on = torch.full([1] * len(declared.dim), operands[1] is None or bool(operands[1]))
        return [self._counter(0), goes_on, *operands[2:]]

    def next_inputs(self, operands: Sequence[Any], trip: int, outputs: Sequence[Any]) -> list[Any]:
        return [self._counter(trip), *outputs[: self.count - 1], *operands[self.count :]]

    def drive(self, operands: Sequence[Any], steps: Sequence[Step]) -> Iterator[list[Any]]:
        inputs = self.first_inputs(operands)
        for trip in itertools.count() if operands[0] is None else range(int(operands[0])):
            if not inputs[1]:
                return
            yield (outputs := steps[0](inputs))
            inputs = self.next_inputs(operands, trip + 1, outputs)

    def collect(self, operands: Sequence[Any], trips: Iterable[list[Any]]) -> list[Any]:
        states, stacks = self._stacked(trips, operands[2 : self.count], 1)
        return [*states, *stacks]


class Scan(OnnxControl):
    """The node takes (*states, *sequences), and its body maps (*states, *rows) to (*states, *rows)."""

    def __init__(self, node: onnx.NodeProto) -> None:
        super().__init__(node)
        given = {entry.name: helper.get_attribute_value(entry) for entry in self.shell.attribute}
        self.states = self.count - given["num_scan_inputs"]

        def axes(side: str, count: int) -> list[tuple[int, int]]:
            parts = (given.get(f"scan_{side}_{part}", [0] * count) for part in ("axes", "directions"))
            return list(zip(*parts, strict=True))

        # The axis of each sequence, and whether it goes backwards.
        self.inputs = axes("input", self.count - self.states)
        self.outputs = axes("output", len(given["body"].output) - self.states)

    def _sequences(self, operands: Sequence[Any]) -> Iterator[tuple[Tensor, tuple[int, int]]]:
        return zip(operands[self.states : self.count], self.inputs, strict=True)

    def first_inputs(self, operands: Sequence[Any]) -> list[Any]:
        return self.next_inputs(operands, 0, operands)

    def next_inputs(self, operands: Sequence[Any], trip: int, outputs: Sequence[Any]) -> list[Any]:
        rows = [x.select(axis, ~trip if back else trip) for x, (axis, back) in self._sequences(operands)]
        return [*outputs[: self.states], *rows, *operands[self.count :]]

    def drive(self, operands: Sequence[Any], steps: Sequence[Step]) -> Iterator[list[Any]]:
        length, *others = {x.shape[axis] for x, (axis, _) in self._sequences(operands)}
        if others:
            raise InputError(f"The Scan node {self.name!r} got sequences of different lengths.")
        outputs = list(operands)
        for trip in range(length):
            yield (outputs := steps[0](self.next_inputs(operands, trip, outputs)))

    def collect(self, operands: Sequence[Any], trips: Iterable[list[Any]]) -> list[Any]:
        states, stacks = self._stacked(trips, operands[: self.states], 0)
        pairs = zip(stacks, self.outputs, strict=True)
        return [*states, *((x.flip(0) if back else x).movedim(0, axis) for x, (axis, back) in pairs)]


CONTROLS: dict[str, type[OnnxControl]] = {"If": If, "Loop": Loop, "Scan": Scan}
