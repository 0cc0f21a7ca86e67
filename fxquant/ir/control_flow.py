"""Branches and loops. Their bodies lie in the program's one graph, so every pass sees their layers.

    operands = Operands(*inputs, *captured)     all that the bodies read from outside, but for constants
    entry    = Entry(operands)                  for each body: its inputs, as a list
    ...                                         the body's calls, which are those that follow from its entry
    results  = Control(operands, [entry, ...], [outputs, ...])

A run of the program calls a body when its `Control` does. Calibration instead goes through the graph once, node by
node, and there the value of a body's node is `Trips`: what it is each time that the body runs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from fxquant.ir.dataflow import reach
from fxquant.ir.onnx_ops import Foreign

Step = Callable[[list[Any]], list[Any]]  # a body, from its inputs to its outputs


class Operands(Foreign):
    def __init__(self, control: Control) -> None:
        super().__init__(f"{control.__name__}_operands")
        self.control = control

    def __repr__(self) -> str:
        return repr(self.control)

    def __call__(self, *operands: object) -> list[object]:
        return list(operands)


class Entry(Foreign):
    # Inputs on which the body runs, whether or not the model's example reaches it. They may be the user's data.
    example: list[Any] | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"example": None}

    def __call__(self, operands: object) -> list[object]:
        raise TypeError("A body gets its inputs from its Control.")


class Control(Foreign):
    repeats = True  # a body may run more than once

    def __call__(self, operands: Sequence[Any], *steps: Step) -> list[Any]:
        return self.collect(operands, self.drive(operands, steps))

    def drive(self, operands: Sequence[Any], steps: Sequence[Step]) -> Iterator[list[Any]]:
        """Runs the bodies, and gives the outputs of each trip."""
        raise NotImplementedError

    def collect(self, operands: Sequence[Any], trips: Iterable[list[Any]]) -> list[Any]:
        """The results, from the outputs of each trip."""
        raise NotImplementedError


class Body(NamedTuple):
    entry: fx.Node
    setup: list[fx.Node]  # the calls on constants, which a loop makes only once
    calls: list[fx.Node]  # the others, without those of nested bodies
    outputs: list[fx.Node]
    repeats: bool


class Trips(NamedTuple):
    """In a nested body, each of the `values` is `Trips` again."""

    values: list[Any]


def is_control(node: fx.Node) -> bool:
    return isinstance(node.target, Control)


def sources(node: fx.Node) -> list[fx.Node]:
    """The nodes that a node reads at its own level."""
    if isinstance(node.target, Entry):
        return []
    return node.all_input_nodes[:1] if is_control(node) else node.all_input_nodes


def own_calls(wanted: Iterable[fx.Node]) -> list[fx.Node]:
    """The calls at their own level that some values need, in order."""
    wanted = list(wanted)
    calls = (node for node in {*wanted, *reach(wanted, sources)} if node.op.startswith("call_"))
    return sorted(node for node in calls if not isinstance(node.target, Entry))


def bodies_of(control: fx.Node) -> list[Body]:
    args: Any = control.args
    assert isinstance(control.target, Control)
    bodies, repeats = [], control.target.repeats
    for entry, outputs in zip(args[1], args[2], strict=True):
        calls, varying = own_calls(outputs), {entry}
        for node in calls:  # a foreign call may draw numbers
            if not repeats or isinstance(node.target, Foreign) or varying & {*sources(node)}:
                varying.add(node)
        setup = [node for node in calls if node not in varying]
        bodies.append(Body(entry, setup, [node for node in calls if node in varying], list(outputs), repeats))
    return bodies


def all_bodies(graph: fx.Graph) -> list[Body]:
    return [body for node in graph.nodes if is_control(node) for body in bodies_of(node)]


def outermost(graph: fx.Graph, nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """The calls to make in order to reach `nodes`: a branch or a loop stands for those inside it."""
    nodes = list(nodes)
    controls = list(filter(is_control, graph.nodes)) if nodes else []
    inner = {node for x in controls for body in bodies_of(x) for node in (*body.setup, *body.calls)}
    return [node for node in (*nodes, *controls) if node not in inner]


def trip_of(values: Mapping[fx.Node, object], nodes: Iterable[fx.Node], index: int) -> dict[fx.Node, Any]:
    """Those of `nodes` that have values, as they are on one trip."""
    known = ((node, values[node]) for node in nodes if node in values)
    return {node: x.values[index] if isinstance(x, Trips) else x for node, x in known}


def joined(value: Any) -> Any:
    """For statistics: all trips' tensors as one, which is empty if there were none. Any other value stays as it is."""
    if not isinstance(value, Trips):
        return value
    parts = [torch.atleast_2d(part) for part in map(joined, value.values) if part.numel()]
    if len(parts) < 2:
        return parts[0] if parts else torch.empty(0)
    sizes = list(zip(*(part.shape for part in parts), strict=True))
    axis = next((axis for axis, own in enumerate(sizes) if len(set(own)) > 1), 0)

    def padded(x: Tensor) -> Tensor:  # only where several sizes change from trip to trip
        gaps = [0 if index == axis else max(own) - x.shape[index] for index, own in enumerate(sizes)]
        return functional.pad(x, [width for gap in reversed(gaps) for width in (0, gap)]) if any(gaps) else x

    return torch.cat(list(map(padded, parts)), axis)


def nested_module(graph: fx.Graph, attributes: Mapping[str, Tensor | nn.Module]) -> fx.GraphModule:
    """A module in which each body is a module of its own, whose arguments are its constants and then its inputs."""
    root = dict(attributes)

    def copy(into: fx.Graph, calls: Iterable[fx.Node], copies: dict[fx.Node, fx.Node]) -> None:
        for node in (node for node in calls if node not in copies):
            if is_control(node):
                steps = [step(into, body, copies) for body in bodies_of(node)]
                copies[node] = into.create_node(node.op, node.target, (copies[sources(node)[0]], *steps))
            else:
                copies[node] = into.node_copy(node, copies.__getitem__)

    def step(into: fx.Graph, body: Body, copies: dict[fx.Node, fx.Node]) -> fx.Node:
        copy(into, body.setup, copies)
        read = reach(body.outputs, lambda node: node.all_input_nodes, lambda node: node is body.entry)
        constants = [*sorted({n for n in (*body.outputs, *read) if n.op == "get_attr"}), *body.setup]
        inner, name = fx.Graph(), f"{body.entry.name}_body"
        own = {node: inner.placeholder(node.name) for node in (*constants, body.entry)}
        copy(inner, body.calls, own)
        inner.output([own[node] for node in body.outputs])
        root[name] = fx.GraphModule(root, inner)
        return into.call_function(functools.partial, (into.get_attr(name), *map(copies.get, constants)))

    nested, (output,) = fx.Graph(), graph.find_nodes(op="output")
    given = [*graph.find_nodes(op="placeholder"), *graph.find_nodes(op="get_attr")]
    copy(nested, [*given, *own_calls(output.all_input_nodes), output], {})
    return fx.GraphModule(root, nested)
