"""Keeps a head's loudest input channels from setting the scale with which the others are rounded.

A head's errors go straight into the logits. Where the last norm has a few huge gains, its loud channels and the rest
become two rows, each rounded on its own, and their products are added. The weights are still read only once.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.analysis.scale_groups import gain_of
from fxquant.backends.lowering import STEP
from fxquant.config.dtypes import Role
from fxquant.ir.dataflow import LAYOUT_OPS
from fxquant.ir.layers import bias_of, quantized_weight, weight_of
from fxquant.ir.ops import aten
from fxquant.ir.program import Event, Program, argument
from fxquant.ir.types import dtype_of, infer_node, shape_of

_LOUD = 4.0  # times the median gain
_PICKS = (*LAYOUT_OPS, aten.index.Tensor, aten.to.dtype)


def split_heads(program: Program) -> None:
    for node in program.calls(aten.linear.default):
        layer = node.meta.get("layer")
        if layer and layer.role is Role.head and quantized_weight(program, weight_of(node)):
            gain = _gain_before(program, node)
            if gain is not None and (is_loud := gain.abs() > _LOUD * gain.abs().median()).any():
                _split(program, node, is_loud)
                detail = f"its {int(is_loud.sum())} loudest input channels are rounded apart from the rest"
                program.events.append(Event(STEP, "note", layer.name, detail))


def _gain_before(program: Program, head: fx.Node) -> Tensor | None:
    source: Any = head.args[0]
    while source.target in _PICKS:
        source = source.args[0]
    if source.target is aten.layer_norm.default:
        gain = program.constant(argument(source, "weight"))
    else:
        gain = program.constant(found[1]) if (found := gain_of(program, source)) else None
    return gain.flatten() if gain is not None and gain.numel() == shape_of(head.args[0])[-1] else None


def _split(program: Program, head: fx.Node, is_loud: Tensor) -> None:
    def call(target: Any, *args: Any) -> fx.Node:
        return infer_node(program, program.insert_before(head, target, *args))

    masks = program.add_weight("head_masks", torch.stack([is_loud, ~is_loud]).to(dtype_of(head)))
    rows = call(aten.mul.Tensor, call(aten.unsqueeze.default, head.args[0], -2), infer_node(program, masks))
    products = call(aten.linear.default, rows, weight_of(head))
    products.meta["layer"] = head.meta["layer"]
    terms = [*(call(aten.select.int, products, -2, row) for row in (0, 1)), *filter(None, [bias_of(head)])]
    program.replace(head, functools.reduce(functools.partial(call, aten.add.Tensor), terms))
