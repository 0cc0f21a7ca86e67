"""Runs a program node by node, without generating code."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import Argument

from fxquant.ir.control_flow import (
    Body,
    Control,
    Entry,
    Step,
    Trips,
    bodies_of,
    is_control,
    outermost,
    own_calls,
    trip_of,
)
from fxquant.ir.dataflow import reach
from fxquant.ir.ops import REFERENCE, aten
from fxquant.ir.pooling import max_pool
from fxquant.ir.program import Program
from fxquant.numerics import products
from fxquant.runs.transfers import on_device

Values = dict[fx.Node, Any]
# It gets a node, its value and the live values, and returns the value to go on with.
Visit = Callable[[fx.Node, Any, Values], object]


def last_uses(nodes: Sequence[fx.Node], kept: Collection[fx.Node] = ()) -> dict[fx.Node, list[fx.Node]]:
    """For each of `nodes`, the values that none of the later ones reads, except those to be `kept`."""
    last = {source: node for node in nodes for source in node.all_input_nodes}
    dying: dict[fx.Node, list[fx.Node]] = {node: [] for node in nodes}
    for source, node in last.items():
        if source not in kept:
            dying[node].append(source)
    return dying


def calls_needed_for(program: Program, wanted: Iterable[fx.Node]) -> list[fx.Node]:
    wanted = list(wanted)
    needed = {*wanted, *reach(wanted, lambda node: node.all_input_nodes)}
    return [node for node in program.graph.nodes if node in needed and node.op.startswith("call_")]


class Interpreter:
    """Weights move to `device` as they are read, and autograd sees through our operators.

    Subclasses change what is computed, in `load_weight` and `evaluate`.
    """

    def __init__(self, program: Program, device: torch.device | None = None) -> None:
        super().__init__()
        self.program, self.device = program, device or program.device

    def load_weight(self, node: fx.Node) -> Tensor:
        return on_device(self.program.weight(node), self.device)

    def stored_as(self, node: fx.Node) -> list[Tensor]:
        """The tensors that `load_weight` reads."""
        return [self.program.weight(node)]

    def load_weights(self, calls: Iterable[fx.Node]) -> Values:
        """All that `calls` read, for running them more than once."""
        sources = {source for call in calls for source in call.all_input_nodes}
        return {node: self.load_weight(node) for node in sources if self.program.constant(node) is not None}

    def load(self, argument: object, values: Values) -> Any:
        """What an argument stands for, at any depth. Weights that `values` lacks are loaded."""

        def load_one(item: Argument) -> Any:
            if not isinstance(item, fx.Node):
                return self.device if isinstance(item, torch.device) else item
            if item in values:
                return values[item]
            is_weight = self.program.constant(item) is not None
            return self.load_weight(item) if is_weight else self.program.modules[str(item.target)]

        return fx.node.map_aggregate(argument, load_one)  # type: ignore[type-var]

    def evaluate(self, node: fx.Node, values: Values) -> Any:
        """The value of one call, given the values of its inputs."""
        args, kwargs = self.load((node.args, node.kwargs), values)
        if isinstance(node.target, str):
            return self.program.modules[node.target](*args)
        if node.target is aten.linear.default:
            return products.linear(*args, **kwargs)
        if node.target is aten.max_pool2d.default:
            return max_pool(*args, **kwargs)
        return REFERENCE.get(node.target, node.target)(*args, **kwargs)

    def value_of(self, node: fx.Node, values: Values, visit: Visit | None = None) -> Any:
        """`evaluate`, with control flow: see `control_flow`. `visit` is for the calls of the bodies that it runs."""
        own = node.all_input_nodes[:1] if is_control(node) else node.all_input_nodes
        if trips := next((x for x in map(values.get, own) if isinstance(x, Trips)), None):
            each = (trip_of(values, node.all_input_nodes, index) for index in range(len(trips.values)))
            return Trips([self.value_of(node, trip) for trip in each])
        if isinstance(node.target, Entry):
            return Interpreter(self.program, self.device).trips_into(node, values[own[0]])
        if not isinstance(node.target, Control):
            return self.evaluate(node, values)
        operands, bodies = values[own[0]], bodies_of(node)
        if bodies[0].entry not in values:
            return node.target(operands, *(self.step(body, visit) for body in bodies))
        outputs = (
            list(self.load(body.outputs, trip_of(values, body.outputs, index)))
            for body in bodies
            for index in range(len(values[body.entry].values))
        )
        return node.target.collect(operands, outputs)

    def step(self, body: Body, visit: Visit | None = None) -> Step:
        dying = last_uses(body.calls, set(body.outputs))

        @functools.cache
        def constants() -> Values:
            values = self.load_weights(body.calls) if body.repeats else {}
            self.run_calls(body.setup, values, dict.fromkeys(body.setup, ()), visit)
            return values

        def run(inputs: list[Any]) -> list[Any]:
            values = constants() | {body.entry: inputs}
            self.run_calls(body.calls, values, dying, visit)
            return list(self.load(body.outputs, values))

        return run

    def trips_into(self, entry: fx.Node, operands: list[Any]) -> Trips:
        """A body's inputs each time that it runs. Only a loop's body must be run to find them."""
        control, found = next(filter(is_control, entry.users)), Trips([])

        def noting(body: Body) -> Step:
            step = self.step(body)

            def run(inputs: list[Any]) -> list[Any]:
                found.values.extend([inputs] if body.entry is entry else [])
                return step(inputs) if body.repeats else []

            return run

        assert isinstance(control.target, Control)
        collections.deque(control.target.drive(operands, list(map(noting, bodies_of(control)))), maxlen=0)
        return found

    def run_calls(
        self,
        calls: Sequence[fx.Node],
        values: Values,
        dying: Mapping[fx.Node, Sequence[fx.Node]],
        visit: Visit | None = None,
    ) -> None:
        """Adds each call's value to `values`, and drops those that `dying` lists for it."""
        for node in calls:
            values[node] = self.value_of(node, values, visit)
            if visit is not None:
                values[node] = visit(node, values[node], values)
            for source in dying[node]:
                values.pop(source, None)

    def run(
        self,
        inputs: Sequence[Tensor],
        wanted: Sequence[Argument] | None = None,
        visit: Visit | None = None,
        *,
        through: Iterable[fx.Node] = (),
    ) -> list[Any]:
        """The values of `wanted`, by default the outputs. Only what they and the nodes in `through` need is run."""
        wanted = self.program.outputs if wanted is None else list(wanted)
        kept: list[fx.Node] = []
        fx.node.map_arg(wanted, kept.append)
        values: Values = {}
        for node, tensor in zip(self.program.placeholders, inputs, strict=True):
            values[node] = tensor.to(self.device)
            if visit is not None:
                values[node] = visit(node, values[node], values)
        calls = own_calls([*kept, *outermost(self.program.graph, through)])
        self.run_calls(calls, values, last_uses(calls, set(kept)), visit)
        return list(self.load(wanted, values))


def run_program(program: Program, inputs: Sequence[Tensor], device: torch.device | None = None) -> list[Any]:
    return Interpreter(program, device).run(inputs)


def relative_error(actual: Sequence[object], expected: Sequence[object]) -> float:
    """The largest relative L2 distance between paired outputs; infinite where they are not comparable."""
    if len(actual) != len(expected):
        return float("inf")
    worst = 0.0
    for got, want in zip(actual, expected, strict=True):
        if not isinstance(want, Tensor):
            worst = max(worst, 0.0 if got == want else float("inf"))
            continue
        if not isinstance(got, Tensor) or got.shape != want.shape:
            return float("inf")
        got, want = got.detach().cpu().double(), want.detach().cpu().double()
        error = (got - want).norm() / want.norm().clamp(min=1e-30)
        if not error.isfinite():
            finite = want.isfinite()
            if not torch.equal(got.isfinite(), finite):
                return float("inf")
            error = (got - want)[finite].norm() / want[finite].norm().clamp(min=1e-30)
        worst = max(worst, float(error))
    return worst
