"""A quantized model beside its float one, as the measurements see them in graph mode and in eager mode alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor, fx

from fxquant.ir import ops
from fxquant.ir.layers import grid_of, params_of
from fxquant.ir.program import Program, argument
from fxquant.numerics.fitting import fake_quantize_dynamic, fit
from fxquant.numerics.grid import Grid, QParams, fake_quantize
from fxquant.numerics.tensor import QuantizedTensor


class Rounding(NamedTuple):
    """How an activation is quantized. A dynamic one has at most an outer scale."""

    grid: Grid
    params: QParams
    is_dynamic: bool

    @staticmethod
    def at(program: Program, node: Any) -> Rounding | None:
        target = node.target if isinstance(node, fx.Node) else None
        if target in (ops.quantize, ops.dequantize):
            return Rounding(grid_of(node), params_of(program, node), False)
        if target is ops.fake_quantize:
            return Rounding(
                grid_of(node), QParams(outer_scale=program.constant(argument(node, "outer_scale"))), True
            )
        return Rounding(grid_of(node), QParams(), True) if target is ops.cache_decode else None

    def params_for(self, x: Tensor) -> QParams:
        return fit(x, self.grid, self.params.outer_scale) if self.is_dynamic else self.params

    def __call__(self, x: Tensor) -> Tensor:
        if self.is_dynamic:
            return fake_quantize_dynamic(x, self.grid, self.params.outer_scale)
        return fake_quantize(x, self.grid, self.params)


@dataclass(eq=False)
class Part:
    """A layer, with all its calls, or one cached tensor."""

    name: str
    kind: str
    is_quantized: bool
    weights: list[tuple[Tensor, QuantizedTensor]] = field(default_factory=list)  # float, and as stored
    rounding: Rounding | None = None  # of its input
    channel_axis: int = -1
    # The ReLU that comes before its output is rounded, if one does.
    clamp: Callable[[Tensor], Tensor] = lambda y: y


class PartCall(NamedTuple):
    """One call of a part in the float model."""

    part: Part
    x: Tensor | None
    y: Tensor
    alone: Callable[[], Tensor]  # what the quantized part gives for the same input


class Pair(Protocol):
    parts: list[Part]
    is_causal: bool

    def samples(self, batch: Any) -> int: ...

    def run_float(self, batch: Any, visit: Callable[[PartCall], Tensor]) -> Sequence[Any]:
        """The outputs. The run goes on with what `visit` returns for each call."""

    def run_quantized(self, batch: Any, visit: Callable[[Part, Tensor], None]) -> Sequence[Any]: ...
