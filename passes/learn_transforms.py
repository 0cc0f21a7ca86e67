"""Learns how to transform each coarsely rounded input, from the gradients of the model's output."""

from __future__ import annotations

import torch
from torch import Tensor, fx

from fxquant.analysis.hints import hinted_groups
from fxquant.analysis.scale_groups import ScaleGroup, find_scale_groups
from fxquant.calibration.backprop import why_gradients_fail
from fxquant.calibration.channel_scales import apply_scales
from fxquant.calibration.input_samples import InputSamples
from fxquant.calibration.validation import compared_results
from fxquant.config.algorithms import LearnedTransformConfig
from fxquant.ir import ops
from fxquant.ir.layers import add_transforms, first_name, kind_of, plan_of, weight_of
from fxquant.ir.originals import Change, add_change
from fxquant.ir.program import Program, argument
from fxquant.ir.runner import Context, Pass
from fxquant.ir.transforms import Kroneckers, Rescalings
from fxquant.ir.types import dtype_of, infer_node
from fxquant.numerics.kronecker import factor_sizes, for_weights, kronecker_transform
from fxquant.numerics.learned_transform import Transform, TransformProblem
from fxquant.runs.progress import progress

_HELD_OUT_EVERY = 4  # batches
# The scales, any factors, and the share of the error that is left.
Learned = tuple[Tensor, tuple[Tensor, Tensor] | None, float]


class LearnTransforms(Pass):
    """For each group of linear layers that share a dynamically rounded input:

    - A scale for each channel is folded into the weights that make it, or else multiplied at run time.
    - Two small matrices follow at run time, if the target allows that and they take 5% more off the error.
    - Either is kept only if it helps on batches that it was not learned on.
    """

    name = "learned_transform"
    preserves_outputs = True
    requires = ("annotations", "float", "data")

    def __init__(self, config: LearnedTransformConfig) -> None:
        self.config = config

    def run(self, program: Program, context: Context) -> None:
        is_online = self.config.online_scales
        if is_online is None:
            is_online = context.config.runs_online_ops and not context.config.all_operators
        groups = self._groups(program, context, is_online=is_online)
        if not groups or not compared_results(program):
            self.record(program, "fallback", "the model", "no linear layer has a dynamically rounded input")
            return
        try:
            learned = context.resume.step(
                "transforms", lambda: context.world.agree(self._learn(program, groups, context, is_online))
            )
        except RuntimeError as error:
            self.record(program, "fallback", "the model", why_gradients_fail(error))
            return
        all_scales, all_factors = {}, {}
        for group, own in zip(groups, learned, strict=True):
            if own is None or not apply_scales(program, group, own[0]):
                self.record(
                    program, "skipped", group.name, "no gain on held-out data, or too few batches to tell"
                )
                continue
            all_scales[first_name(group.layers)], factors, share = own
            if factors:
                all_factors[first_name(group.layers)] = _apply_factors(program, group.layers, *factors)
            kind = "scales and matrices" if factors else "scales"
            self.record(program, "changed", group.name, f"{kind}, which leave {share:.0%} of the error")
        made: list[Rescalings | Kroneckers] = []
        if all_scales:
            made.append(Rescalings(all_scales))
        if all_factors:
            made.append(Kroneckers(all_factors))
        add_transforms(program, *made)

    def _groups(self, program: Program, context: Context, *, is_online: bool) -> list[ScaleGroup]:
        analysis = find_scale_groups(program)
        hinted, groups = hinted_groups(program, context.table, self.config, analysis), []
        for group, obstacle in [*((group, None) for group in analysis.groups), *analysis.unfoldable]:
            quantizers = [plan_of(layer).input for layer in group.layers]
            if not any(own and own.is_dynamic for own in quantizers):
                continue
            is_plain = all(kind_of(layer) == "linear" for layer in group.layers)
            if hinted is not None and group not in hinted:
                self.record(program, "skipped", group.name, "the hints leave it out")
            elif not is_plain or len({(x.args[0], plan_of(x).input) for x in group.layers}) > 1:
                self.record(
                    program, "skipped", group.name, "its layers are not linear ones that share one input"
                )
            elif obstacle and not is_online:
                self.record(program, "skipped", group.name, obstacle)
            else:
                groups.append(group)
        return groups

    def _learn(
        self, program: Program, groups: list[ScaleGroup], context: Context, is_online: bool
    ) -> list[Learned | None]:
        samples = InputSamples(program, [group.layers[0].all_input_nodes[0] for group in groups], context)
        generator, found = torch.Generator().manual_seed(context.config.seed), list[Learned | None]()
        for group in progress(groups, "Learning transforms"):
            batches = samples.take(group.layers[0].all_input_nodes[0])
            problem = _problem(program, group, batches, is_online) if len(batches) > 1 else None
            solved = problem and problem.solve(self.config.steps, generator)
            found.append(_on_cpu(*solved) if solved else None)
        return found


def _problem(program: Program, group: ScaleGroup, batches: list[Tensor], is_online: bool) -> TransformProblem:
    sink, device = group.sinks[0], batches[0].device
    plan, fitted = plan_of(sink.layer), [x for index, x in enumerate(batches) if index % _HELD_OUT_EVERY]
    assert plan.input is not None
    return TransformProblem(
        fitted=torch.cat(fitted, dim=1),
        held_out=torch.cat(batches[::_HELD_OUT_EVERY], dim=1),
        weight=torch.cat([program.weight(weight_of(layer)).to(device).float() for layer in group.layers]),
        input_grid=plan.input.grid,
        weight_grid=plan.weight.grid if plan.weight else None,
        block=1 if sink.entry is sink.layer else argument(sink.entry, "block"),
        channels=sink.channels.to(device),
        scale_count=group.width,
        sizes=factor_sizes(len(sink.channels)) if is_online else None,
    )


def _on_cpu(transform: Transform, share: float) -> Learned:
    factors = transform.factors and (transform.factors[0].cpu(), transform.factors[1].cpu())
    return transform.scales.cpu(), factors, share


def replay(program: Program, kroneckers: Kroneckers) -> list[str]:
    """Applies the factors again, to another annotated program of the model. Returns the places that it lacks."""
    groups = {first_name(group.layers): group for group in find_scale_groups(program).all_groups}
    missing = []
    for name, (left, right) in kroneckers.factors.items():
        group = groups.get(name)
        if group is None or len(group.sinks[0].channels) != len(left) * len(right):
            missing.append(name)
        else:
            _apply_factors(program, group.layers, left, right)
    return missing


def _apply_factors(
    program: Program, layers: list[fx.Node], left: Tensor, right: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the factors as they are stored, which is what the weights must undo."""
    first = min(layers)
    stored = [x.to(dtype_of(first)).contiguous() for x in (left, right)]
    constants = [
        infer_node(program, program.add_weight(f"{first.name}_{side}", x.to(program.device)))
        for side, x in zip(("left", "right"), stored, strict=True)
    ]
    turned = infer_node(program, program.insert_before(first, ops.kronecker, first.args[0], *constants))
    left, right = (x.float() for x in stored)
    inverses = [x.float() for x in for_weights(left.double(), right.double())]
    for layer in layers:
        layer.update_arg(0, turned)
        weight = program.weight(weight_of(layer)).float()
        program.set_weight(
            weight_of(layer), kronecker_transform(weight, *(x.to(weight.device) for x in inverses))
        )
        add_change(layer, Change("input", torch.ones(1), left=left, right=right))
    return left, right
