"""Compares two implementations of one model layer by layer.

End to end, rounding errors pile up with depth, and each flipped activation code flips others, until a real fault
can hide among them. So activations are left unrounded here, and each linear layer of the second implementation
hands on the first one's result in place of its own. Layers are paired by their weights' values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fxquant.backends.exports.verification import MARGIN, Control, Exact, roundoff
from fxquant.compat.torch_api import operator_name
from fxquant.ir import ops
from fxquant.ir.interpreter import relative_error
from fxquant.numerics.grid import Grid, QParams
from fxquant.runs.paging import Scratch

Run = Callable[[], Sequence[Tensor]]
Bounds = tuple[float, float] | None
_RESULTS = -1  # stands for the model's results among the numbers of its steps
_FINGERPRINT_SIDE = 8
_MOST_CONTROLS = 3


@dataclass(frozen=True)
class LinearCall:
    """One call of a linear layer."""

    shape: torch.Size  # of its weight
    fingerprint: Tensor
    bounds: Bounds  # of its input
    result: Tensor

    def has_weight(self, weight: Tensor) -> bool:
        """A format may have rounded its scales."""
        if weight.shape != self.shape:
            return False
        return bool((_fingerprint(weight) - self.fingerprint).norm() <= 0.01 * self.fingerprint.norm())


def _fingerprint(weight: Tensor) -> Tensor:
    rows, columns = (max(size // _FINGERPRINT_SIDE, 1) for size in weight.shape)
    return weight[::rows, ::columns].to("cpu", torch.float32, copy=True)


class Finding(NamedTuple):
    error: float
    tolerance: float
    step: LinearCall | None  # None for the model's results

    @property
    def passes(self) -> bool:
        return self.error <= self.tolerance


class ReferenceRun:
    """The quantized model's run. `dtype` is the coarsest type that either side rounds to."""

    def __init__(self, run: Run, dtype: torch.dtype, scratch: Scratch | None) -> None:
        self.run, self.dtype, self.scratch = run, dtype, scratch
        with _Leading(scratch) as recording:
            self.results, self.steps = run(), recording.steps
        self.costs: dict[int, float] = {}
        self.controls = 0

    def compare(self, run: Run) -> Finding:
        """The first place where another implementation is off by more than rounding, or else the farthest off."""
        errors = self._errors(run)
        while True:
            findings = [self._finding(number, error) for number, error in errors.items()]
            failed = [finding for finding in findings if not finding.passes]
            if not failed:
                return max(findings, key=lambda finding: finding.error)
            if self.controls == _MOST_CONTROLS:
                return failed[0]
            self._run_control()

    def _finding(self, number: int, error: float) -> Finding:
        tolerance = MARGIN * max(roundoff(self.dtype), self.costs.get(number, 0.0))
        return Finding(error, tolerance, None if number == _RESULTS else self.steps[number])

    def _run_control(self) -> None:
        with Control(self.dtype, seed=self.controls):
            costs = self._errors(self.run)
        self.controls += 1
        self.costs |= {n: cost for n, cost in costs.items() if self.costs.get(n, 0.0) < cost < math.inf}

    def _errors(self, run: Run) -> dict[int, float]:
        with _Following(self.steps, self.scratch) as following:
            results = run()
        return following.errors | {_RESULTS: relative_error(results[: len(self.results)], self.results)}


class _Unrounded(Exact):
    def __init__(self, scratch: Scratch | None) -> None:
        super().__init__(scratch)
        self.bounds = WeakTensorKeyDictionary()

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, object]) -> object:
        if function is ops.quantize:
            x = args[0].view_as(args[0])
            self.bounds[x] = _absorbed_relu(Grid.parse(args[1]), QParams(*args[2:]))
            return x
        if function in (ops.dequantize, ops.fake_quantize):
            return args[0]
        weight = args[1] if operator_name(function) == "linear" and len(args) > 1 else None
        if not (isinstance(weight, Tensor) and weight.dim() == 2):
            return super().call(function, args, kwargs)

        def layer(bounds: Bounds) -> Tensor:
            return function(args[0].clamp(*bounds) if bounds else args[0], *args[1:], **kwargs)

        return self.linear(args[0], weight, layer)

    def linear(self, x: Tensor, weight: Tensor, layer: Callable[[Bounds], Tensor]) -> Tensor:
        raise NotImplementedError


def _absorbed_relu(grid: Grid, params: QParams) -> Bounds:
    """A range that starts at zero may stand for a ReLU that was dropped, so both sides must saturate."""
    if grid.scope != "tensor":
        return None
    low, high = params.map(Tensor.cpu).affine(grid).value(torch.tensor([grid.lowest, grid.highest])).tolist()
    return (low, high) if low == 0 else None


class _Leading(_Unrounded):
    def __init__(self, scratch: Scratch | None) -> None:
        super().__init__(scratch)
        self.steps: list[LinearCall] = []

    def linear(self, x: Tensor, weight: Tensor, layer: Callable[[Bounds], Tensor]) -> Tensor:
        bounds = self.bounds.get(x)
        result = layer(bounds)
        kept = self.scratch.keep(result, copy=True) if self.scratch else result.to("cpu", copy=True)
        self.steps.append(LinearCall(weight.shape, _fingerprint(weight), bounds, kept))
        return result


class _Following(_Unrounded):
    def __init__(self, steps: list[LinearCall], scratch: Scratch | None) -> None:
        super().__init__(scratch)
        self.waiting = dict(enumerate(steps))
        self.errors: dict[int, float] = {}

    def linear(self, x: Tensor, weight: Tensor, layer: Callable[[Bounds], Tensor]) -> Tensor:
        for number, step in self.waiting.items():
            if step.result.shape[:-1].numel() == x.shape[:-1].numel() and step.has_weight(weight):
                del self.waiting[number]
                result = layer(step.bounds)
                expected = step.result.reshape(result.shape).to(result, copy=True)
                self.errors[number] = relative_error([result], [expected])
                return expected
        return layer(None)
