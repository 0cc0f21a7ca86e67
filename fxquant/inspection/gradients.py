"""Running a float program so that the slope of its outputs can be read at any layer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from fxquant.ir.interpreter import calls_needed_for, evaluate, last_uses
from fxquant.ir.ops import aten
from fxquant.ir.program import Program
from fxquant.numerics import products

Values = dict[fx.Node, Any]
_RUN = 16  # tokens of a causal model whose effects are summed before they are squared


class _Product(torch.autograd.Function):
    """A linear layer with constant weights, on the fast products in both directions."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.weight = weight
        return products.linear(x, weight)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None]:
        return products.linear(slope, context.weight.T), None


def run_visiting(
    program: Program,
    inputs: Sequence[Tensor],
    visit: Callable[[fx.Node, Any, Values], Any] = lambda node, value, values: value,
    overrides: Values | None = None,
) -> list[Any]:
    """The program's results. `visit` gets each call, its value and the live values, and returns what to go on with."""
    device = program.device
    values: Values = dict(zip(program.placeholders, _fitted(program, inputs), strict=True))
    values |= overrides or {}
    results = [node for node in program.results if isinstance(node, fx.Node)]
    calls = calls_needed_for(program, results)
    dying = last_uses(calls)
    for node in calls:
        values[node] = visit(node, _evaluate(program, node, values, device), values)
        for source in dying[node]:
            if source not in results:
                values.pop(source, None)
    return [values.get(node, program.constant(node)) for node in results]


def _fitted(program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Inputs of a float or a quantized program, for the other. Their empty caches differ in type and width."""
    entries, count = program.signature.inputs, len(program.signature.inputs) - program.signature.cache_size
    given = [x.to(program.device, entry.dtype) for x, entry in zip(inputs[:count], entries, strict=False)]
    shapes: list[Any] = [(len(given[0]), entry.dims[1], 0, entry.dims[3]) for entry in entries[count:]]
    return given + [
        given[0].new_empty(s, dtype=e.dtype) for s, e in zip(shapes, entries[count:], strict=True)
    ]


def _evaluate(program: Program, node: fx.Node, values: Values, device: torch.device) -> Any:
    if node.target is not aten.linear.default or node.kwargs or not torch.is_grad_enabled():
        return evaluate(program, node, values, device)
    operands: list[Any] = [*node.args, None][:3]
    loaded: list[Any] = [values.get(operand, program.constant(operand)) for operand in operands]
    x, weight, bias = loaded
    if weight.requires_grad or weight.dim() != 2:
        return functional.linear(x, weight, bias)
    product = _Product.apply(x, weight)
    return product if bias is None else product + bias


class Tape:
    """Hands each watched value's slope to a listener. No gradient is left on any of the model's parameters."""

    def __init__(self) -> None:
        self.anchor = torch.zeros((), requires_grad=True)

    def watch(self, value: Tensor, listener: Callable[[Tensor], None]) -> Tensor:
        watched = value + self.anchor
        watched.register_hook(listener)
        return watched

    def pull(self, outputs: Sequence[Tensor], directions: Sequence[Tensor], *, again: bool = False) -> None:
        pairs = [pair for pair in zip(outputs, directions, strict=True) if pair[0].requires_grad]
        if pairs:
            ends, pulls = zip(*pairs, strict=True)
            torch.autograd.grad(ends, self.anchor, pulls, retain_graph=again, allow_unused=True)


@contextlib.contextmanager
def recording() -> Iterator[Tape]:
    with torch.inference_mode(False), torch.enable_grad():
        yield Tape()


def effect_of(change: Tensor, slope: Tensor, samples: int, *, is_causal: bool) -> float:
    """One probe's estimate of the divergence that a change to a layer's output causes.

    Samples do not interact, so each is squared on its own, which averages out more of the probe's noise. Runs
    of a causal model's tokens nearly do not.
    """
    terms = change.float() * slope.float()
    if is_causal and terms.dim() >= 2:
        tokens = terms.sum(dim=-1) if terms.dim() <= 3 else terms.sum(dim=(1, -1))
        tokens = tokens.flatten()
        sums = functional.pad(tokens, (0, -len(tokens) % _RUN)).view(-1, _RUN).sum(dim=1)
    else:
        sums = terms.reshape(samples if terms.dim() and len(terms) % samples == 0 else 1, -1).sum(dim=1)
    return float(sums.square().sum())
