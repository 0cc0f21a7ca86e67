"""Whether two computations differ by more than rounding explains.

In 16 bits no fixed tolerance serves: rounding moves a shallow model by 0.2% and a deep one by several. So the
control is the program itself, run once in its own types and once in float32.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.ir.interpreter import Interpreter, Values, relative_error, run_program
from fxquant.ir.ops import aten, expert_linear, expert_weights
from fxquant.ir.program import Program
from fxquant.numerics import products

_FLOAT32_NOISE = 1e-3
_HALVES = (torch.bfloat16, torch.float16)
_VALUES_AT_ONCE = 1 << 22
# These round nothing, and may read a table that is too large to copy.
_SELECTIONS = (aten.embedding.default, aten.index.Tensor, aten.index_select.default, expert_weights)
# Rounding may tip such a choice, which changes a few rows by far more than the rounding itself.
_CHOICES = (aten.topk.default, aten.sort.default, aten.argmax.default, aten.max.dim)


def reproduces(program: Program, inputs: Sequence[Tensor], expected: Sequence[object]) -> bool:
    """Whether the program gives the outputs of the model that it was traced from."""
    own = run_program(program, inputs)
    if (error := relative_error(own, expected)) <= _FLOAT32_NOISE or not _half_type(program):
        return error <= _FLOAT32_NOISE
    exact = _Float32Interpreter(program).run(inputs)
    return _is_within_noise(program, expected, exact, own, 2.0)


def drift(program: Program, before: Program, inputs: Sequence[Tensor], device: torch.device) -> float:
    """How far a rewrite moved the results; 0 if rounding explains it."""
    count = len(program.results)
    got, own = (run_program(p, inputs, device)[:count] for p in (program, before))
    if (error := relative_error(got, own)) <= _FLOAT32_NOISE:
        return 0.0
    if not _half_type(before) or math.isinf(error):
        return error
    # In float32 only the rounding of the rewritten weights is left, so a smaller fault stands out.
    wide, exact = (_Float32Interpreter(p, device).run(inputs)[:count] for p in (program, before))
    is_noise = _is_within_noise(before, wide, exact, own, 1.5) and _is_within_noise(
        before, got, exact, own, 3.0
    )
    return 0.0 if is_noise else error


def _half_type(program: Program) -> torch.dtype | None:
    """The coarsest type that the program computes in, if it has 16 bits."""
    dtypes = {weight.dtype for weight in program.weights.values()}
    for node in program.graph.nodes:
        dtypes.update(item for item in (*node.args, *node.kwargs.values()) if isinstance(item, torch.dtype))
    return next((dtype for dtype in _HALVES if dtype in dtypes), None)


def _is_within_noise(
    program: Program, got: Sequence[object], exact: Sequence[object], rounded: Sequence[object], factor: float
) -> bool:
    """Whether `got` is no further from `exact` than `factor` times the control, which is `rounded`."""
    least = max(torch.finfo(_half_type(program) or torch.float32).eps / 2, _FLOAT32_NOISE)
    distance = _median_distance if any(program.calls(*_CHOICES)) else _distance
    for ours, wanted, control in zip(got, exact, rounded, strict=True):
        count = wanted.numel() if isinstance(wanted, Tensor) else 1
        slack = 1.25 + 8 / math.sqrt(max(count, 1))  # the control of a few values is itself uncertain
        noise = distance(control, wanted)
        if not distance(ours, wanted) <= factor * slack * max(noise if math.isfinite(noise) else 0, least):
            return False
    return True


def _distance(got: object, wanted: object) -> float:
    return relative_error([got], [wanted])


def _median_distance(got: object, wanted: object) -> float:
    whole = _distance(got, wanted)
    if not (
        isinstance(got, Tensor) and isinstance(wanted, Tensor) and 0 < whole < math.inf and wanted.dim() > 1
    ):
        return whole
    ours, theirs = (x.cpu().double().nan_to_num(0, 0, 0) for x in (got, wanted))
    return float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-30)).median())


class _Float32Interpreter(Interpreter):
    """Weights are widened as they are read, a layer's in pieces, so no copy of the model is made."""

    def evaluate(self, node: fx.Node, values: Values) -> object:
        if isinstance(node.target, str) or node.target in _SELECTIONS or node.target is aten.view.dtype:
            return super().evaluate(node, values)
        args, kwargs = self.load((node.args, node.kwargs), values)
        if node.target is aten.linear.default and args[1].dim() == 2:
            return _linear(*args, **kwargs)
        if node.target is expert_linear:
            return _experts(*args, **kwargs)
        args, kwargs = fx.node.map_aggregate((args, kwargs), _widened)
        return node.target(*args, **kwargs)


def _widened(item: Any) -> Any:
    if isinstance(item, Tensor) and item.dtype in _HALVES:
        return item.float()
    return torch.float32 if isinstance(item, torch.dtype) and item in _HALVES else item


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    pieces = weight.split(max(_VALUES_AT_ONCE // max(weight.shape[1], 1), 1))
    product = torch.cat([products.linear(_widened(x), _widened(piece)) for piece in pieces], dim=-1)
    return product if bias is None else product + _widened(bias)


def _experts(x: Tensor, weight: Tensor, ends: Tensor | None = None) -> Tensor:
    pieces = weight.split(max(_VALUES_AT_ONCE // weight[:, 0].numel(), 1), dim=1)
    return torch.cat([expert_linear(_widened(x), _widened(piece), ends) for piece in pieces], dim=-1)
