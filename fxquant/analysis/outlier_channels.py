"""Heads that read a norm with a few huge gains, as GPT-2's does. Errors in those channels rule the logits."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, fx

from fxquant.analysis.scale_groups import norm_weight_of
from fxquant.config.dtypes import Role
from fxquant.ir.dataflow import LAYOUT_OPS
from fxquant.ir.layers import LAYER
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument
from fxquant.ir.types import shape_of

_OUTLIER = 4.0  # times the median gain
_PICKS = (*LAYOUT_OPS, aten.index.Tensor, aten.to.dtype)


class OutlierHead(NamedTuple):
    node: fx.Node
    gain: Tensor  # the magnitude for each input channel
    is_outlier: Tensor


def outlier_heads(program: Program) -> list[OutlierHead]:
    found = []
    for node in program.calls(aten.linear.default):
        layer = LAYER.get(node)
        gain = _gain_before(program, node) if layer and layer.role is Role.head else None
        if gain is not None and not gain.is_meta:
            gain = gain.float().abs()
            if (is_outlier := gain > _OUTLIER * gain.median()).any():
                found.append(OutlierHead(node, gain, is_outlier))
    return found


def _gain_before(program: Program, head: fx.Node) -> Tensor | None:
    source: Any = head.args[0]
    while source.target in _PICKS:
        source = source.args[0]
    if source.target is aten.layer_norm.default:
        gain = program.constant(argument(source, "weight"))
    else:
        gain = program.constant(found[1]) if (found := norm_weight_of(program, source)) else None
    return gain.flatten() if gain is not None and gain.numel() == shape_of(head.args[0])[-1] else None
