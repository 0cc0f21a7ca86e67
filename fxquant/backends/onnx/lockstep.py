"""Runs the frozen graph beside its control, and holds a file's values against both."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, fx

from fxquant.backends.exports.verification import MARGIN, Check, Control, Exact, roundoff
from fxquant.backends.onnx.activations import codes_from_carrier
from fxquant.backends.onnx.input_rounding import InputRounding
from fxquant.backends.onnx.stepping import FileInterpreter
from fxquant.backends.onnx.translation import source_of
from fxquant.ir import ops
from fxquant.ir.annotations import module_of
from fxquant.ir.control_flow import own_calls
from fxquant.ir.interpreter import Values, last_uses, relative_error
from fxquant.ir.layers import grid_of, params_of
from fxquant.ir.program import Program
from fxquant.ir.types import dtype_of, is_float
from fxquant.numerics.grid import dequantize

CONSUMER = "ONNX Runtime"
# Integer kernels round once more than the graph does, as for a bias or in a table.
_KERNEL_SLACK = 2.0**-8
# On fewer values one control may well have been lucky, so it counts several times.
_MANY_VALUES, _LUCK = 64, 8


def is_drawn(node: fx.Node) -> bool:
    """Whether this is a random operator's result, which can only be taken as the file gives it."""
    return any(getattr(source.target, "is_random", False) for source in node.all_input_nodes)


class _Loose(FileInterpreter):
    """The control, which also rounds the inputs that a kernel may round."""

    def __init__(self, program: Program, control: Control, roundings: Mapping[str, InputRounding]) -> None:
        super().__init__(program, control)
        self.roundings = roundings

    def evaluate(self, node: fx.Node, values: Values) -> object:
        if rounding := self.roundings.get(node.name):
            values = values | {source_of(node): rounding(self.load(node.args[0], values))}
        return super().evaluate(node, values)


class Lockstep:
    """Goes from the values of `start` to `outputs`. Each of `calls` is computed, followed if the file shows its value,
    and released.
    """

    def __init__(
        self,
        program: Program,
        start: Values,
        outputs: Sequence[fx.Node],
        roundings: Mapping[str, InputRounding],
    ) -> None:
        self.program, self.roundings, self.control = program, roundings, Control()
        self.calls = own_calls(outputs)
        self.dying = last_uses(self.calls, set(outputs))
        self.exact = FileInterpreter(program, Exact(program.scratch))
        self.loose = _Loose(program, self.control, roundings)
        self.values, self.loose_values = dict(start), dict(start)

    def compute(self, node: fx.Node) -> None:
        self.values[node] = loose = self.exact.value_of(node, self.values)
        if node.target is not ops.dequantize_weight:
            with contextlib.suppress(IndexError, RuntimeError):  # its noise may have moved a size or an index
                loose = self.loose.value_of(node, self.loose_values)
        self.loose_values[node] = loose

    def follow(self, node: fx.Node, theirs: Tensor) -> None:
        """Checks the file's value of `node`, and goes on from it."""
        place, ours = f"{node.name} in {module_of(node) or 'the model'}", self.values[node]
        if node.target is ops.quantize and theirs.shape == ours.shape:
            theirs = codes_from_carrier(theirs, grid_of(node))
            allowed = self._allowed(source_of(node), _KERNEL_SLACK)
            Check(CONSUMER, self._excess(node, theirs), allowed).require(f"codes for {place}")
        elif not is_drawn(node):
            Check(CONSUMER, relative_error([theirs], [ours]), self._allowed(node)).require(
                f"values for {place}"
            )
        if node.name in self.roundings and ours.numel() >= _MANY_VALUES:
            # Rounding the input adds noise, which leaves the result's size alone. A wrong scale does not.
            drift = float(((theirs * ours).sum() / ours.square().sum() - 1).abs().nan_to_num())
            Check(CONSUMER, drift, self._allowed(node) / MARGIN).require(f"values for {place}")
        self.values[node] = theirs.to(ours.dtype)
        self.loose_values[node] = self.control.jitter(self.values[node])

    def release(self, node: fx.Node) -> None:
        for source in self.dying[node]:
            self.values.pop(source, None)
            self.loose_values.pop(source, None)

    def require_output(self, node: fx.Node, theirs: Tensor, name: str) -> None:
        allowed = self._allowed(node, roundoff(dtype_of(node)) if is_float(node) else 0.0)
        Check(CONSUMER, relative_error([theirs], [self.exact.load(node, self.values)]), allowed).require(
            f"values for {name!r}"
        )

    def _excess(self, node: fx.Node, codes: Tensor) -> float:
        """By how much farther from the unrounded values the codes are than ours, which is little for a near tie."""
        x = self.exact.load(node.args[0], self.values)
        grid = grid_of(node)
        params = params_of(self.program, node)
        theirs, ours = (dequantize(c, grid, params, torch.float32) for c in (codes, self.values[node]))
        excess = ((theirs - x).abs() - (ours - x).abs()).nan_to_num(0, 0, 0).clamp(min=0)
        return float(excess.norm() / max(ours.nan_to_num().norm(), theirs.nan_to_num().norm(), 1e-30))

    def _allowed(self, node: fx.Node, least: float = 0.0) -> float:
        exact = self.exact.load(node, self.values)
        cost = relative_error([self.loose.load(node, self.loose_values)], [exact])
        cost = cost * (1 if exact.numel() >= _MANY_VALUES else _LUCK) if cost < math.inf else 0.0
        return MARGIN * max(
            cost, least, roundoff(exact.dtype if exact.is_floating_point() else torch.float32)
        )
