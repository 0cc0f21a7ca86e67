"""The functions behind `nn.LSTM` and `nn.GRU`, as a linear layer and a recurrence for each layer and direction."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fxquant.errors import CaptureError
from fxquant.ir import ops

# From an input, its two matrices, any other parameters and the first state, to the outputs and the last state.
Direction = Callable[[Tensor, Sequence[Tensor], Sequence[Tensor]], tuple[Tensor, list[Tensor]]]


def _lstm(x: Tensor, parameters: Sequence[Tensor], state: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    inputs, own, *others = parameters
    projection = ops.recurrent_weight(others.pop()) if len(others) % 2 else None
    gates = functional.linear(x, inputs, others[0] + others[1] if others else None)
    output, cell = ops.lstm(gates, ops.recurrent_weight(own), *state, projection)
    return output, [output[-1], cell]


def _gru(x: Tensor, parameters: Sequence[Tensor], state: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    inputs, own, *biases = parameters
    output = ops.gru(
        functional.linear(x, inputs, *biases[:1]), ops.recurrent_weight(own), *state, *biases[1:]
    )
    return output, [output[-1]]


def _layers(
    direction: Direction,
    x: Tensor,
    first: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> tuple[Tensor, ...]:
    if not isinstance(
        has_biases, bool
    ):  # the other overload, whose second argument is the sizes of the batches
        raise CaptureError(
            "A graph cannot hold a PackedSequence, whose sizes are values. Pass a padded tensor."
        )
    first, directions = [first] if isinstance(first, Tensor) else first, 2 if is_bidirectional else 1
    count, lasts = len(parameters) // (layers * directions), []
    x = x.transpose(0, 1) if is_batch_first else x
    for layer in range(layers):
        x, outputs = functional.dropout(x, dropout) if layer and is_training else x, []
        for is_backward in range(directions):
            index = layer * directions + is_backward
            own, state = parameters[index * count : (index + 1) * count], [part[index] for part in first]
            output, last = direction(x.flip(0) if is_backward else x, own, state)
            outputs.append(output.flip(0) if is_backward else output)
            lasts.append(last)
        x = torch.cat(outputs, dim=2)
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.stack, zip(*lasts, strict=True))


SUBSTITUTES = {"lstm": functools.partial(_layers, _lstm), "gru": functools.partial(_layers, _gru)}
