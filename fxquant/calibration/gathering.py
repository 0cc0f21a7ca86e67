"""The moments of layers that share an input, from the values in the streams."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from fxquant.analysis.blocks import residual_add
from fxquant.calibration import im2col
from fxquant.calibration.streams import Stream
from fxquant.ir.layers import kind_of, layer_of, weight_of
from fxquant.ir.observer import check_finite
from fxquant.ir.program import argument
from fxquant.ir.types import sample_shape
from fxquant.numerics.moments import Moments
from fxquant.numerics.products import matmul, operand_dtype

# A token whose squared norm is above this many times the median counts only as that much.
_HEAVIEST_TOKEN = 4.0


@dataclass
class Sources:
    """Where inputs come from, and what the layers should aim at."""

    quantized: Stream
    reference: Stream | None = None  # aim at the float model's outputs, not this layer's on the same inputs
    heals_stream: bool = False  # a layer that writes to a residual stream aims at the float stream
    balances_tokens: bool = False
    numbers: Sequence[int] = ()  # of the user's batches, for messages
    # For some layers and a batch: how much each token counts, in the shape of their outputs with one channel.
    token_weights: Callable[[Sequence[fx.Node], int], Tensor | None] = lambda layers, batch: None

    @property
    def streams(self) -> list[Stream]:
        return [self.quantized] if self.reference is None else [self.quantized, self.reference]


def stacked_weights(layers: Sequence[fx.Node], stream: Stream) -> Tensor:
    stacks = [im2col.as_stack(node, stream.value(weight_of(node), 0).float()) for node in layers]
    return torch.cat(stacks, dim=1)


def gather(
    layers: Sequence[fx.Node], sources: Sources, batches: Sequence[int], into: Moments | None = None
) -> Moments:
    """The streams must stand at the first of `layers`. The layers' output rows are stacked in order."""
    node, weight = layers[0], stacked_weights(layers, sources.quantized)
    residual = residual_add(node) if sources.heals_stream and len(layers) == 1 else None
    if kind_of(node) == "experts":  # the two streams route their tokens differently
        sources = dataclasses.replace(sources, reference=None)
    # Where the outputs outnumber the inputs, it is cheaper to sum the inputs' drift and apply the weights once.
    is_wide = 2 * weight.shape[1] > weight.shape[2] and residual is None and into is None
    if sources.reference is not None and is_wide:
        moments = Moments.zeros(weight.new_empty(len(weight), weight.shape[2], weight.shape[2]))
        _add_batches(moments, layers, sources, batches)
        moments.cross, moments.miss_sum = matmul(weight, moments.cross), weight @ moments.miss_sum
    elif kind_of(node) == "experts" and argument(node, "ends") is not None:
        _add_routed(moments := into or Moments.zeros(weight), node, sources.quantized, batches)
    else:
        moments = into or Moments.zeros(weight)
        _add_batches(moments, layers, sources, batches, weight, residual and residual[1])
    _check_inputs(moments, node, sources, batches)
    return moments


def gather_hessian(node: fx.Node, sources: Sources, batches: Sequence[int]) -> Tensor:
    """For a linear layer whose weight is too large to hold moments of its size."""
    width = sample_shape(weight_of(node))[1]
    moments = Moments.zeros(torch.empty(1, 0, width, dtype=torch.float32, device=sources.quantized.device))
    _add_batches(moments, [node], Sources(sources.quantized, balances_tokens=True), batches)
    _check_inputs(moments, node, sources, batches)
    return moments.hessian


def _add_batches(
    moments: Moments,
    layers: Sequence[fx.Node],
    sources: Sources,
    batches: Sequence[int],
    weight: Tensor | None = None,
    residual: fx.Node | None = None,
) -> None:
    """The miss is the inputs' drift from the reference, through `weight` if given, plus the drift of `residual`."""
    node = layers[0]
    source, stream, reference = node.all_input_nodes[0], sources.quantized, sources.reference
    for batch in batches:
        x = stream.value(source, batch)
        if not x.numel():
            continue
        clean, dtype = None if reference is None else reference.value(source, batch), operand_dtype(x)
        token_weights = sources.token_weights(layers, batch)
        for piece in im2col.pieces(node, x):
            rows, miss = im2col.input_rows(node, x[piece], dtype), None
            if reference is not None and clean is not None and clean.shape == x.shape:
                miss = im2col.input_rows(node, clean[piece].to(dtype) - x[piece].to(dtype), dtype)
                if weight is not None:
                    weight = weight.to(dtype)
                    miss = matmul(miss, weight.mT)
                if residual is not None:
                    drift = (
                        reference.value(residual, batch)[piece].float() - stream.value(residual, batch)[piece]
                    )
                    miss += im2col.output_rows(node, drift)
            importance = token_importance(rows) if sources.balances_tokens else None
            # Where a layer's tokens follow the data, the float model may have had others.
            if token_weights is not None and token_weights[piece].numel() == rows.shape[1]:
                own = token_weights[piece].to(rows.device).reshape(1, -1, 1).expand(len(rows), -1, -1)
                importance = own if importance is None else importance * own
            moments.add(rows, miss, importance)


def _add_routed(moments: Moments, node: fx.Node, stream: Stream, batches: Sequence[int]) -> None:
    """A CPU takes each expert's tokens in turn. Elsewhere padding costs less than so many launches."""
    inputs = (stream.value(node.all_input_nodes[0], batch) for batch in batches)
    all_ends = [stream.value(argument(node, "ends"), batch) for batch in batches]
    if stream.device.type == "cpu":
        for x, ends in zip(inputs, all_ends, strict=True):
            for group, run in im2col.expert_runs(x, ends):
                moments.add(run, group=group)
    elif all_ends:
        lengths = im2col.run_lengths(torch.stack(all_ends)).amax(dim=1).tolist()
        for x, ends, longest in zip(inputs, all_ends, lengths, strict=True):
            for rows, is_token in im2col.padded_runs(x.to(operand_dtype(x)), ends, longest):
                moments.add(rows, importance=is_token)


def _check_inputs(moments: Moments, node: fx.Node, sources: Sources, batches: Sequence[int]) -> None:
    """A NaN or an infinity shows in the Hessian, so only then is each batch looked at."""
    if not moments.hessian.diagonal(dim1=1, dim2=2).isfinite().all():
        for batch in batches:
            x = sources.quantized.value(node.all_input_nodes[0], batch)
            check_finite(x, f"{layer_of(node).name} in calibration batch {sources.numbers[batch]}")


def token_importance(rows: Tensor) -> Tensor:
    """Each token's weight in the error, [groups, tokens, 1]. A few huge tokens would otherwise decide everything."""
    energy = torch.linalg.vector_norm(rows, dim=(0, 2), dtype=torch.float32).square()
    limit = _HEAVIEST_TOKEN * energy.median()
    importance = torch.where((energy > limit) & (limit > 0), limit / energy, 1)
    return importance[None, :, None].expand(len(rows), -1, -1)
