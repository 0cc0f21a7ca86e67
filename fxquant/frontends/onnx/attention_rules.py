"""The Attention operator of opset 23 and later."""

from __future__ import annotations

import operator

import torch

from fxquant.frontends.onnx.builder import CPU, Operand, ProgramBuilder, Size, rule
from fxquant.frontends.onnx.layout_rules import concatenate, pad, permute, reshape, unsqueeze
from fxquant.frontends.onnx.loading import DTYPES
from fxquant.ir.dataflow import ATTENTION
from fxquant.ir.ops import aten


@rule("Attention")
def _attention(
    b: ProgramBuilder,
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None = None,
    past_key: Operand | None = None,
    past_value: Operand | None = None,
    lengths: Operand | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float = 0.0,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Operand]:
    q, k, v = query, key, value
    if query.rank == 3:
        heads = zip((q, k, v), (q_num_heads, kv_num_heads, kv_num_heads), strict=True)
        q, k, v = (permute(b, reshape(b, x, [*x.dims[:2], count, -1]), [0, 2, 1, 3]) for x, count in heads)
    if past_key and past_value:
        k, v = (concatenate(b, *pair, axis=2) for pair in ((past_key, k), (past_value, v)))
    window = left_window_size, 0 if is_causal else right_window_size
    bias = _bias(b, q, k, mask, past_key.dims[2] if past_key else 0, lengths, window)
    repeats = q.samples[0].shape[1] // k.samples[0].shape[1]
    scale = q.samples[0].shape[3] ** -0.5 if scale is None else scale
    if softcap or b.output_count > 3:
        keys, values = (
            b.call(aten.repeat_interleave.self_int, x, repeats, 1) if repeats > 1 else x for x in (k, v)
        )
        stages = _stages(b, q, keys, bias, scale, softcap, DTYPES.get(softmax_precision, q.dtype))
        y, scores = b.call(aten.matmul.default, stages[-1], values), [stages[qk_matmul_output_mode]]
    else:
        dims = [*q.dims[:3], v.dims[3]]
        y, scores = b.call(ATTENTION, q, k, v, bias, scale=scale, enable_gqa=repeats > 1, dims=dims), []
    return [
        reshape(b, permute(b, y, [0, 2, 1, 3]), [*query.dims[:2], -1]) if query.rank == 3 else y,
        k,
        v,
        *scores,
    ]


def _bias(
    b: ProgramBuilder,
    q: Operand,
    k: Operand,
    mask: Operand | None,
    past: Size,
    lengths: Operand | None,
    window: tuple[int, int],
) -> Operand | None:
    """All that is added to the scores: the mask, and -inf outside the window and past each row's keys."""
    hidden = b.constant(-torch.inf, q.dtype)
    if mask is not None:
        if mask.dtype is torch.bool:
            mask = b.call(aten.where.self, mask, b.constant(0, q.dtype), hidden)
        missing = b.compute(operator.sub, k.dims[2], mask.dims[-1])
        mask = pad(b, mask, {-1: (0, missing)}, aten.constant_pad_nd.default, -torch.inf)
        mask = unsqueeze(b, mask, [0]) if mask.rank == 1 else mask
    rows, columns = (b.call(aten.arange.default, x.dims[2], device=CPU, dims=[x.dims[2]]) for x in (q, k))
    rows, tests = b.call(aten.add.Tensor, unsqueeze(b, rows, [1]), past), []
    if lengths is not None:  # the queries are each row's last real tokens
        lengths = unsqueeze(b, lengths, [1, 2, 3])
        rows = b.call(aten.add.Tensor, rows, b.call(aten.sub.Tensor, lengths, q.dims[2]))
        tests.append(b.call(aten.lt.Tensor, columns, lengths))
    for size, ends in zip(window, ((rows, columns), (columns, rows)), strict=True):
        if size >= 0:
            tests.append(b.call(aten.le.Scalar, b.call(aten.sub.Tensor, *ends), size))
    for is_seen in tests:
        mask = b.call(aten.where.self, is_seen, mask or b.constant(0, q.dtype), hidden)
    return mask


def _stages(
    b: ProgramBuilder,
    q: Operand,
    k: Operand,
    bias: Operand | None,
    scale: float,
    softcap: float,
    precision: torch.dtype,
) -> list[Operand]:
    """The scores: raw, capped, masked, and as weights. A query that may see nothing gets weights of zero."""
    raw = capped = b.like(aten.mul.Tensor, b.call(aten.matmul.default, q, permute(b, k, [0, 1, 3, 2])), scale)
    if softcap:
        capped = b.like(
            aten.mul.Tensor, b.like(aten.tanh.default, b.like(aten.div.Tensor, raw, softcap)), softcap
        )
    masked = capped if bias is None else b.like(aten.add.Tensor, capped, bias)
    weights = b.to(b.like(aten.softmax.int, b.to(masked, precision), -1), q.dtype)
    if bias is not None:
        is_blind = b.call(aten.eq.Scalar, b.call(aten.amax.default, bias, [-1], True), -torch.inf)
        weights = b.like(aten.masked_fill.Scalar, weights, is_blind, 0)
    return [raw, capped, masked, weights]
