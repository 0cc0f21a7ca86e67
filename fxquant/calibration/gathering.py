"""The moments of layers that share an input, from the values in the streams."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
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
from fxquant.numerics.products import add_symmetric_product, matmul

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

    @property
    def streams(self) -> list[Stream]:
        return [self.quantized] if self.reference is None else [self.quantized, self.reference]


def stacked_weights(layers: Sequence[fx.Node], stream: Stream) -> Tensor:
    stacks = [im2col.as_stack(node, stream.value(weight_of(node), 0).float()) for node in layers]
    return torch.cat(stacks, dim=1)


def gather(
    layers: Sequence[fx.Node], sources: Sources, batches: Iterable[int], into: Moments | None = None
) -> Moments:
    """The streams must stand at the first of `layers`. The layers' output rows are stacked in order."""
    node, stream = layers[0], sources.quantized
    weight = stacked_weights(layers, stream)
    moments = into or Moments.zeros(weight)
    # Where the outputs outnumber the inputs, it is cheaper to sum the inputs' drift and apply the weights once.
    residual = residual_add(node) if sources.heals_stream and len(layers) == 1 else None
    is_wide = 2 * weight.shape[1] > weight.shape[2] and residual is None and into is None
    is_routed = kind_of(node) == "experts"  # the two streams route their tokens differently
    reference = None if is_routed else sources.reference
    if reference is not None and is_wide:
        moments = Moments.zeros(weight.new_empty(len(weight), weight.shape[2], weight.shape[2]))
    for batch in batches:
        x = _input(node, sources, batch)
        if is_routed and (ends := argument(node, "ends")) is not None:
            for group, run in im2col.expert_runs(x, stream.value(ends, batch)):
                moments.add(run, group=group)
            continue
        if not x.numel():
            continue
        clean = None if reference is None else reference.value(node.all_input_nodes[0], batch)
        for piece in im2col.pieces(node, x):
            rows, miss = im2col.input_rows(node, x[piece]), None
            if reference is not None and clean is not None and clean.shape == x.shape:
                miss = im2col.input_rows(node, clean[piece].float() - x[piece].float())
                miss = miss if is_wide else matmul(miss, weight.mT)
                if residual is not None:
                    drift = (
                        reference.value(residual[1], batch)[piece].float()
                        - stream.value(residual[1], batch)[piece]
                    )
                    miss += im2col.output_rows(node, drift)
            moments.add(rows, miss, token_importance(rows) if sources.balances_tokens else None)
    if reference is not None and is_wide:
        moments.cross, moments.miss_sum = matmul(weight, moments.cross), weight @ moments.miss_sum
    return moments


def gather_hessian(node: fx.Node, sources: Sources, batches: Iterable[int]) -> Tensor:
    """For a linear layer whose weight is too large to hold moments of its size."""
    width = sample_shape(weight_of(node))[1]
    hessian = torch.zeros(1, width, width, device=sources.quantized.device)
    for batch in batches:
        rows = im2col.input_rows(node, _input(node, sources, batch))
        if rows.numel():
            add_symmetric_product(hessian, rows * token_importance(rows), rows)
    return hessian


def _input(node: fx.Node, sources: Sources, batch: int) -> Tensor:
    x = sources.quantized.value(node.all_input_nodes[0], batch)
    check_finite(x, f"{layer_of(node).name} in calibration batch {sources.numbers[batch]}")
    return x


def token_importance(rows: Tensor) -> Tensor:
    """Each token's weight in the error, [groups, tokens, 1]. A few huge tokens would otherwise decide everything."""
    energy = torch.linalg.vector_norm(rows, dim=(0, 2)).square()
    limit = _HEAVIEST_TOKEN * energy.median()
    importance = torch.where((energy > limit) & (limit > 0), limit / energy, 1)
    return importance[None, :, None].expand(len(rows), -1, -1)
