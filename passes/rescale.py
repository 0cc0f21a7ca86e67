"""Moves per-channel scales from activations to weights, or between layers, along the graph's scale groups."""

from __future__ import annotations

import functools

from torch import Tensor

from fxquant.analysis.hints import hinted_groups
from fxquant.analysis.scale_groups import ScaleGroup, find_scale_groups
from fxquant.calibration.channel_scales import apply_scales, divide_at_run_time, scale_weights
from fxquant.calibration.channel_stats import ChannelSurvey
from fxquant.calibration.scale_search import ScaleSearch, equalizing_scales
from fxquant.config.algorithms import (
    AutoSmoothQuantConfig,
    AWQConfig,
    EqualizationConfig,
    ScalingConfig,
    SmoothQuantConfig,
)
from fxquant.ir.layers import add_transforms, first_name, plan_of, weight_of
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass
from fxquant.ir.transforms import Rescalings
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
            elif (scales := scale_weights(program, group, chosen[0].to(context.device))) is not None:
                applied[group] = scales
                self.record(program, "changed", group.name, chosen[1])
            else:
                self.record(
                    program, "skipped", group.name, "the scaled weights would leave the model's float range"
                )
        for group, scales in applied.items():  # last, as the survey runs on the graph as it was
            divide_at_run_time(program, group, scales)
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
                if (used := scale_weights(program, group, scales)) is not None:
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
