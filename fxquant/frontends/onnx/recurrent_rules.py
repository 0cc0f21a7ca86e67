"""LSTM and GRU, as a linear layer and a recurrence for each direction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fxquant.frontends.onnx.builder import CPU, Operand, ProgramBuilder, Size, require, rule
from fxquant.frontends.onnx.layout_rules import concatenate, sliced, unsqueeze
from fxquant.frontends.onnx.loading import LAST_INDEX
from fxquant.ir import ops
from fxquant.ir.ops import aten

_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# Where ONNX has each of PyTorch's gates.
_LSTM_GATES, _GRU_GATES = (0, 2, 3, 1), (1, 0, 2)
_SHUT = -1e4  # a gate's sum at which its sigmoid is zero


class _Direction:
    """One direction of a node. A backward one gets each row's own tokens in reverse."""

    def __init__(
        self,
        b: ProgramBuilder,
        index: int,
        is_backward: bool,
        x: Operand,
        lengths: Operand | None,
        width: Size,
    ) -> None:
        require(isinstance(width, int), "a hidden size that varies")
        assert isinstance(width, int)
        self.b, self.index, self.is_backward, self.x, self.width = b, index, is_backward, x, width
        self.suffix = "_reverse" if is_backward else ""
        self.lengths = lengths and unsqueeze(b, b.to(lengths, torch.int64), [0, 2])
        if self.lengths:
            self.places = unsqueeze(b, b.call(aten.arange.default, x.dims[0], device=CPU), [1, 2])
            self.is_real = b.call(aten.lt.Tensor, self.places, self.lengths)

    def own(self, stack: Operand) -> Operand:
        return self.b.call(aten.select.int, stack, 0, self.index, dims=stack.dims[1:])

    def reordered(self, stack: Operand, order: Sequence[int], start: int = 0) -> Operand:
        """Its weights or biases, with the gates in PyTorch's order."""
        rows = [(start + gate) * self.width + row for gate in order for row in range(self.width)]
        dims = [len(rows), *stack.dims[2:]]
        return self.b.call(aten.index_select.default, self.own(stack), 0, self.b.constant(rows), dims=dims)

    def state(self, given: Operand | None) -> Operand:
        if given is not None:
            return self.own(given)
        sizes = [self.x.dims[1], self.width]
        return self.b.call(aten.full.default, sizes, 0.0, dtype=self.x.dtype, device=CPU, dims=sizes)

    def gates(self, weight: Operand, bias: Operand | None) -> Operand:
        dims = [*self.x.dims[:2], weight.dims[0]]
        with self.b.part(f"weight_ih{self.suffix}"):
            gates = self.b.call(aten.linear.default, self.x, weight, bias, dims=dims)
        return self.in_order(gates)

    def recurrent(self, weight: Operand) -> Operand:
        with self.b.part(f"weight_hh{self.suffix}"):
            mark = self.b.add_node(ops.recurrent_weight, weight)  # `call` would fold a small one away
        return self.b.result(mark, weight.samples, [weight], weight.dims)

    def _pick(self, x: Operand, places: Operand, count: Size) -> Operand:
        sizes = [count, *x.dims[1:]]
        return self.b.call(
            aten.gather.default, x, 0, self.b.call(aten.broadcast_to.default, places, sizes), dims=sizes
        )

    def in_order(self, x: Operand) -> Operand:
        """From the order of time to that of the recurrence, or back."""
        b = self.b
        if not self.is_backward:
            return x
        if self.lengths is None:
            return b.like(aten.flip.default, x, [0])
        mirrored = b.call(aten.sub.Tensor, b.like(aten.sub.Tensor, self.lengths, 1), self.places)
        return self._pick(x, b.call(aten.where.self, self.is_real, mirrored, self.places), x.dims[0])

    def padded(self, x: Operand, fill: float | list[float]) -> Operand:
        """With `fill` past each row's length."""
        if self.lengths is None:
            return x
        return self.b.call(aten.where.self, self.is_real, x, self.b.constant(fill, x.dtype), dims=x.dims)

    def results(self, outputs: Operand, *states: Operand) -> list[Operand]:
        """Its parts of Y, Y_h and Y_c. As in ONNX Runtime, a row of no tokens ends with zeros."""
        b = self.b
        outputs.dims = [*self.x.dims[:2], self.width]
        outputs, ends = self.padded(outputs, 0.0), [unsqueeze(b, state, [0]) for state in states]
        if self.lengths is None:
            last = sliced(b, outputs, 0, -1, LAST_INDEX)
        else:
            last = self._pick(
                outputs, b.like(aten.clamp.default, b.like(aten.sub.Tensor, self.lengths, 1), 0), 1
            )
            has_tokens = b.to(b.like(aten.gt.Scalar, self.lengths, 0), outputs.dtype)
            ends = [b.like(aten.mul.Tensor, state, has_tokens) for state in ends]
        for end in (last, *ends):
            end.dims = [1, *outputs.dims[1:]]
        return [unsqueeze(b, self.in_order(outputs), [1]), last, *ends]


def _directions(
    b: ProgramBuilder,
    x: Operand,
    weight: Operand,
    lengths: Operand | None,
    usual: list[bytes],
    *,
    direction: str = "forward",
    activations: list[bytes] | None = None,
    clip: float | None = None,
    **idle: object,  # the hidden size is the weight's, and the usual activations have no parameters
) -> list[_Direction]:
    require(clip is None, "a clip")
    named = [name.lower() for name in activations or usual]
    require(named == usual * (len(named) // len(usual)), "other activations than sigmoid and tanh")
    return [_Direction(b, *own, x, lengths, weight.dims[2]) for own in enumerate(_DIRECTIONS[direction])]


def _joined(b: ProgramBuilder, directions: Sequence[list[Operand]]) -> list[Operand]:
    return [
        parts[0] if len(parts) == 1 else concatenate(b, *parts, axis=-3)
        for parts in zip(*directions, strict=True)
    ]


@rule("LSTM")
def _lstm(
    b: ProgramBuilder,
    x: Operand,
    inputs: Operand,
    own: Operand,
    biases: Operand | None = None,
    lengths: Operand | None = None,
    hidden: Operand | None = None,
    cell: Operand | None = None,
    peepholes: Operand | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Operand]:
    require(not input_forget, "coupled input and forget gates")
    require(
        peepholes is None or (peepholes.constant is not None and not peepholes.constant.any()), "peepholes"
    )
    results = []
    for way in _directions(b, x, own, lengths, [b"sigmoid", b"tanh", b"tanh"], **attributes):
        bias = biases and b.call(aten.add.Tensor, *(way.reordered(biases, _LSTM_GATES, i) for i in (0, 4)))
        gates = way.gates(way.reordered(inputs, _LSTM_GATES), bias)
        # Past a row's end the cell admits nothing and keeps all.
        gates = way.padded(gates, [fill for fill in (_SHUT, -_SHUT, 0.0, 0.0) for _ in range(way.width)])
        weight = way.recurrent(way.reordered(own, _LSTM_GATES))
        results.append(way.results(*b.results(ops.lstm, gates, weight, way.state(hidden), way.state(cell))))
    return _joined(b, results)


@rule("GRU")
def _gru(
    b: ProgramBuilder,
    x: Operand,
    inputs: Operand,
    own: Operand,
    biases: Operand | None = None,
    lengths: Operand | None = None,
    hidden: Operand | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Operand]:
    results = []
    for way in _directions(b, x, own, lengths, [b"sigmoid", b"tanh"], **attributes):
        first, second = (biases and way.reordered(biases, _GRU_GATES, start) for start in (0, 3))
        gates = way.gates(way.reordered(inputs, _GRU_GATES), first)
        weight = way.recurrent(way.reordered(own, _GRU_GATES))
        outputs = b.call(ops.gru, gates, weight, way.state(hidden), second, not linear_before_reset)
        results.append(way.results(outputs))
    return _joined(b, results)
