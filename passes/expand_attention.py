"""Writes fused attention out, so that its two matrix products can be quantized."""

from __future__ import annotations

import functools
import math

import torch
from torch import fx

from fxquant.config.dtypes import Role
from fxquant.ir.annotations import module_of
from fxquant.ir.dataflow import ATTENTION
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument
from fxquant.ir.runner import Context, Pass
from fxquant.ir.types import dtype_of, sample_shape, shape_of


class ExpandAttention(Pass):
    """Runs only where attention's products are to be quantized. Attention whose heads vary in size stays fused."""

    name = "expand_attention"
    preserves_outputs = True

    def run(self, program: Program, context: Context) -> None:
        rule = context.config.role_quant_config.get(Role.attention)
        if not (context.config.all_operators or (rule and (rule.input_tensors or rule.output_tensors))):
            return
        for node in program.calls(ATTENTION):
            query, subject = argument(node, "query"), module_of(node) or node.name
            if shape_of(query)[-1] is None or (argument(node, "enable_gqa") and shape_of(query)[-3] is None):
                self.record(
                    program, "fallback", subject, "its heads vary with the input, so it stays in float"
                )
                continue
            program.replace(node, _expand(program, node))
            self.record(program, "changed", subject)


def _expand(program: Program, node: fx.Node) -> fx.Node:
    call = functools.partial(program.insert_before, node)
    query, key, value, mask = (argument(node, name) for name in ("query", "key", "value", "attn_mask"))
    if argument(node, "enable_gqa"):
        repeats = sample_shape(query)[-3] // sample_shape(key)[-3]
        key, value = (call(aten.repeat_interleave.self_int, x, repeats, -3) for x in (key, value))
    scale = argument(node, "scale")
    scale = sample_shape(query)[-1] ** -0.5 if scale is None else scale
    scores = call(
        aten.mul.Tensor, call(aten.matmul.default, query, call(aten.transpose.int, key, -2, -1)), scale
    )
    # The least finite value, not -inf: a row of padding would otherwise turn into NaN.
    least = torch.finfo(dtype_of(query)).min
    if argument(node, "is_causal"):
        future = call(aten.triu.default, call(aten.ones_like.default, scores, dtype=torch.bool), 1)
        scores = call(aten.masked_fill.Scalar, scores, future, least)
    elif mask is not None and dtype_of(mask) is torch.bool:
        scores = call(aten.masked_fill.Scalar, scores, call(aten.logical_not.default, mask), least)
    elif mask is not None:
        scores = call(aten.clamp_min.default, call(aten.add.Tensor, scores, mask), least)
    output = call(aten.matmul.default, call(aten.softmax.int, scores, -1), value)
    if mask is None:
        return output
    # Fused attention gives zeros for a query that may see no key.
    visible = mask if dtype_of(mask) is torch.bool else call(aten.ne.Scalar, mask, -math.inf)
    is_blind = call(aten.logical_not.default, call(aten.any.dim, visible, -1, True))
    return call(aten.masked_fill.Scalar, output, is_blind, 0.0)
