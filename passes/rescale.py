"""Moves per-channel scales from activations to weights, or between layers, along the graph's scale groups."""

from __future__ import annotations

import functools

import torch
from torch import Tensor, fx

from fxquant.analysis.hints import hinted_groups
from fxquant.analysis.labels import NONE
from fxquant.analysis.scale_groups import ScaleGroup, find_scale_groups
from fxquant.calibration.channel_stats import ChannelSurvey
from fxquant.calibration.scale_search import ScaleSearch, equalizing_scales, scaled_weight
from fxquant.config.algorithms import (
    AutoSmoothQuantConfig,
    AWQConfig,
    EqualizationConfig,
    ScalingConfig,
    SmoothQuantConfig,
)
from fxquant.ir.layers import channel_axis, plan_of, weight_of
from fxquant.ir.ops import aten
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass
from fxquant.ir.types import dtype_of
from fxquant.runs.progress import progress


class Rescale(Pass):
    preserves_outputs = True

    def __init__(self, config: ScalingConfig) -> None:
        self.config, self.name = config, config.name

    def run(self, program: Program, context: Context) -> None:
        config, groups = self.config, self._groups(program, context)
        if isinstance(config, EqualizationConfig):
            self._equalize(program, groups, config, context)
            return
        groups.sort(key=lambda group: max(sink.entry for sink in group.sinks))
        survey = ChannelSurvey(program, [sink.layer for group in groups for sink in group.sinks], context)
        online: list[tuple[ScaleGroup, Tensor]] = []
        for group in progress(groups, "Scaling channels"):
            chosen = context.resume.step(
                "scales", functools.partial(self._choose, program, group, survey, context)
            )
            survey.forget([sink.layer for sink in group.sinks])
            if chosen is None:
                self.record(program, "skipped", group.name, "no scaling did better than none")
            elif (inverse := apply_scales(program, group, chosen[0].to(context.device))) is not None:
                online += [(group, inverse)] if group.source is None else []
                self.record(program, "changed", group.name, chosen[1])
            else:
                self.record(
                    program, "skipped", group.name, "the scaled weights would leave the model's float range"
                )
        for group, inverse in online:  # last, as the survey runs on the graph as it was
            entries = [sink.entry for sink in group.sinks]
            multiply_at_run_time(program, entries, inverse, channel_axis(group.sinks[0].layer))

    def _choose(
        self, program: Program, group: ScaleGroup, survey: ChannelSurvey, context: Context
    ) -> tuple[Tensor, str] | None:
        config = self.config
        search = ScaleSearch(program, group, survey.of([sink.layer for sink in group.sinks]), context.device)
        if isinstance(config, SmoothQuantConfig):
            return context.world.agree((search.smooth(config), f"alpha {config.alpha:g}"))
        assert isinstance(config, (AutoSmoothQuantConfig, AWQConfig))
        return context.world.agree(search.best(config, context.world))

    def _groups(self, program: Program, context: Context) -> list[ScaleGroup]:
        """The groups that reach a quantized layer, and that the hints and the target allow."""
        analysis = find_scale_groups(program)
        hinted = hinted_groups(program, self.config, analysis)
        groups = []
        for group, obstacle in [*((group, None) for group in analysis.groups), *analysis.unfoldable]:
            plans = [plan_of(sink.layer) for sink in group.sinks]
            has_inputs = any(plan.input for plan in plans)
            # An 8-bit weight with float inputs, such as a head's, has nothing to gain.
            if not has_inputs and not any(
                plan.weight and self._helps(plan.weight.grid.format.bits) for plan in plans
            ):
                continue
            is_online = self.config.online_scales
            is_online = has_inputs and context.config.runs_online_ops if is_online is None else is_online
            if hinted is not None and group not in hinted:
                self.record(program, "skipped", group.name, "the hints leave it out")
            elif obstacle and (not is_online or isinstance(self.config, EqualizationConfig)):
                self.record(program, "skipped", group.name, obstacle)
            else:
                groups.append(group)
        if not groups:
            self.record(program, "fallback", "the model", "there is nothing to scale, so it is unchanged")
        return groups

    def _helps(self, bits: int) -> bool:
        return bits < 8 or not isinstance(self.config, (AutoSmoothQuantConfig, AWQConfig))

    def _equalize(
        self, program: Program, groups: list[ScaleGroup], config: EqualizationConfig, context: Context
    ) -> None:
        pairs = [group for group in groups if group.source and group.source.is_layer]
        touched = {weight_of(sink.layer) for group in pairs for sink in group.sinks}
        touched |= {weight for group in pairs if group.source for weight, _ in group.source.parts}
        dtypes = {str(weight.target): program.weight(weight).dtype for weight in touched}
        # In float32 meanwhile, so that 16-bit weights are rounded once and not in every round.
        program.weights |= {name: program.paged(program.weights[name].float()) for name in dtypes}
        for _ in range(config.iterations):  # a layer in two groups is pulled both ways until they settle
            moved = 0.0
            for group in pairs:
                scales = equalizing_scales(program, group, context.device)
                if apply_scales(program, group, scales) is not None:
                    moved = max(moved, float(scales.log().abs().max()))
            if moved < 1e-2:
                break
        program.weights |= {name: program.paged(program.weights[name].to(dtypes[name])) for name in dtypes}
        for group in groups:
            is_pair = group in pairs
            self.record(
                program,
                "changed" if is_pair else "skipped",
                group.name,
                "" if is_pair else "its source is a norm",
            )


def apply_scales(program: Program, group: ScaleGroup, scales: Tensor) -> Tensor | None:
    """Returns the factors for the activations; None, changing nothing, where a result would overflow its dtype."""
    is_read = torch.zeros(group.width + 1, dtype=torch.bool)
    is_read[torch.cat([sink.channels for sink in group.sinks])] = True
    scales = torch.where(is_read[:NONE].to(scales.device), scales, 1)
    dtype = dtype_of(group.sinks[0].layer)
    inverse = (1 / scales).to(dtype)
    if group.source is None:  # the weights must undo the multiplier as it is stored
        scales = 1 / inverse.float()
    values = {weight_of(sink.layer): scaled_weight(program, sink, scales) for sink in group.sinks}
    for weight, axis in group.source.parts if group.source else ():
        value = values.get(weight, program.weight(weight).to(scales.device).float())
        values[weight] = (value.movedim(axis, -1) / scales).movedim(-1, axis)
    if not all(bool(x.to(dtype).isfinite().all()) for x in (scales, inverse, *values.values())):
        return None
    for weight, value in values.items():
        program.set_weight(weight, value)
    return inverse


def multiply_at_run_time(program: Program, readers: list[fx.Node], factors: Tensor, axis: int) -> None:
    first = min(readers)
    constant = program.add_weight(
        f"{first.name}_smoothing", factors.view(-1, *[1] * (-1 - axis)).to(program.device)
    )
    scaled = program.insert_before(first, aten.mul.Tensor, first.args[0], constant)
    for reader in readers:
        reader.update_arg(0, scaled)
