"""The check of every export: a comparison, under a tolerance that a control run gives.

The control is the quantized model itself, computed as loosely as a correct consumer may: each product is off
by its dtype's rounding, and activation codes near a boundary fall the other way. What that costs on this model
and this sample, times `MARGIN`, is all that an export may differ by.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fxquant.compat.torch_api import operator_name
from fxquant.errors import ExportError
from fxquant.ir import ops
from fxquant.ir.interpreter import relative_error
from fxquant.ir.program import Program
from fxquant.numerics.grid import Grid, QParams
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.runs.paging import Scratch

_Value = TypeVar("_Value")

MARGIN = 4
# In float32, the order of a long sum and a library's exp or erf cost more than the last bit does.
_LEAST_ROUNDOFF = 2.0**-18
# Consumers derive dynamic scales in their own way, such as over 127.5 for our 127.
_QUANTIZER_SLACK = 2.0**-8
_LAYERS = ("linear", "expert_linear", "conv1d", "conv2d", "conv3d")
_SUMS = (
    *_LAYERS,
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "matmul", "bmm", "addmm", "_grouped_mm"),
    *("scaled_dot_product_attention", "softmax", "layer_norm", "group_norm", "embedding", "embedding_bag"),
)
_QUANTIZERS = (ops.quantize, ops.fake_quantize, ops.cache_encode)
# One control says little about a result of a few values, so it is repeated until it has seen this many.
_LEAST_VALUES, _MOST_CONTROLS = 256, 8
_MOST_DECODED_BYTES = 128 << 20  # in memory at once, where there is a scratch folder


@dataclass(frozen=True)
class Check:
    """How the results of an export compare with the quantized model's."""

    consumer: str
    error: float | None = None  # the relative L2 distance; None if nothing here can run the model
    tolerance: float = 0.0
    agreement: float | None = None  # the share of positions with the same top prediction
    reason: str = ""  # why the format's own consumer did not run it
    earlier: Check | None = None  # one that the export passed before this

    def then(self, later: Check) -> Check:
        return dataclasses.replace(later, earlier=self)

    def __str__(self) -> str:
        if self.error is None:
            return f"Checked with {self.consumer}. {self.reason}."
        text = f"{self.earlier}\n" if self.earlier else ""
        text += (
            f"Checked with {self.consumer}: its results differ from the quantized model's by {self.error:.2g} "
            f"(relative), where rounding explains up to {self.tolerance:.2g}"
        )
        if self.agreement is not None:
            text += f", and {self.agreement:.0%} of the top predictions agree"
        return f"{text}. {self.reason}." if self.reason else f"{text}."

    def require(self, results: str = "results") -> Check:
        if self.error is not None and not self.error <= self.tolerance:
            raise failed_check(
                f"{self.consumer} computes other {results} from it: they differ by {self.error:.2g}, and "
                f"rounding explains at most {self.tolerance:.2g}",
            )
        return self


def failed_check(problem: str, way_out: str = "Another format may serve, and fq.save does") -> ExportError:
    return ExportError(f"The export failed its check, so nothing was written: {problem}. {way_out}.")


def roundoff(dtype: torch.dtype) -> float:
    """The relative error of one correctly computed value."""
    return max(torch.finfo(dtype).eps / 2, _LEAST_ROUNDOFF)


class Exact(TorchFunctionMode):
    """Leaves a model's results as they are, and decodes its weights with small temporaries."""

    def __init__(self, scratch: Scratch | None = None) -> None:
        super().__init__()
        self.scratch = scratch

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        return self.call(function, tuple(args), kwargs or {})

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, object]) -> object:
        if function is ops.dequantize_weight and not kwargs:
            packed, grid, shape, dtype, *params = args
            weight = QuantizedTensor(Grid.parse(grid), tuple(shape), packed, QParams(*params))
            if self.scratch and packed.is_cpu and math.prod(shape) * dtype.itemsize > _MOST_DECODED_BYTES:
                return self.scratch.joined(piece.dequantize(dtype) for piece in weight.pieces())
            return weight.dequantize(dtype)
        return function(*args, **kwargs)


class Control(Exact):
    """Computes as loosely as a correct consumer may.

    `dtype` is the consumer's, if it is coarser than the model's. With `input_block`, it rounds the inputs of
    layers to 8 bits, with a scale for each run of that many.
    """

    def __init__(self, dtype: torch.dtype | None = None, input_block: int = 0, seed: int = 0) -> None:
        super().__init__()
        self.least = roundoff(dtype) if dtype else 0.0
        self.input_block, self.generator = input_block, torch.Generator().manual_seed(seed)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, object]) -> object:
        name = operator_name(function)
        if function in _QUANTIZERS:
            args = (self.jitter(args[0], _QUANTIZER_SLACK), *args[1:])
        if name not in _SUMS or not args:
            return super().call(function, args, kwargs)
        x = args[0] if name.startswith("embedding") else self.jitter(args[0])
        if self.input_block and name in _LAYERS[:2]:
            x = in_bytes(x, self.input_block)
        return self.jitter(super().call(function, (x, *args[1:]), kwargs))

    def jitter(self, x: _Value, least: float = 0.0) -> _Value | Tensor:
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            return x
        size = max(roundoff(x.dtype), self.least, least)
        noise = torch.empty(x.shape).uniform_(-size, size, generator=self.generator).to(x.device)
        moved = torch.empty_like(x).copy_(x + x * noise)  # with the strides of x
        return moved.where(moved.isfinite(), x)


def in_bytes(x: Tensor, block: int) -> Tensor:
    blocks = functional.pad(x.float(), (0, -x.shape[-1] % block)).unflatten(-1, (-1, block))
    step = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((blocks / step).round() * step).flatten(-2)[..., : x.shape[-1]].to(x.dtype)


def tolerance(
    run: Callable[[], Sequence[_Value]],
    expected: Sequence[_Value],
    *,
    dtype: torch.dtype | None = None,
    input_block: int = 0,
    distance: Callable[[Sequence[_Value], Sequence[_Value]], float] = relative_error,
    seen: float = 0.0,
) -> float:
    """How far a correct consumer may be from `expected`, which is what `run` returns.

    `run` must call a module, or `run_graph`: the interpreter does not show its operators to the control.
    Flips are rare events, so a few more controls are run while none explains the error that was `seen`.
    """
    floats = [value for value in expected if isinstance(value, Tensor) and value.is_floating_point()]
    count = min((value.numel() for value in floats), default=0)
    costs = [max(map(roundoff, {dtype or torch.float32, *(value.dtype for value in floats)}))]
    for seed in range(_MOST_CONTROLS):
        if seed * count >= _LEAST_VALUES and seen <= MARGIN * max(costs):
            break
        with torch.no_grad(), Control(dtype, input_block, seed):
            results = run()
        # A control that changed a shape or overflowed would excuse anything.
        if (cost := distance(results, expected)) < math.inf:
            costs.append(cost)
    return MARGIN * max(costs)


def run_graph(program: Program) -> Callable[[Sequence[Tensor]], list[Any]]:
    """A function from the graph's inputs to its outputs, for `tolerance`."""
    module = program.copy().to_graph_module()
    return lambda inputs: list(module.forward(*inputs))
