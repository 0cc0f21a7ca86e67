"""What each input channel of some layers looks like on the calibration data, in the float model."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from fxquant.analysis.scale_groups import entry_of
from fxquant.calibration import im2col
from fxquant.calibration.gathering import token_importance
from fxquant.calibration.storage import Store
from fxquant.calibration.streams import Share, Stream, in_allowed_batches
from fxquant.ir.interpreter import calls_needed_for
from fxquant.ir.layers import channel_axis, kind_of, layer_of
from fxquant.ir.observer import check_finite
from fxquant.ir.program import Program
from fxquant.ir.runner import Context

_SAMPLED_TOKENS = 384
_PEAK_TOKENS = 64
_Sums = tuple[Tensor, Tensor, float, float]  # of magnitudes, squares, tokens and their weights
_Samples = dict[int, tuple[Tensor, Tensor]]  # rows and their weights, by the batch's index


class ChannelStats:
    """Of a layer's input, taken in front of any online rotation."""

    def __init__(self, layer: fx.Node) -> None:
        self.layer = layer
        self.low = self.high = self.magnitudes = self.squares = torch.zeros(())
        self.count = self.mass = 0.0
        self.peaks = torch.zeros(0)  # the tokens with the greatest norms
        self.samples: _Samples = {}

    def _tokens(self, x: Tensor) -> Tensor:
        axis = channel_axis(self.layer)
        return x.movedim(axis, -1).reshape(-1, x.shape[axis]).float()

    def add(self, x: Tensor) -> None:
        tokens = self._tokens(x)
        importance = token_importance(tokens[None])[0]
        sums = (
            tokens.abs().sum(dim=0),
            (importance.T @ tokens.square())[0],
            len(tokens),
            float(importance.sum()),
        )
        self.merge(tokens.amin(0), tokens.amax(0), sums, tokens, {})

    def add_sample(self, x: Tensor, count: int, index: int, seed: int) -> None:
        """The choice depends on the batch alone, so it is the same however the batches are shared out."""
        if kind_of(self.layer) == "conv":
            rows = im2col.input_rows(self.layer, x[im2col.pieces(self.layer, x)[0]])
        else:
            rows = self._tokens(x)[None]
        generator = torch.Generator().manual_seed((seed * _SAMPLED_TOKENS + index) % 2**63)
        picks = torch.randperm(rows.shape[1], generator=generator)[:count].to(x.device)
        self.samples[index] = rows[:, picks], token_importance(rows)[:, picks]

    def state(self) -> tuple[Tensor, Tensor, _Sums, Tensor, _Samples]:
        sums = self.magnitudes, self.squares, self.count, self.mass
        return self.low, self.high, sums, self.peaks, self.samples

    def merge(self, low: Tensor, high: Tensor, sums: _Sums, peaks: Tensor, samples: _Samples) -> None:
        if not len(peaks):
            return
        self.low, self.high = torch.minimum(self.low, low), torch.maximum(self.high, high)
        self.magnitudes, self.squares = self.magnitudes + sums[0], self.squares + sums[1]
        self.count, self.mass = self.count + sums[2], self.mass + sums[3]
        peaks = torch.cat([self.peaks.to(peaks), peaks])
        self.peaks = peaks[peaks.norm(dim=1).topk(min(_PEAK_TOKENS, len(peaks))).indices]
        self.samples |= samples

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
        rows, importance = zip(*(self.samples[index] for index in sorted(self.samples)), strict=True)
        return torch.cat(rows, dim=1), torch.cat(importance, dim=1)


class ChannelSurvey:
    """Walks the float program as it is now, as far as is asked, so that few statistics are held at a time."""

    def __init__(self, program: Program, layers: Sequence[fx.Node], context: Context) -> None:
        context = in_allowed_batches(program, context)
        self.context, self.share = context, Share.of(context.batches, context.world)
        self.keys = {layer: _input_key(layer) for layer in layers}
        self.readers = collections.Counter(_input_key(layer) for layer in layers)
        self.ahead = collections.deque(sorted(layers, key=entry_of))
        self.found: dict[tuple[object, ...], ChannelStats] = {}
        unchanged = dataclasses.replace(program, weights=dict(program.weights))
        calls, store = calls_needed_for(program, layers), Store.beside(program.scratch)
        self.stream = Stream(unchanged, calls, self.share.batches, context.device, store)

    def of(self, layers: Sequence[fx.Node]) -> dict[fx.Node, ChannelStats]:
        while any(self.keys[layer] not in self.found for layer in layers):
            key = self.keys[layer := self.ahead.popleft()]
            if self.readers[key] and key not in self.found:
                self.found[key] = self._measure(layer)
        return {layer: self.found[self.keys[layer]] for layer in layers}

    def forget(self, layers: Sequence[fx.Node]) -> None:
        """These will not be asked for again."""
        for key in map(self.keys.__getitem__, layers):
            self.readers[key] -= 1
            if not self.readers[key]:
                self.found.pop(key, None)

    def _measure(self, layer: fx.Node) -> ChannelStats:
        context, entry = self.context, entry_of(layer)
        self.stream.advance_to(entry)
        own, count = ChannelStats(layer), -(-_SAMPLED_TOKENS // len(context.batches))
        for batch, (index, number) in enumerate(zip(self.share.indices, self.share.numbers, strict=True)):
            x = self.stream.value(entry.all_input_nodes[0], batch)
            check_finite(x, f"{layer_of(layer).name} in calibration batch {number}")
            if x.numel():
                own.add(x)
            if x.numel() and index * count < _SAMPLED_TOKENS:
                own.add_sample(x, count, index, context.config.seed)
        total = ChannelStats(layer)
        for state in context.world.gather(own.state(), context.device):
            total.merge(*state)
        return total


def _input_key(layer: fx.Node) -> tuple[object, ...]:
    return entry_of(layer).args[0], *(im2col.input_key(layer)[1:] if kind_of(layer) == "conv" else ())
