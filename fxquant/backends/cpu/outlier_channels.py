"""Keeps a head's outlier input channels from setting the scale with which the others are rounded.

Such channels shift all logits alike. That hides the noise from the kernels' own check, but not from a softmax. So where
the last norm has a few huge weights, their channels and the rest become two rows, each rounded on its own, and their
products are added. The weights are still read only once.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor, fx

from fxquant.analysis.outlier_channels import outlier_heads
from fxquant.backends.lowering import STEP
from fxquant.config.dtypes import Role
from fxquant.ir.dataflow import reach, value_inputs
from fxquant.ir.layers import LAYER, bias_of, kind_of, layer_of, quantized_weight, weight_of
from fxquant.ir.ops import aten
from fxquant.ir.program import Event, Program
from fxquant.ir.types import dtype_of, infer_node


def has_lone_head(program: Program) -> bool:
    """Whether a head is its graph's first layer. Its norm is then elsewhere, so outliers cannot be found."""
    heads = (
        node
        for node in program.calls(aten.linear.default)
        if LAYER.has(node) and layer_of(node).role is Role.head
    )
    return any(not any(map(kind_of, reach([head], value_inputs))) for head in heads)


def split_heads(program: Program) -> None:
    for node, _, is_outlier in outlier_heads(program):
        if quantized_weight(program, weight_of(node)):
            detail = f"its {int(is_outlier.sum())} outlier input channels are rounded apart from the rest"
            program.events.append(Event(STEP, "note", layer_of(node).name, detail))
            _split(program, node, is_outlier)


def _split(program: Program, head: fx.Node, is_outlier: Tensor) -> None:
    def call(target: fx.node.Target, *args: fx.node.Argument) -> fx.Node:
        return infer_node(program, program.insert_before(head, target, *args))

    masks = program.add_weight("head_masks", torch.stack([is_outlier, ~is_outlier]).to(dtype_of(head)))
    rows = call(aten.mul.Tensor, call(aten.unsqueeze.default, head.args[0], -2), infer_node(program, masks))
    products = call(aten.linear.default, rows, weight_of(head))
    LAYER.set(products, layer_of(head))
    terms = [*(call(aten.select.int, products, -2, row) for row in (0, 1)), *filter(None, [bias_of(head)])]
    program.replace(head, functools.reduce(functools.partial(call, aten.add.Tensor), terms))
