"""Moves per-channel scales from activations to weights, or between layers, along the graph's scale groups."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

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
from fxquant.ir.layers import add_transforms, channel_axis, first_name, plan_of, weight_of
from fxquant.ir.ops import aten
from fxquant.ir.originals import Change, add_change
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass
from fxquant.ir.transforms import Rescalings
from fxquant.ir.types import dtype_of
from fxquant.runs.progress import progress


class Rescale(Pass):
    """Scales each group that reaches a quantized layer, and records the scales in the program.

    - A scale is folded into the weights that make the group's channels, where there are any.
    - Otherwise it is a multiplication at run time, if the config and the target allow one.
    - Equalization takes no data, and scales only between two layers.
    """

    preserves_outputs = True
    requires = ("annotations", "float")

    def __init__(self, config: ScalingConfig) -> None:
        self.config, self.name = config, config.name

    def run(self, program: Program, context: Context) -> None:
        groups = self._groups(program, context)
        if isinstance(self.config, EqualizationConfig):
            applied = self._equalize(program, groups, self.config, context)
        else:
            applied = self._smooth(program, groups, context)
        if scales := {first_name(group.layers): own.cpu() for group, own in applied.items()}:
            add_transforms(program, Rescalings(scales))

    def _smooth(
        self, program: Program, groups: list[ScaleGroup], context: Context
    ) -> dict[ScaleGroup, Tensor]:
        groups.sort(key=lambda group: max(sink.entry for sink in group.sinks))
        survey = ChannelSurvey(program, [layer for group in groups for layer in group.layers], context)
        applied = {}
        for group in progress(groups, "Scaling channels"):
            chosen = context.resume.step(
                "scales", functools.partial(self._choose, program, group, survey, context)
            )
            survey.forget(group.layers)
            if chosen is None:
                self.record(program, "skipped", group.name, "no scaling did better than none")
            elif (scales := _scale_weights(program, group, chosen[0].to(context.device))) is not None:
                applied[group] = scales
                self.record(program, "changed", group.name, chosen[1])
            else:
                self.record(
                    program, "skipped", group.name, "the scaled weights would leave the model's float range"
                )
        for group, scales in applied.items():  # last, as the survey runs on the graph as it was
            _divide_at_run_time(program, group, scales)
        return applied

    def _choose(
        self, program: Program, group: ScaleGroup, survey: ChannelSurvey, context: Context
    ) -> tuple[Tensor, str] | None:
        config = self.config
        stats = survey.of(group.layers)
        if not all(own.samples for own in stats.values()):  # in a branch that the data does not take
            return None
        search = ScaleSearch(program, group, stats, context.device)
        if isinstance(config, SmoothQuantConfig):
            return context.world.agree((search.smooth(config), f"alpha {config.alpha:g}"))
        assert isinstance(config, (AutoSmoothQuantConfig, AWQConfig))
        return context.world.agree(search.best(config, context.world))

    def _groups(self, program: Program, context: Context) -> list[ScaleGroup]:
        """The groups that reach a quantized layer, and that the hints and the target allow."""
        analysis = find_scale_groups(program)
        hinted = hinted_groups(program, context.table, self.config, analysis)
        groups = []
        for group, obstacle in [*((group, None) for group in analysis.groups), *analysis.unfoldable]:
            plans = [plan_of(layer) for layer in group.layers]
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
        if not groups and hinted != set():  # the hints may name only other parts of the model
            self.record(program, "fallback", "the model", "there is nothing to scale, so it is unchanged")
        return groups

    def _helps(self, bits: int) -> bool:
        return bits < 8 or not isinstance(self.config, (AutoSmoothQuantConfig, AWQConfig))

    def _equalize(
        self, program: Program, groups: list[ScaleGroup], config: EqualizationConfig, context: Context
    ) -> dict[ScaleGroup, Tensor]:
        pairs = [group for group in groups if group.source and group.source.is_layer]
        touched = {weight_of(sink.layer) for group in pairs for sink in group.sinks}
        touched |= {weight for group in pairs if group.source for weight, _ in group.source.parts}
        dtypes = {str(weight.target): program.weight(weight).dtype for weight in touched}
        # In float32 meanwhile, so that 16-bit weights are rounded once and not in every round.
        program.weights |= {name: program.paged(program.weights[name].float()) for name in dtypes}
        applied: dict[ScaleGroup, Tensor] = {}
        for _ in range(config.iterations):  # a layer in two groups is pulled both ways until they settle
            moved = 0.0
            for group in pairs:
                scales = equalizing_scales(program, group, context.device)
                if (used := _scale_weights(program, group, scales)) is not None:
                    applied[group] = applied.get(group, 1) * used
                    moved = max(moved, float(scales.log().abs().max()))
            if moved < 1e-2:
                break
        program.weights |= {name: program.paged(program.weights[name].to(dtypes[name])) for name in dtypes}
        for group in groups:
            if group in pairs:
                self.record(program, "changed", group.name)
            else:
                self.record(program, "skipped", group.name, "its source is a norm")
        return applied


def replay(program: Program, rescalings: Rescalings) -> list[str]:
    """Applies the scales again, to another annotated program of the model. Returns the places that it lacks."""
    groups = {first_name(group.layers): group for group in find_scale_groups(program).all_groups}
    missing = []
    for name, scales in rescalings.scales.items():
        group = groups.get(name)
        if group is None or len(scales) != group.width or not apply_scales(program, group, scales):
            missing.append(name)
    return missing


def apply_scales(program: Program, group: ScaleGroup, scales: Tensor) -> bool:
    """Whether they could be applied."""
    used = _scale_weights(program, group, scales.to(program.device))
    if used is not None:
        _divide_at_run_time(program, group, used)
    return used is not None


def _scale_weights(program: Program, group: ScaleGroup, scales: Tensor) -> Tensor | None:
    """Returns the scales as they were used; None, changing nothing, where a result would overflow its dtype."""
    is_read = torch.zeros(group.width + 1, dtype=torch.bool)
    is_read[torch.cat([sink.channels for sink in group.sinks])] = True
    scales = torch.where(is_read[:NONE].to(scales.device), scales, 1)
    inverse = _inverse(group, scales)
    # The weights must undo a run-time multiplier as it is stored.
    exact = scales if group.source else 1 / inverse.float()
    values = {weight_of(sink.layer): scaled_weight(program, sink, exact) for sink in group.sinks}
    if group.source is not None:
        for weight, axis in group.source.parts:
            value = values.get(weight, program.weight(weight).to(scales.device).float())
            values[weight] = (value.movedim(axis, -1) / scales).movedim(-1, axis)
    if not all(bool(x.to(inverse.dtype).isfinite().all()) for x in (exact, inverse, *values.values())):
        return None
    for weight, value in values.items():
        program.set_weight(weight, value)
    for sink in group.sinks:
        factors = torch.cat([exact.cpu(), torch.ones(1)])[sink.channels]  # NONE picks the last
        add_change(sink.layer, Change("input", factors), before_last=sink.entry is not sink.layer)
    if group.source is not None and group.source.is_layer:
        for layer in group.source.calls:
            add_change(layer, Change("output", 1 / scales.cpu()))
    return scales


def _inverse(group: ScaleGroup, scales: Tensor) -> Tensor:
    return (1 / scales).to(dtype_of(group.layers[0]))


def _divide_at_run_time(program: Program, group: ScaleGroup, scales: Tensor) -> None:
    """Only where the group has no source, whose weights would have taken the scales."""
    if group.source is not None:
        return
    readers = [sink.entry for sink in group.sinks]
    first, axis = min(readers), channel_axis(group.layers[0])
    factors = _inverse(group, scales).view(-1, *[1] * (-1 - axis))
    constant = program.add_weight(f"{first.name}_smoothing", factors.to(program.device))
    scaled = program.insert_before(first, aten.mul.Tensor, first.args[0], constant)
    for reader in readers:
        reader.update_arg(0, scaled)
