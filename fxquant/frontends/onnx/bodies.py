"""Imports an If, a Loop or a Scan with its subgraphs, as `ir.control_flow` lays them out.

A body has probes of its own: two sets of inputs on which ONNX Runtime runs it. So a branch that the model's probes do
not take is typed, and checked, like any other.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import onnx
import torch
from onnx import helper
from torch import Tensor, fx

from fxquant.errors import first_line
from fxquant.frontends.onnx.builder import Declined, Dims, Number, Operand, require
from fxquant.frontends.onnx.controls import CONTROLS, If, Loop, Scan
from fxquant.frontends.onnx.loading import DTYPES, captured, held_tensors, subgraphs
from fxquant.frontends.onnx.runtime import Runner, to_arrays, to_tensors
from fxquant.ir.control_flow import Control, Entry, Operands, own_calls
from fxquant.ir.dataflow import reach, value_inputs
from fxquant.ir.interpreter import Interpreter, Values, last_uses
from fxquant.ir.onnx_ops import Foreign
from fxquant.ir.types import abstract

if TYPE_CHECKING:
    from fxquant.frontends.onnx.importer import Importer

_MOST_TRIED = 64  # sets of operands, for one body


class _Trip(NamedTuple):
    inputs: list[Any]
    outputs: list[Any]  # by ONNX Runtime


def import_control(importer: Importer, node: onnx.NodeProto) -> list[Operand]:
    condition = importer.values.get(node.input[0])
    if node.op_type == "If" and condition and condition.constant is not None:
        return importer.import_graph(subgraphs(node)[If(node).branch(condition.constant)], {})
    require(_has_weights(importer, node), "no weights in its subgraphs")
    return _ControlImport(importer, node).results()


def _is_constant(value: Operand) -> bool:
    """Whether it follows from weights alone. Bodies read those directly, so that they stay weights."""
    if value.node is None:
        return value.constant is not None
    sources = [value.node, *reach([value.node], lambda node: node.all_input_nodes)]
    return not any(node.op == "placeholder" or isinstance(node.target, Foreign) for node in sources)


def _has_weights(importer: Importer, node: onnx.NodeProto) -> bool:
    outer = (importer.values[name] for name in captured(node) if name in importer.values)
    matrices = [(DTYPES.get(tensor.data_type), len(tensor.dims)) for tensor in held_tensors([node])]
    matrices += [(x.dtype, x.rank) for x in outer if _is_constant(x)]
    return any(dtype and dtype.is_floating_point and rank > 1 for dtype, rank in matrices)


def _fixed(dims: Dims) -> Dims:
    return [size if isinstance(size, int) else None for size in dims]


def _empty_stack(x: Operand) -> Tensor:
    if not x.is_tensor:
        return torch.zeros(0)
    return torch.zeros([0, *(size if isinstance(size, int) else 0 for size in x.dims)], dtype=x.dtype)


def _sizes(values: Sequence[object]) -> list[int]:
    return [size for x in values if isinstance(x, Tensor) for size in x.shape]


def _ranks(values: Sequence[object]) -> list[int | None]:
    return [x.dim() if isinstance(x, Tensor) else None for x in values]


class _ControlImport:
    def __init__(self, importer: Importer, node: onnx.NodeProto) -> None:
        self.importer, self.node, self.b = importer, node, importer.builder
        self.control, self.scope = CONTROLS[node.op_type](node), self.b.scope
        read = {name: importer.values[name] for name in captured(node) if name in importer.values}
        self.constants = {name: x for name, x in read.items() if _is_constant(x)}
        self.captured = {name: x for name, x in read.items() if name not in self.constants}
        self.given = [
            *(importer.values[name] if name else None for name in node.input),
            *self.captured.values(),
        ]
        self.samples = [[x and x.samples[probe] for x in self.given] for probe in self.b.probes]
        self.operands = self._add(Operands(self.control), self.samples, *self.given)
        self.other_starts = importer.other_starts
        self.b.has_unprobed_size = True  # other trips and other branches have other sizes

    def _add(
        self, target: Operands | Entry | Control, samples: Sequence[list[Any]], *args: object
    ) -> fx.Node:
        target.samples, self.b.scope = [abstract(values) for values in samples], self.scope
        return self.b.add_node(target, *args)

    def _part(self, call: fx.Node, index: int, samples: Sequence[list[Any]], dims: Dims | None) -> Operand:
        node = self.b.add_node(operator.getitem, call, index)
        return self.b.result(node, [values[index] for values in samples], [], dims)

    def results(self) -> list[Operand]:
        entries, outputs = zip(*map(self._body, subgraphs(self.node)), strict=True)
        self.control.empties = list(map(_empty_stack, outputs[0]))
        call = self._add(self.control, [], self.operands, entries, outputs)
        interpreter = Interpreter(self.b.program)
        samples = [interpreter.value_of(call, {self.operands: operands}) for operands in self.samples]
        self.control.samples = [abstract(values) for values in samples]
        is_loose = self._sizes_follow_data(outputs)
        results: list[Operand] = []
        for index, forms in enumerate(zip(*outputs, strict=True)):
            if isinstance(self.control, Loop) and not index:
                continue
            result = self._part(call, len(results), samples, self._dims(index, forms))
            result = self.b.loosened(result) if is_loose else result
            result.follows_data, result.type = True, forms[0].type
            result.rank_varies = any(x.rank_varies or x.rank != forms[0].rank for x in forms)
            results.append(result)
        return results

    def _dims(self, index: int, forms: Sequence[Operand]) -> Dims | None:
        """The sizes of a result that both branches fix alike."""
        if not isinstance(self.control, If) or forms[0].rank != forms[1].rank:
            return None
        return [a if a == b else None for a, b in zip(*(_fixed(x.dims) for x in forms), strict=True)]

    def _sizes_follow_data(self, outputs: Sequence[Sequence[Operand]]) -> bool:
        """Whether rounding a layer's weights could change them."""
        deciding = [] if isinstance(self.control, Scan) else self.given[: 1 + isinstance(self.control, Loop)]
        if isinstance(self.control, Loop) and outputs[0][0] is not self.condition:
            deciding.append(outputs[0][0])
        nodes = reach([x.node for x in deciding if x and x.node], value_inputs)
        weights = (weight for weight in map(self.b.program.constant, nodes) if weight is not None)
        return (
            any(x.shape_follows_data for x in itertools.chain(filter(None, self.given), *outputs))
            or any(isinstance(node.target, Foreign) for node in nodes)
            or any(weight.is_floating_point() for weight in weights)
        )

    def _body(self, graph: onnx.GraphProto) -> tuple[fx.Node, list[Operand]]:
        runner = self._runner(graph)
        trips = self._probes(graph, runner)
        samples, start = [trip.inputs for trip in trips], Entry(f"onnx_{self.node.op_type}_entry")
        entry, start.example = self._add(start, samples, self.operands), samples[-1]
        values = {}
        for index, (name, outer) in enumerate(self._inputs(graph)):
            is_captured = index >= len(graph.input)
            value = self._part(entry, index, samples, _fixed(outer.dims) if outer and is_captured else None)
            value.follows_data = True
            values[name] = self._like(value, outer, is_captured) if outer else value
        self.condition = next(itertools.islice(values.values(), 1, None), None)

        def other_starts() -> Iterator[Values]:
            return ({entry: trip.inputs} for trip in self._trips(graph, runner))

        outputs = self.importer.import_graph(graph, values, other_starts)
        self.importer.compare(outputs, [trip.outputs for trip in trips])
        return entry, outputs

    def _inputs(self, graph: onnx.GraphProto) -> list[tuple[str, Operand | None]]:
        """The names of a body's inputs, each with the outer value that it stands for or starts as."""
        own = self.given[: len(graph.input)]
        own[:2] = [None, None] if isinstance(self.control, Loop) else own[:2]
        return [*zip((entry.name for entry in graph.input), own, strict=True), *self.captured.items()]

    def _like(self, value: Operand, outer: Operand, is_captured: bool) -> Operand:
        """The inner value, with what is known of the outer one."""
        value.type, value.rank_varies = outer.type, outer.rank_varies
        if is_captured and outer.items:
            items = [
                dataclasses.replace(own, is_natural=size.is_natural, follows_data=size.follows_data)
                if isinstance(size, Number)
                else size
                for own, size in zip(self.b.numbers(value), outer.items, strict=True)
            ]
            return self.b.from_items(items, outer.dims, outer.dtype)
        value.follows_data = outer.follows_data or not is_captured
        return self.b.loosened(value) if outer.shape_follows_data else value

    def _runner(self, graph: onnx.GraphProto) -> Runner:
        """It takes the body's inputs, and then the constants that it reads from outside."""
        keeper, inputs = self.importer.keeper, [*self._inputs(graph), *self.constants.items()]
        types = [outer.onnx_type() if outer else graph.input[i].type for i, (_, outer) in enumerate(inputs)]
        literals = [keeper.literals[name] for name in captured(self.node) if name in keeper.literals]
        whole = helper.make_graph(
            [*literals, *graph.node],
            "body",
            [helper.make_value_info(name, kind) for (name, _), kind in zip(inputs, types, strict=True)],
            [onnx.ValueInfoProto(name=entry.name) for entry in graph.output],
            graph.initializer,
        )
        for entry in whole.input:
            if entry.type.HasField("tensor_type"):
                entry.type.tensor_type.ClearField("shape")
        model = self.importer.source.model
        return Runner(helper.make_model(whole, opset_imports=model.opset_import, ir_version=model.ir_version))

    def _other_operands(self) -> Iterator[list[Any]]:
        """What the node gets from other inputs of the graph that it lies in."""
        calls, interpreter = own_calls([self.operands]), Interpreter(self.b.program)
        for values in itertools.islice(self.other_starts(), _MOST_TRIED):
            try:
                interpreter.run_calls(calls, values, last_uses(calls))
            except Exception:  # those inputs do not suit the graph
                continue
            yield values[self.operands]

    def _trips(self, graph: onnx.GraphProto, runner: Runner) -> Iterator[_Trip]:
        """Runs of the body that work. A loop's are first and second trips in turn, as a state may grow."""
        names = [*(name for name, _ in self._inputs(graph)), *self.constants]
        constants = [x.samples[0] for x in self.constants.values()]

        def run(inputs: list[Any]) -> _Trip:
            arrays = dict(zip(names, to_arrays([*inputs, *constants]), strict=True))
            return _Trip(inputs, to_tensors(runner.run(arrays)))

        for index, operands in enumerate(itertools.chain(self.samples, self._other_operands())):
            try:
                trip = run(self.control.first_inputs(operands))
            except Exception as error:
                self.error = first_line(error)
                continue
            if self.control.repeats and index % 2:
                with contextlib.suppress(Exception):  # there need be no second trip
                    trip = run(self.control.next_inputs(operands, 1, trip.outputs))
            yield trip

    def _probes(self, graph: onnx.GraphProto, runner: Runner) -> Sequence[_Trip]:
        """The two runs that differ in the most sizes, so that as few as can be look fixed."""
        varying = sum(isinstance(size, Number) for x in self.captured.values() for size in x.dims)
        found, best, most = list[_Trip](), list[_Trip](), -1
        for trip in self._trips(graph, runner):
            found.append(trip)
            for other in (
                x for x in found if _ranks([*x.inputs, *x.outputs]) == _ranks([*trip.inputs, *trip.outputs])
            ):
                count = sum(map(operator.ne, _sizes(other.inputs), _sizes(trip.inputs)))
                if count > most or (count == most and len(found) == 2 and other is not trip):
                    best, most = [other, trip], count
            if len(found) > 1 and most >= varying:
                break
        if not best:
            raise Declined(f"a subgraph that ran on none of the inputs that were tried ({self.error})")
        return best
