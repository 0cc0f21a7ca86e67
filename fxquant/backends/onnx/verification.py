"""Checks a written file against the frozen graph: step by step, and then as a whole.

At each layer and each quantizer the graph goes on from the file's value. So a code that falls the other way
does not spread, and the tolerance of a step is that of one layer however deep the model is. Each body of a branch
or a loop is also checked so on its own, whether or not the example reaches it.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxquant.backends.exports.verification import (
    MARGIN,
    Check,
    Exact,
    failed_check,
    roundoff,
    run_graph,
    tolerance,
)
from fxquant.backends.onnx import samples
from fxquant.backends.onnx.activations import UNSIGNED_SHIFT
from fxquant.backends.onnx.builder import UINT8
from fxquant.backends.onnx.convert import BodyTrail, Names, Trail
from fxquant.backends.onnx.files import nbytes
from fxquant.backends.onnx.fusions import is_static
from fxquant.backends.onnx.input_rounding import InputRounding
from fxquant.backends.onnx.integer_edges import Edge
from fxquant.backends.onnx.interface import input_names
from fxquant.backends.onnx.lockstep import CONSUMER, Lockstep, is_drawn
from fxquant.backends.onnx.pieces import Pieces, Shown, open_session, subgraph_model, to_tensor, to_value
from fxquant.backends.onnx.translation import widened_types
from fxquant.errors import ExportError, first_line
from fxquant.ir import ops
from fxquant.ir.control_flow import Body, all_bodies, is_control, own_calls
from fxquant.ir.dataflow import CLAMPS, LAYOUT_OPS, reach, value_users
from fxquant.ir.interpreter import Values, relative_error
from fxquant.ir.layers import kind_of, takes_activations
from fxquant.ir.program import Program
from fxquant.ir.types import infer_types, is_float, is_tensor, samples_of

WHOLE_BYTES = 1 << 28  # a larger file is run in pieces only
_DYNAMIC = (ops.fake_quantize, ops.cache_encode)
_FUSED_ACROSS = {*CLAMPS, *LAYOUT_OPS}  # the optimizer moves a quantizer up through these
_CHAOTIC = 0.25  # results that float32's rounding alone moves this far cannot be checked


class Distance(NamedTuple):
    error: float  # the relative L2 distance of a file's results from the frozen graph's
    explained: float  # how far the rounding of a correct runtime can move them


@torch.no_grad()
def verify(
    program: Program,
    trail: Trail,
    outline: onnx.ModelProto,
    path: Path,
    *,
    is_portable: bool,
    is_fixed: bool = False,
) -> Distance | None:
    """None if the file's results are random. Raises if the file is wrong.

    A file that `is_portable` is meant for other runtimes, so ONNX Runtime runs it with its optimizer off.
    One that `is_fixed` takes only the sizes of the example.
    """
    program = program.copy()
    infer_types(program)
    file = _File(outline, trail.values, trail.roundings, path, is_portable, trail.edges)
    for body in all_bodies(program.graph):
        _check_body(program, body, trail.bodies[body.entry.name], file)
    checker = _FileChecker(program, file)
    errors = [
        checker.check(*call, is_first=not index)
        for index, call in enumerate(checker.calls(is_fixed=is_fixed))
    ]
    return None if program.metadata.is_random else errors[0]


def _is_stop(node: fx.Node) -> bool:
    """Whether the file is asked for this value. None lies within what ONNX Runtime makes one integer kernel."""
    if node.target is ops.quantize or is_drawn(node):
        return True
    if not is_float(node):
        return False
    readers = reach([node], value_users, lambda step: step.target not in _FUSED_ACROSS)
    is_fused = (
        takes_activations(node) and is_static(node.args[0]) and any(r.target is ops.quantize for r in readers)
    )
    is_layer = kind_of(node) is not None and not is_fused
    if is_layer or any(map(is_control, node.all_input_nodes)):
        return True
    return any(user.target in _DYNAMIC and user.args[0] is node for user in node.users)


def _size(node: fx.Node, probe: int = 0) -> int:
    shape, dtype = samples_of(node)[probe]
    return math.prod(shape) * dtype.itemsize


@contextlib.contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        problem = f"{CONSUMER} cannot run it ({first_line(error)})"
        raise failed_check(problem, "Pass verify=False to write it for another runtime") from error


class _File(NamedTuple):
    """The file, or one of its subgraphs as a model, with the names that it has for the program's values."""

    outline: onnx.ModelProto
    names: Names
    roundings: Mapping[str, InputRounding]
    path: Path
    is_portable: bool
    edges: Mapping[str, Edge]

    def decoded(self, name: str, value: Tensor) -> Tensor:
        return self.edges[name].decode(value) if name in self.edges else value


class _Steps:
    """Checks one graph step by step, as far as its `ends`. `outputs` has those of them that are compared."""

    def __init__(
        self, program: Program, file: _File, ends: list[fx.Node], outputs: dict[str, fx.Node]
    ) -> None:
        self.program, self.ends, self.outputs, self.roundings = program, ends, outputs, file.roundings
        self.file, outline, names = file, file.outline, file.names
        stops = {node: names[node.name] for node in own_calls(ends) if node.name in names and _is_stop(node)}
        self.shown = {name: Shown(dtype, _size(node)) for node, (name, dtype) in stops.items()}
        for entry in (entry for entry in outline.graph.output if entry.name in outputs):
            self.shown[entry.name] = Shown(entry.type.tensor_type.elem_type, 0)
        self.pieces = Pieces(outline, file.path.parent, self.shown, optimizes=not file.is_portable)
        self.stops = {node: name for node, (name, _) in stops.items() if name in self.pieces.shown}

    def check(self, start: Values, feed: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the file's results."""
        program, shown, pieces = self.program, dict[str, Tensor](), self.pieces.run(feed)

        def theirs(name: str) -> Tensor:
            with _running():
                while name not in shown:
                    shown.update(next(pieces))
            return shown[name].to(program.device)

        steps = Lockstep(program, start, self.ends, self.roundings)
        readers = {name: node for node, name in self.stops.items()}
        for node in steps.calls:
            steps.compute(node)
            if name := self.stops.get(node):
                steps.follow(node, theirs(name))
                if readers[name] is node and name not in self.outputs:
                    del shown[name]
            steps.release(node)
        results = {name: self.file.decoded(name, theirs(name)) for name in self.outputs}
        for name, node in self.outputs.items():
            steps.require_output(node, results[name], name)
        return results


def _check_body(program: Program, body: Body, trail: BodyTrail, file: _File) -> None:
    inputs = samples.body_inputs(program, body)
    part, feed = subgraph_model(file.outline, trail.graph, dict(zip(trail.inputs, inputs, strict=True)))
    outputs = {
        e.name: node for e, node in zip(part.graph.output, body.outputs, strict=True) if is_tensor(node)
    }
    steps = _Steps(program, file._replace(outline=part, names=trail.values), body.outputs, outputs)
    steps.check({body.entry: inputs}, feed)


class _FileChecker:
    def __init__(self, program: Program, file: _File) -> None:
        outline, _, self.roundings, path, is_portable, self.edges = file
        self.program, self.run = program, run_graph(program)
        self.input_types = {e.name: e.type.tensor_type.elem_type for e in outline.graph.input}
        # A quantized cache is checked where the same step reads it back.
        self.outputs = {}
        for index, (node, entry) in enumerate(zip(program.outputs, outline.graph.output, strict=True)):
            is_compared = is_float(node) or (is_tensor(node) and index < len(program.results))
            if is_compared and entry.name not in self.input_types:
                self.outputs[entry.name] = index
        compared = {name: program.outputs[index] for name, index in self.outputs.items()}
        self.steps = _Steps(program, file, program.output_node.all_input_nodes, compared)
        self.is_small = sum(map(nbytes, outline.graph.initializer)) <= WHOLE_BYTES
        has_arrays = all(self.steps.shown[name].dtype != onnx.TensorProto.BFLOAT16 for name in self.outputs)
        with _running():
            self.whole = (
                open_session(path, path.parent) if self.is_small and has_arrays and not is_portable else None
            )

    def calls(self, *, is_fixed: bool) -> Iterator[tuple[list[Tensor], list[Any]]]:
        """Inputs, each with the frozen graph's outputs."""
        program = self.program
        try:
            inputs = samples.first_inputs(program)
            calls = samples.decoder_steps(program, inputs) if program.signature.is_causal_lm else [inputs]
            known = [(call, self._outputs(call)) for call in calls]
        except Exception as error:
            raise ExportError(
                f"The export cannot be checked, as the model fails on made-up inputs ({first_line(error)}). "
                "Pass example_inputs, or verify=False."
            ) from error
        first, second = program.signature.probes[:2]
        is_cheap = self.is_small and sum(_size(node, 1) for node in self.steps.stops) <= WHOLE_BYTES
        if is_cheap and first != second and not (is_fixed or program.signature.is_causal_lm):
            # Repeated values need not suit the model, and only the plain attention refuses sizes that do not fit.
            with contextlib.suppress(Exception), sdpa_kernel(SDPBackend.MATH):
                other = samples.at_second_probe(program, inputs)
                known.append((other, self._outputs(other)))
        yield from known

    def _outputs(self, inputs: Sequence[Tensor]) -> list[Any]:
        with Exact(self.program.scratch):
            return self.run([x.to(self.program.device) for x in inputs])

    def _feed(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        feed = {}
        for name, x in zip(input_names(self.program.signature), inputs, strict=True):
            if name is None:
                continue
            if name in self.edges:
                feed[name] = self.edges[name].encode(x)
            elif self.input_types[name] == UINT8 and x.dtype is torch.int8:
                feed[name] = x.view(torch.uint8) ^ UNSIGNED_SHIFT
            else:
                feed[name] = x.float() if self.input_types[name] == onnx.TensorProto.FLOAT else x
        return feed

    def check(self, inputs: list[Tensor], outputs: list[Any], *, is_first: bool) -> Distance:
        feed = self._feed(inputs)
        start = {n: x.to(self.program.device) for n, x in zip(self.program.placeholders, inputs, strict=True)}
        stepwise = self.steps.check(start, feed)
        names = [name for name, index in self.outputs.items() if outputs[index].is_floating_point()]
        actual = [stepwise[name] for name in names]
        if self.whole is not None:
            with _running():
                values = {name: to_value(x) for name, x in feed.items()}
                every = [entry.name for entry in self.whole.get_outputs()]
                results = dict(zip(every, self.whole.run_with_ort_values(every, values), strict=True))
                actual = [self.steps.file.decoded(name, to_tensor(results[name])) for name in names]
        expected = [outputs[self.outputs[name]] for name in names]
        error = relative_error(actual, expected)
        if error <= MARGIN * roundoff(torch.float32) or self.program.metadata.is_random:
            return Distance(error, MARGIN * roundoff(torch.float32))

        def run() -> list[Any]:
            results = self.run([x.to(self.program.device) for x in inputs])
            return [results[self.outputs[name]] for name in names]

        # Codes and half-precision values fall either way by design, and the steps have shown that they fall right.
        is_coarse = any(self.program.calls(ops.quantize, *_DYNAMIC)) or widened_types(self.program)
        # A later call repeats values, and their ties would look the same.
        if is_first and error > _CHAOTIC and not is_coarse and tolerance(run, expected) > MARGIN * _CHAOTIC:
            raise failed_check(
                f"the results of {CONSUMER} differ by {error:.2g}, and the model magnifies rounding errors as much",
                "If any such result will do, as with the phases of a sound, pass verify=False",
            )
        # Showing a value can keep operators from being fused, so the steps may not have been the file's own.
        is_apart = relative_error(actual, [stepwise[name] for name in names]) > MARGIN * roundoff(
            torch.float32
        )
        if not (is_apart or is_first):  # only the first call's distance is reported
            return Distance(error, math.inf)
        block = max((rounding.block for rounding in self.roundings.values()), default=0)
        explained = tolerance(run, expected, input_block=block, seen=0.0 if is_apart else error)
        if is_apart:
            Check(CONSUMER, error, explained).require()
        return Distance(error, explained)
