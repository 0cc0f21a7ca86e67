"""Choosing a scale group's scales: SmoothQuant, AutoSmoothQuant, AWQ and cross-layer equalization.

A scale s divides a channel's activations and multiplies the weights that read it. All arithmetic is float32.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, fx

from fxquant.analysis.labels import NONE
from fxquant.analysis.scale_groups import ScaleGroup, Sink
from fxquant.calibration import im2col
from fxquant.calibration.channel_stats import ChannelStats
from fxquant.config.algorithms import AutoSmoothQuantConfig, AWQConfig, SmoothQuantConfig
from fxquant.ir.layers import Quantizer, kind_of, plan_of, weight_of
from fxquant.ir.program import Program, argument
from fxquant.numerics.fitting import fake_quantize_dynamic, fit_range
from fxquant.numerics.grid import Grid, fake_quantize
from fxquant.numerics.hadamard import hadamard_transform
from fxquant.numerics.pieces import precise_sum
from fxquant.numerics.products import matmul
from fxquant.runs.distributed import World

_LOSS_POWERS = {"MSE": 2.0, "MAE": 1.0, "RMSE": 0.5}
_SAMPLED_ROWS = 256  # of a weight whose rows are quantized apart, this many stand for all


def _rotated(sink: Sink, x: Tensor) -> Tensor:
    """Through the sink's online rotation, if it has one. The rotation is its own inverse."""
    return x if sink.entry is sink.layer else hadamard_transform(x, argument(sink.entry, "block"))


def _per_column(sink: Sink, scales: Tensor, stack: Tensor) -> Tensor:
    """The group's scales as [groups, 1, in], for the sink's stack of weights or inputs."""
    own = torch.cat([scales, scales.new_ones(1)])[sink.channels.to(scales.device)]  # NONE picks the last
    if kind_of(sink.layer) != "conv":
        return own[None, None]
    return own.view(len(stack), 1, -1).repeat_interleave(stack.shape[2] * len(stack) // len(own), dim=2)


def _stack(program: Program, sink: Sink, device: torch.device) -> Tensor:
    weight = program.weight(weight_of(sink.layer)).to(device).float()
    return _rotated(sink, im2col.as_stack(sink.layer, weight))


def scaled_weight(program: Program, sink: Sink, scales: Tensor) -> Tensor:
    stack = _stack(program, sink, scales.device)
    return _rotated(sink, stack * _per_column(sink, scales, stack)).reshape(
        program.weight(weight_of(sink.layer)).shape
    )


def _over_sinks(group: ScaleGroup, measure: Callable[[Sink], Tensor], reduce: str = "amax") -> Tensor:
    """A figure for each of the sinks' input channels, as one for each of the source's channels."""
    values = torch.cat([measure(sink) for sink in group.sinks])
    channels = torch.cat([sink.channels for sink in group.sinks]).to(values.device)
    known = channels != NONE
    return values.new_zeros(group.width).scatter_reduce(
        0, channels[known], values[known], reduce, include_self=False
    )


def column_sizes(
    program: Program, group: ScaleGroup, device: torch.device, *, squares: bool = False
) -> Tensor:
    """The largest weight that reads each channel, or the root of the sum of their squares."""

    def measure(sink: Sink) -> Tensor:
        stack = _stack(program, sink, device)
        rows = (
            stack.transpose(0, 1).reshape(stack.shape[1], len(sink.channels), -1)
            if kind_of(sink.layer) == "conv"
            else None
        )
        rows = stack.reshape(-1, len(sink.channels), 1) if rows is None else rows
        return rows.square().sum(dim=(0, 2)) if squares else rows.abs().amax(dim=(0, 2))

    return _over_sinks(group, measure, "sum").sqrt() if squares else _over_sinks(group, measure)


def equalizing_scales(program: Program, group: ScaleGroup, device: torch.device) -> Tensor:
    """Nagel et al., 2019: each channel gets the same range in the layer that writes it and those that read it."""
    assert group.source is not None
    weight, axis = group.source.parts[0]
    rows = program.weight(weight).to(device).float().movedim(axis, 0).flatten(1).abs().amax(dim=1)
    columns = column_sizes(program, group, device)
    return torch.where((rows > 0) & (columns > 0), (rows / columns).sqrt(), 1).clamp(1e-3, 1e3)


class ScaleSearch:
    def __init__(
        self, program: Program, group: ScaleGroup, stats: Mapping[fx.Node, ChannelStats], device: torch.device
    ) -> None:
        self.program, self.group, self.stats, self.device = program, group, stats, device
        self.largest = self._inputs("largest")

    def _inputs(self, figure: str) -> Tensor:
        return _over_sinks(self.group, lambda sink: getattr(self.stats[sink.layer], figure))

    def smooth(self, config: SmoothQuantConfig) -> Tensor:
        """Xiao et al., 2022. A channel that is dead on either side is left alone."""
        columns = column_sizes(self.program, self.group, self.device)
        scales = (self.largest**config.alpha / columns ** (1 - config.alpha)).clamp(
            min=config.scale_clamp_min
        )
        return torch.where((self.largest > 0) & (columns > 0), scales, 1)

    def best(self, config: AutoSmoothQuantConfig | AWQConfig, world: World) -> tuple[Tensor, str] | None:
        """The candidate with the least output error and its description, or None if no scaling is best."""
        power = _LOSS_POWERS[config.compute_scale_loss] if isinstance(config, AutoSmoothQuantConfig) else 2.0
        sinks = [
            _SinkError(self.program, sink, self.stats[sink.layer], self.device, power)
            for sink in self.group.sinks
        ]
        candidates = [(torch.ones_like(self.largest), "none"), *self._candidates(config)]
        errors = world.map(lambda candidate: sum(sink.error(candidate[0]) for sink in sinks), candidates)
        best = errors.index(min(errors))
        return candidates[best] if best else None

    def _candidates(self, config: AutoSmoothQuantConfig | AWQConfig) -> Iterator[tuple[Tensor, str]]:
        # (inputs, their powers, the powers of the weights)
        families = [("largest", [step / 10 for step in range(1, 10)], [0.0])]
        if isinstance(config, AWQConfig):
            families = [("mean_magnitude", [step / 20 for step in range(1, 20)], [0.0])]
        elif config.wide_search:
            families = [
                ("largest", [0.3, 0.5, 0.7, 0.9], [0.0, 0.5]),
                ("root_mean_square", [0.25, 0.5, 0.7], [0.0, 0.5]),
            ]
        columns = _floored(column_sizes(self.program, self.group, self.device, squares=True))
        is_used = self.largest > 0
        if not is_used.any():
            return
        for figure, strengths, weight_powers in families:
            inputs = _floored(self._inputs(figure))
            for strength in strengths:
                for weight_power in weight_powers:
                    scales = inputs**strength / columns**weight_power
                    scales = scales / (scales[is_used].max() * scales[is_used].min()).sqrt()
                    yield torch.where(is_used, scales, 1), f"strength {strength:g}"


def _floored(sizes: Tensor) -> Tensor:
    return (sizes / sizes.max().clamp(min=1e-30)).clamp(min=1e-4)


class _SinkError:
    """One sink's output error on sampled tokens, with its weights and inputs rounded to nearest."""

    def __init__(
        self, program: Program, sink: Sink, stats: ChannelStats, device: torch.device, power: float
    ) -> None:
        self.sink, self.stats, self.power, self.plan = sink, stats, power, plan_of(sink.layer)
        self.rows, self.importance = stats.sample()
        self.stack = _stack(program, sink, device)
        self.shape = list(program.weight(weight_of(sink.layer)).shape)
        self.share = 1.0
        grid = self.plan.weight.grid if self.plan.weight else None
        if kind_of(sink.layer) == "linear" and (
            grid is None or (grid.scope, grid.axes) in (("group", (1,)), ("channel", (0,)))
        ):
            self.stack = self.stack[:, :: max(self.shape[0] // _SAMPLED_ROWS, 1)].contiguous()
            self.share, self.shape[0] = self.shape[0] / self.stack.shape[1], self.stack.shape[1]
        self.expected = matmul(self.rows, self.stack.mT)

    def error(self, scales: Tensor) -> float:
        columns = _per_column(self.sink, scales, self.stack)
        stack, rows = _rotated(self.sink, self.stack * columns), _rotated(self.sink, self.rows / columns)
        if self.plan.weight is not None:
            stack = fake_quantize_dynamic(stack.reshape(self.shape), self.plan.weight.grid).reshape(
                stack.shape
            )
        if self.plan.input is not None:
            rows = self._rounded(rows, scales, self.plan.input)
        error = (matmul(rows, stack.mT) - self.expected).abs_().pow_(self.power).mul_(self.importance)
        return self.share * float(precise_sum(error).nan_to_num(torch.inf))

    def _rounded(self, rows: Tensor, scales: Tensor, quantizer: Quantizer) -> Tensor:
        grid: Grid = quantizer.grid
        if grid.scope != "tensor":
            is_channel = grid.scope == "channel"
            return fake_quantize_dynamic(
                rows, dataclasses.replace(grid, axes=(0, 2) if is_channel else (-1,))
            )
        # The sample misses the rare tokens that set a tensor's range, so it comes from all the data.
        own = torch.cat([scales, scales.new_ones(1)])[self.sink.channels.to(scales.device)]
        if self.sink.entry is self.sink.layer:
            low, high = (self.stats.low / own).min(), (self.stats.high / own).max()
        else:
            extremes = _rotated(self.sink, self.stats.peaks / own)
            low, high = torch.minimum(extremes.min(), rows.min()), torch.maximum(extremes.max(), rows.max())
        return fake_quantize(rows, grid, fit_range(low, high, grid))
