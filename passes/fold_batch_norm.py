"""Folds each BatchNorm into the layer before it."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor, fx

from fxquant.ir.annotations import module_of
from fxquant.ir.dataflow import sole_user
from fxquant.ir.layers import bias_of, kind_of, takes_bias, weight_of
from fxquant.ir.ops import aten
from fxquant.ir.originals import Change, add_change
from fxquant.ir.program import Origin, Program, argument, set_argument
from fxquant.ir.runner import Context, Pass
from fxquant.ir.types import infer_node, rank_of

_STATISTICS = ("weight", "bias", "running_mean", "running_var")


class FoldBatchNorm(Pass):
    """Folds a norm with fixed statistics that alone reads a convolution or a linear layer, along its output
    channels, where all weights are constants. Any other is reported.
    """

    name = "fold_batch_norm"
    preserves_outputs = True

    def run(self, program: Program, context: Context) -> None:
        # A layer and norm that are called twice are folded once, and go on sharing their weight.
        folded: dict[tuple[object, ...], tuple[fx.Node, fx.Node, Change]] = {}
        for norm in program.calls(aten.batch_norm.default):
            layer, subject = argument(norm, "input"), module_of(norm) or norm.name
            if reason := _obstacle(program, layer, norm):
                self.record(program, "skipped", subject, reason)
                continue
            key = (weight_of(layer), bias_of(layer), *norm.args[1:])
            if key not in folded:
                folded[key] = _fold(program, layer, norm)
            weight, bias, change = folded[key]
            if (origin := program.origin(weight_of(layer))) and origin.part is None:
                add_change(layer, change)
            set_argument(layer, "weight", weight)
            set_argument(layer, "bias", bias)
            program.replace(norm, layer)
            self.record(program, "changed", subject, f"folded into {module_of(layer) or layer.name}")


def _obstacle(program: Program, layer: fx.Node, norm: fx.Node) -> str | None:
    if argument(norm, "training") or argument(norm, "running_mean") is None:
        return "it uses each batch's own statistics"
    if not takes_bias(layer):
        return "it does not follow a convolution or a linear layer"
    if rank_of(layer) != rank_of(weight_of(layer)):
        return "it normalizes another axis than the layer's output channels"
    if sole_user(layer) is not norm:
        return "the layer's output has other users"
    tensors = [weight_of(layer), bias_of(layer), *(argument(norm, name) for name in _STATISTICS)]
    if any(tensor is not None and program.constant(tensor) is None for tensor in tensors):
        return "its weights are computed at run time"
    return None


def _fold(program: Program, layer: fx.Node, norm: fx.Node) -> tuple[fx.Node, fx.Node, Change]:
    def value(node: object, default: float) -> Tensor:
        return torch.tensor(default) if node is None else program.weight(node).float()

    weight_node, weight = weight_of(layer), program.weight(weight_of(layer))
    norm_weight, shift, mean, variance = (argument(norm, name) for name in _STATISTICS)
    scale = value(norm_weight, 1.0) * (value(variance, 1.0) + argument(norm, "eps")).rsqrt()
    bias = (value(bias_of(layer), 0.0) - value(mean, 0.0)) * scale + value(shift, 0.0)
    spatial = [1] * (weight.dim() - 2)
    if kind_of(layer) == "conv_transpose":  # [in, out / groups, ...]
        groups = argument(layer, "groups")
        scaled = (weight.unflatten(0, (groups, -1)) * scale.view(groups, 1, -1, *spatial)).flatten(0, 1)
    else:
        scaled = weight * scale.view(-1, 1, *spatial)
    origin = program.origin(weight_node)
    origin = origin and dataclasses.replace(origin, part=origin.part or "")
    bias_name = f"{module_of(layer) or layer.name}.bias"
    new_weight = program.add_weight(weight_node.target, scaled.to(weight.dtype), origin)
    new_bias = program.add_weight(bias_name, bias.to(weight.dtype), Origin((bias_name,), part=""))
    return infer_node(program, new_weight), infer_node(program, new_bias), Change("output", scale, bias)
