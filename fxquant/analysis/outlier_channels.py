"""Heads that read a norm with a few huge weights, as GPT-2's does. Errors in those channels rule the logits."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor, fx

from fxquant.analysis.scale_groups import norm_weight_of
from fxquant.config.dtypes import Role
from fxquant.ir.dataflow import LAYOUT_OPS
from fxquant.ir.layers import LAYER
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument
from fxquant.ir.types import shape_of

_OUTLIER = 4.0  # times the median weight
_PICKS = (*LAYOUT_OPS, aten.index.Tensor, aten.to.dtype)


class OutlierHead(NamedTuple):
    node: fx.Node
    norm_weight: Tensor  # the magnitude for each input channel
    is_outlier: Tensor


def outlier_heads(program: Program) -> list[OutlierHead]:
    found = []
    for node in program.calls(aten.linear.default):
        layer = LAYER.get(node)
        weight = _norm_weight_before(program, node) if layer and layer.role is Role.head else None
        if weight is not None and not weight.is_meta:
            weight = weight.float().abs()
            if (is_outlier := weight > _OUTLIER * weight.median()).any():
                found.append(OutlierHead(node, weight, is_outlier))
    return found


def _norm_weight_before(program: Program, head: fx.Node) -> Tensor | None:
    source = head.all_input_nodes[0]
    while source.target in _PICKS:
        source = source.all_input_nodes[0]
    if source.target is aten.layer_norm.default:
        weight = program.constant(argument(source, "weight"))
    else:
        weight = program.constant(found[1]) if (found := norm_weight_of(program, source)) else None
    return weight.flatten() if weight is not None and weight.numel() == shape_of(head.args[0])[-1] else None
