"""Checks a written file against the frozen graph: step by step, and then as a whole.

At each layer and each quantizer the graph goes on from the file's value. So a code that falls the other way
does not spread, and the tolerance of a step is that of one layer however deep the model is.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, fx

from fxquant.backends.onnx import samples
from fxquant.backends.onnx.activations import UNSIGNED_SHIFT, codes_from_carrier
from fxquant.backends.onnx.builder import UINT8
from fxquant.backends.onnx.convert import Trail
from fxquant.backends.onnx.files import nbytes
from fxquant.backends.onnx.fusions import is_static
from fxquant.backends.onnx.input_rounding import Rounding
from fxquant.backends.onnx.interface import input_names
from fxquant.backends.onnx.pieces import Pieces, Shown, open_session, to_tensor, to_value
from fxquant.backends.onnx.stepping import Stepper
from fxquant.backends.verification import (
    MARGIN,
    Check,
    Control,
    Exact,
    failed_check,
    roundoff,
    run_graph,
    tolerance,
)
from fxquant.errors import ExportError, first_line
from fxquant.ir import ops
from fxquant.ir.interpreter import calls_needed_for, last_uses, relative_error
from fxquant.ir.layers import grid_of, kind_of, params_of, takes_activations
from fxquant.ir.program import Program
from fxquant.ir.types import dtype_of, infer_types, is_float, is_tensor
from fxquant.numerics import grid as grids

WHOLE_BYTES = 1 << 28  # a larger file is run in pieces only
_CONSUMER = "ONNX Runtime"
_DYNAMIC = (ops.fake_quantize, ops.cache_encode)
_CHAOTIC = 0.25  # results that float32's rounding alone moves this far cannot be checked
# Integer kernels round once more than the graph does, as for a bias or in a table.
_KERNEL_SLACK = 2.0**-8
# One control says little about fewer values, so the step's tolerance is then at least this.
_FEW_VALUES, _FEW_VALUES_SLACK = 64, 2.0**-6


@torch.no_grad()
def verify(
    program: Program, trail: Trail, outline: onnx.ModelProto, path: Path, *, is_portable: bool
) -> float | None:
    """The relative L2 distance of the file's results, or None if they are random. Raises if the file is wrong.

    A file that `is_portable` is meant for other runtimes, so ONNX Runtime runs it with its optimizer off.
    """
    program = program.copy()
    infer_types(program)
    checker = _Checker(program, trail, outline, path, is_portable)
    errors = [checker.check(inputs, expected) for inputs, expected in checker.calls()]
    return None if program.metadata.get("is_random") else max(errors)


def _is_stop(node: fx.Node) -> bool:
    """Whether the file is asked for this value. None lies within what ONNX Runtime makes one integer kernel."""
    if node.target is ops.quantize or _is_drawn(node):
        return True
    if not is_float(node):
        return False
    is_layer = kind_of(node) is not None and not (takes_activations(node) and is_static(node.args[0]))
    return is_layer or any(user.target in _DYNAMIC and user.args[0] is node for user in node.users)


def _is_drawn(node: fx.Node) -> bool:
    """Whether this is a random operator's result, which can only be taken as the file gives it."""
    return any(getattr(source.target, "is_random", False) for source in node.all_input_nodes)


def _size(node: fx.Node, probe: int = 0) -> int:
    shape, dtype = node.meta["samples"][probe]
    return math.prod(shape) * dtype.itemsize


@contextlib.contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        problem = f"{_CONSUMER} cannot run it ({first_line(error)})"
        raise failed_check(problem, "Pass verify=False to write it for another runtime") from error


class _Checker:
    def __init__(
        self, program: Program, trail: Trail, outline: onnx.ModelProto, path: Path, is_portable: bool
    ) -> None:
        self.program, self.roundings, self.run = program, trail.roundings, run_graph(program)
        self.input_types = {e.name: e.type.tensor_type.elem_type for e in outline.graph.input}
        stops = {
            n: trail.values[n.name] for n in program.graph.nodes if n.name in trail.values and _is_stop(n)
        }
        shown = {name: Shown(dtype, _size(node)) for node, (name, dtype) in stops.items()}
        # A quantized cache is checked where the same step reads it back.
        self.outputs = {}
        for index, (node, entry) in enumerate(zip(program.outputs, outline.graph.output, strict=True)):
            is_compared = is_float(node) or (is_tensor(node) and index < len(program.results))
            if is_compared and entry.name not in self.input_types:
                self.outputs[entry.name] = index
                shown[entry.name] = Shown(entry.type.tensor_type.elem_type, 0)
        self.pieces = Pieces(outline, path.parent, shown, optimizes=not is_portable)
        self.stops = {node: name for node, (name, _) in stops.items() if name in self.pieces.shown}
        self.is_small = sum(map(nbytes, outline.graph.initializer)) <= WHOLE_BYTES
        has_arrays = all(shown[name].dtype != onnx.TensorProto.BFLOAT16 for name in self.outputs)
        with _running():
            self.whole = (
                open_session(path, path.parent) if self.is_small and has_arrays and not is_portable else None
            )

    def calls(self) -> Iterator[tuple[list[Tensor], list[Any]]]:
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
        is_cheap = self.is_small and sum(_size(node, 1) for node in self.stops) <= WHOLE_BYTES
        if is_cheap and first != second and not program.signature.is_causal_lm:
            with contextlib.suppress(Exception):  # repeated values need not suit the model
                other = samples.at_second_probe(program, inputs)
                known.append((other, self._outputs(other)))
        yield from known

    def _outputs(self, inputs: Sequence[Tensor]) -> list[Any]:
        with Exact():
            return self.run([x.to(self.program.device) for x in inputs])

    def _feed(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        feed = {}
        for name, x in zip(input_names(self.program.signature), inputs, strict=True):
            if name is not None and self.input_types[name] == UINT8 and x.dtype is torch.int8:
                feed[name] = x.view(torch.uint8) ^ UNSIGNED_SHIFT
            elif name is not None:
                feed[name] = x.float() if self.input_types[name] == onnx.TensorProto.FLOAT else x
        return feed

    def check(self, inputs: list[Tensor], outputs: list[Any]) -> float:
        feed = self._feed(inputs)
        stepwise = self._check_steps(inputs, self.pieces.run(feed))
        names = [name for name, index in self.outputs.items() if outputs[index].is_floating_point()]
        actual = [stepwise[name] for name in names]
        if self.whole is not None:
            with _running():
                values = {name: to_value(x) for name, x in feed.items()}
                every = [entry.name for entry in self.whole.get_outputs()]
                results = dict(zip(every, self.whole.run_with_ort_values(every, values), strict=True))
                actual = [to_tensor(results[name]) for name in names]
        expected = [outputs[self.outputs[name]] for name in names]
        error = relative_error(actual, expected)
        if error <= MARGIN * roundoff(torch.float32) or self.program.metadata.get("is_random"):
            return error

        def run() -> list[Any]:
            results = self.run([x.to(self.program.device) for x in inputs])
            return [results[self.outputs[name]] for name in names]

        flips_codes = any(self.program.calls(ops.quantize, *_DYNAMIC))
        if error > _CHAOTIC and not flips_codes and tolerance(run, expected) > MARGIN * _CHAOTIC:
            raise failed_check(
                f"the results of {_CONSUMER} differ by {error:.2g}, and the model magnifies rounding errors as much",
                "If any such result will do, as with the phases of a sound, pass verify=False",
            )
        # Showing a value can keep operators from being fused, so the steps may not have been the file's own.
        if relative_error(actual, [stepwise[name] for name in names]) > MARGIN * roundoff(torch.float32):
            block = max((rounding.block for rounding in self.roundings.values()), default=0)
            Check(_CONSUMER, error, tolerance(run, expected, input_block=block)).require()
        return error

    def _check_steps(self, inputs: list[Tensor], pieces: Iterator[dict[str, Tensor]]) -> dict[str, Tensor]:
        """Returns the file's results."""
        program, shown = self.program, dict[str, Tensor]()

        def theirs(name: str) -> Tensor:
            with _running():
                while name not in shown:
                    shown.update(next(pieces))
            return shown[name].to(program.device)

        steps = _Lockstep(program, inputs)
        readers = {name: node for node, name in self.stops.items()}
        for node in steps.calls:
            steps.compute(node, self.roundings.get(node.name))
            if name := self.stops.get(node):
                steps.follow(node, theirs(name))
                if readers[name] is node and name not in self.outputs:
                    del shown[name]
            steps.release(node)
        results = {name: theirs(name) for name in self.outputs}
        for name, index in self.outputs.items():
            node = program.outputs[index]
            _require(
                results[name],
                *steps.both(node),
                repr(name),
                roundoff(dtype_of(node)) if is_float(node) else 0,
            )
        return results


class _Lockstep:
    """The frozen graph's values, beside those of the control."""

    def __init__(self, program: Program, inputs: Sequence[Tensor]) -> None:
        self.program, self.control = program, Control()
        self.calls = calls_needed_for(program, program.output_node.all_input_nodes)
        self.dying = last_uses([*self.calls, program.output_node])
        self.exact, self.loose = Stepper(program, inputs, Exact()), Stepper(program, inputs, self.control)

    def both(self, item: Any) -> tuple[Any, Any]:
        return self.exact.load(item), self.loose.load(item)

    def compute(self, node: fx.Node, rounding: Rounding | None) -> None:
        loose = self.loose.values
        self.exact.values[node] = loose[node] = self.exact.compute(node)
        if node.target is ops.dequantize_weight:
            return
        if rounding is not None:
            self.loose.values = loose | {node.all_input_nodes[0]: rounding(self.loose.load(node.args[0]))}
        with contextlib.suppress(IndexError, RuntimeError):  # its noise may have moved a size or an index
            loose[node] = self.loose.compute(node)
        self.loose.values = loose

    def follow(self, node: fx.Node, theirs: Tensor) -> None:
        """Checks the file's value of `node`, and goes on from it."""
        place, ours = f"{node.name} in {node.meta.get('module') or 'the model'}", self.exact.values[node]
        if node.target is ops.quantize and theirs.shape == ours.shape:
            theirs = codes_from_carrier(theirs, grid_of(node))
            self._require_codes(node, theirs, place)
        elif not _is_drawn(node):
            _require(theirs, *self.both(node), place)
        self.exact.values[node] = theirs.to(ours.dtype)
        self.loose.values[node] = self.control.jitter(theirs.to(ours.dtype))

    def _require_codes(self, node: fx.Node, codes: Tensor, place: str) -> None:
        """By how much farther from the unrounded values they are than ours, which is little for a near tie."""
        x, loose = self.both(node.args[0])
        grid, params = grid_of(node), params_of(self.program, node)
        theirs, ours = (
            grids.dequantize(c, grid, params, torch.float32) for c in (codes, self.exact.values[node])
        )
        excess = ((theirs - x).abs() - (ours - x).abs()).nan_to_num(0, 0, 0).clamp(min=0)
        error = float(
            excess.norm()
            / torch.maximum(ours.nan_to_num().norm(), theirs.nan_to_num().norm()).clamp(min=1e-30)
        )
        Check(_CONSUMER, error, _allowed(x, loose, _KERNEL_SLACK)).require(f"codes for {place}")

    def release(self, node: fx.Node) -> None:
        for source in self.dying[node]:
            self.exact.values.pop(source, None)
            self.loose.values.pop(source, None)


def _allowed(exact: Tensor, loose: Tensor, least: float = 0.0) -> float:
    cost = relative_error([loose], [exact])
    least = max(least, roundoff(exact.dtype if exact.is_floating_point() else torch.float32))
    least = max(least, _FEW_VALUES_SLACK if exact.numel() < _FEW_VALUES else 0.0)
    return MARGIN * max(least, cost if cost < math.inf else 0.0)


def _require(theirs: Tensor, exact: Tensor, loose: Tensor, place: str, least: float = 0.0) -> None:
    Check(_CONSUMER, relative_error([theirs], [exact]), _allowed(exact, loose, least)).require(
        f"values for {place}"
    )
