"""Scales a network's channels so that tensors with one scale each lose the least to rounding."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, fx

from fxquant.analysis.channel_classes import FIXED, ChannelClasses, channel_classes
from fxquant.analysis.integer_graph import shares_scale_with_input
from fxquant.calibration.channel_costs import ChannelCosts, channel_costs
from fxquant.calibration.im2col import group_count
from fxquant.config.dtypes import ScaleType
from fxquant.config.model import Config
from fxquant.errors import FxQuantError, first_line
from fxquant.ir.dataflow import CLAMPS, sole_user
from fxquant.ir.layers import Quantizer, add_transforms, bias_of, layer_nodes, layer_of, plan_of, weight_of
from fxquant.ir.originals import Change, add_change
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass
from fxquant.ir.transforms import Balancing
from fxquant.numerics.balancing import Term, balanced_scales
from fxquant.numerics.fitting import symmetric_steps


class Balance(Pass):
    """Finds one scale for each class of channels, for all layers at once, and folds the scales into their weights.

    - It counts the rounding of weights with one scale or one for each output, of biases, and of activations.
    - Where steps are powers of two, the channels then grow until they fill their ranges.
    """

    name = "balance"
    preserves_outputs = True
    requires = ("annotations", "float", "data")

    def run(self, program: Program, context: Context) -> None:
        classes = channel_classes(program)
        if classes.size == 1:
            self.record(program, "skipped", "the model", "no scale can pass from one layer to another")
            return
        try:
            scales, share = context.resume.step("balance", lambda: _chosen(program, classes, context))
        except RuntimeError as error:
            if isinstance(error, FxQuantError | torch.OutOfMemoryError):
                raise
            self.record(program, "fallback", "the model", f"its gradients fail ({first_line(error)})")
            return
        factors = {
            f"{layer_of(layer).name}.{side}": scales[classes.of[value]] ** power
            for layer in classes.layers
            for side, value, power in [("input", layer.all_input_nodes[0], -1), ("output", layer, 1)]
            if value in classes.of and classes.of[value].any()
        }
        trial = program.copy()
        replay(trial, Balancing(factors))
        if all(
            weight.isfinite().all()
            for name, weight in trial.weights.items()
            if weight is not program.weights[name]
        ):
            program.become(trial)
            add_transforms(program, Balancing(factors))
            detail = f"{classes.size - 1} channels; about {share:.0%} of the rounding noise is left"
            self.record(program, "changed", "the model", detail)
        else:
            self.record(
                program, "skipped", "the model", "the scaled weights would leave the model's float range"
            )


def replay(program: Program, balancing: Balancing) -> list[str]:
    """Multiplies the layers' channels by the factors. Returns the places that the program lacks."""
    left = dict(balancing.scales)
    for layer in layer_nodes(program):
        inputs, outputs = (left.pop(f"{layer_of(layer).name}.{side}", None) for side in ("input", "output"))
        if inputs is None and outputs is None:
            continue
        weight = program.weight(weight_of(layer))
        stack = _grouped(layer, weight.float())
        if inputs is not None:
            stack = stack * inputs.to(weight.device).view(len(stack), 1, -1, 1)
            add_change(layer, Change("input", inputs))
        if outputs is not None:
            stack = stack * outputs.to(weight.device).view(len(stack), -1, 1, 1)
            add_change(layer, Change("output", outputs))
            if (bias := bias_of(layer)) is not None:
                program.set_weight(bias, program.weight(bias).float() * outputs.to(weight.device))
        program.set_weight(weight_of(layer), stack.reshape(weight.shape))
    return list(left)


def _grouped(layer: fx.Node, weight: Tensor) -> Tensor:
    """[groups, outputs, inputs, places of the kernel]"""
    return weight.reshape(group_count(layer), -1, weight.shape[1], math.prod(weight.shape[2:]))


def _chosen(program: Program, classes: ChannelClasses, context: Context) -> tuple[Tensor, float]:
    values = _rounded_values(classes, context.config)
    watched = {
        *values,
        *values.values(),
        *classes.layers,
        *(layer.all_input_nodes[0] for layer in classes.layers),
    }
    costs = channel_costs(program, watched, context)
    terms = [
        term
        for layer in classes.layers
        if layer in costs
        for term in _layer_terms(program, layer, classes, costs)
    ]
    quantizer = next(filter(None, (plan_of(layer).input for layer in classes.layers)), None)
    for node, ranged in values.items():
        if quantizer is not None and quantizer.grid.scope == "tensor" and node in costs:
            terms.append(
                _vector_term(classes.of[node], costs[ranged].peaks, costs[node].nonzero_costs, quantizer)
            )
    return context.world.agree(
        balanced_scales(terms, classes.size) if terms else (torch.ones(classes.size), 1.0)
    )


def _rounded_values(classes: ChannelClasses, config: Config) -> dict[fx.Node, fx.Node]:
    """The activations that will be rounded, each with the one whose range it has."""
    rounded = {}
    for node in classes.of:
        user = sole_user(node)
        is_read = any(plan_of(reader).input for reader in node.users)
        is_written = plan_of(node).output or len(node.all_input_nodes) > 1 or node.target in CLAMPS
        is_written = is_written and (
            config.all_operators or any(plan_of(layer).output for layer in classes.layers)
        )
        if shares_scale_with_input(node, config):
            rounded[node] = node.all_input_nodes[0]
        elif is_read or (is_written and not (user and user.target in CLAMPS)):
            rounded[node] = node
    return rounded


def _layer_terms(
    program: Program, layer: fx.Node, classes: ChannelClasses, costs: Mapping[fx.Node, ChannelCosts]
) -> Iterator[Term]:
    plan, x, outputs = plan_of(layer), layer.all_input_nodes[0], classes.of[layer]
    if plan.weight and (plan.weight.grid.scope == "tensor" or plan.weight.grid.axes == (0,)):
        stack = _grouped(layer, program.weight(weight_of(layer)).float().cpu())
        inputs, groups = classes.of.get(x, torch.full([stack.shape[0] * stack.shape[2]], FIXED)), len(stack)
        energies = costs[x].mean_squares * stack.shape[3] / costs[x].batches
        yield Term(
            outputs.view(groups, -1),
            inputs.view(groups, -1),
            stack.abs().amax(dim=3) / _steps(plan.weight),
            costs[layer].costs.view(groups, -1),
            energies.view(groups, -1),
            plan.weight.grid.scope != "tensor",
            plan.weight.grid.scale_type is ScaleType.pof2,
        )
    if plan.bias and plan.bias.grid.scope == "tensor" and plan.bias.grid.format.bits <= 8:
        peaks = program.weight(bias_of(layer)).float().abs().cpu()
        yield _vector_term(outputs, peaks, costs[layer].shift_costs, plan.bias)


def _vector_term(classes: Tensor, peaks: Tensor, costs: Tensor, quantizer: Quantizer) -> Term:
    peaks, is_power = peaks[None, :, None] / _steps(quantizer), quantizer.grid.scale_type is ScaleType.pof2
    return Term(classes[None], torch.tensor([[FIXED]]), peaks, costs[None], torch.ones(1, 1), False, is_power)


def _steps(quantizer: Quantizer) -> float:
    """From zero to the largest value. An asymmetric grid is taken to serve values of one sign."""
    grid = quantizer.grid
    return symmetric_steps(grid)[0] if grid.symmetric else grid.highest - grid.lowest
