"""What each input channel of some layers looks like on the calibration data, in the float model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.analysis.scale_groups import entry_of
from fxquant.calibration import patches
from fxquant.calibration.gathering import token_importance
from fxquant.calibration.progress import progress
from fxquant.calibration.storage import batch_numbers
from fxquant.ir.interpreter import run_nodes
from fxquant.ir.layers import channel_axis, kind_of
from fxquant.ir.observer import check_finite
from fxquant.ir.program import Program

SAMPLED_TOKENS = 384
_PEAK_TOKENS = 64


class ChannelStats:
    """Of a layer's input, taken in front of any online rotation."""

    def __init__(self, layer: fx.Node, tokens_per_batch: int, generator: torch.Generator) -> None:
        self.layer, self.tokens_per_batch, self.generator = layer, tokens_per_batch, generator
        self.low = self.high = self.magnitudes = self.squares = torch.zeros(())
        self.count = self.mass = 0.0
        self.peaks = torch.zeros(0)  # the tokens with the greatest norms
        self.samples: list[tuple[Tensor, Tensor]] = []

    def add(self, x: Tensor) -> None:
        tokens = (
            x.movedim(channel_axis(self.layer), -1).reshape(1, -1, x.shape[channel_axis(self.layer)]).float()
        )
        importance = token_importance(tokens)[0]
        self.low, self.high = (
            torch.minimum(self.low, tokens[0].amin(0)),
            torch.maximum(self.high, tokens[0].amax(0)),
        )
        self.magnitudes = self.magnitudes + tokens[0].abs().sum(dim=0)
        self.squares = self.squares + (importance.T @ tokens[0].square())[0]
        self.count, self.mass = self.count + tokens.shape[1], self.mass + float(importance.sum())
        peaks = torch.cat([self.peaks.to(tokens), tokens[0]])
        self.peaks = peaks[peaks.norm(dim=1).topk(min(_PEAK_TOKENS, len(peaks))).indices]
        if len(self.samples) * self.tokens_per_batch < SAMPLED_TOKENS:
            is_conv = kind_of(self.layer) == "conv"
            rows = patches.input_rows(self.layer, x[patches.pieces(self.layer, x)[0]]) if is_conv else tokens
            picks = torch.randperm(rows.shape[1], generator=self.generator)[: self.tokens_per_batch].to(
                x.device
            )
            self.samples.append((rows[:, picks], token_importance(rows)[:, picks]))

    @property
    def largest(self) -> Tensor:
        return torch.maximum(-self.low, self.high)

    @property
    def mean_magnitude(self) -> Tensor:
        return self.magnitudes / self.count

    @property
    def root_mean_square(self) -> Tensor:
        return (self.squares / self.mass).sqrt()

    def sample(self) -> tuple[Tensor, Tensor]:
        """Some input rows [groups, tokens, in], and each one's weight in an error."""
        rows, importance = zip(*self.samples, strict=True)
        return torch.cat(rows, dim=1), torch.cat(importance, dim=1)


def channel_stats(
    program: Program,
    layers: Sequence[fx.Node],
    batches: Sequence[list[Tensor]],
    device: torch.device,
    seed: int,
) -> dict[fx.Node, ChannelStats]:
    generator = torch.Generator().manual_seed(seed)
    shared: dict[tuple[Any, ...], ChannelStats] = {}
    by_input: dict[Any, list[ChannelStats]] = {}
    by_layer = {}
    for layer in layers:
        x = entry_of(layer).args[0]
        key = (x, *(patches.input_key(layer)[1:] if kind_of(layer) == "conv" else ()))
        if key not in shared:
            shared[key] = ChannelStats(layer, -(-SAMPLED_TOKENS // len(batches)), generator)
            by_input.setdefault(x, []).append(shared[key])
        by_layer[layer] = shared[key]
    numbers = iter(batch_numbers(batches))

    def watch(node: fx.Node, value: Any) -> Any:
        for stats in by_input.get(node, ()):
            check_finite(value, f"{stats.layer.meta['layer'].name} in calibration batch {number}")
            stats.add(value)
        return value

    for inputs in progress(batches, "Measuring channels"):
        number = next(numbers)
        run_nodes(program, inputs, list(by_input), device, keep=False, visit=watch)
    return by_layer
