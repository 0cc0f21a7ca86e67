"""One new token's attention over a static cache, with its RoPE and its append.

The cache's length is read on the device, so one CUDA graph serves every length and costs what that length costs.
Several programs share a head's tokens, and a second launch joins their softmaxes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fxquant.triton_kernels.rows import tanh

_PROGRAMS = 256  # enough to fill a large GPU
_SPLITS = 32  # the most for one head
_TILE_BYTES = 16384
_LEAST_SCALE = tl.constexpr(2.0**-60)  # as in `numerics.fitting`


class Ring(NamedTuple):
    """Keys or values. Token `t` is at `t` modulo the number of slots."""

    rows: Tensor  # [batch, heads, slots, width or more]: floats, int8, or FP8's bit patterns as uint8
    scales: Tensor | None = None  # of codes: [batch, heads, slots], with any strides
    is_dynamic: bool = False  # whether each token sets its own scale


@triton.jit
def _turned(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, channel: tl.tensor, inside: tl.tensor, TURNED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads `x`, and turns its leading channels in pairs that lie half of them apart."""
    values = tl.load(x + channel, inside, 0.0).to(tl.float32)
    if cos is not None:
        turns, is_first = channel < TURNED, channel < TURNED // 2
        partner = tl.load(x + channel + tl.where(is_first, TURNED // 2, -(TURNED // 2)), inside & turns, 0.0)
        values *= tl.load(cos + channel, turns, 1.0).to(tl.float32)
        sines = tl.load(sin + channel, turns, 0.0).to(tl.float32)
        values += partner.to(tl.float32) * tl.where(is_first, -sines, sines)
    return values


@triton.jit
def _append(
    row: tl.tensor, scale: tl.tensor, values: tl.tensor, inside: tl.tensor, DYNAMIC: tl.constexpr,
) -> None:  # fmt: skip
    """FP8 is made of integers' bits, since older GPUs do not convert to it."""
    if scale is not None:
        HIGHEST: tl.constexpr = 127.0 if row.dtype.element_ty == tl.int8 else 448.0
        values = values.to(tl.float32)
        if DYNAMIC:
            step = tl.maximum(tl.div_rn(tl.max(tl.abs(values)), HIGHEST), _LEAST_SCALE)
            tl.store(scale, step)
        else:
            step = tl.load(scale)
        values = tl.div_rn(values, step)
        if row.dtype.element_ty == tl.int8:
            # A sum this large has no bits below one, and its lowest byte is the code.
            values = (tl.clamp(values, -128.0, HIGHEST) + 1.5 * 2**23).to(tl.int32, bitcast=True)
        else:
            bits = (tl.minimum(tl.abs(values), HIGHEST) * 2.0**-120).to(tl.int32, bitcast=True)
            values = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) | tl.where(values < 0, 128, 0)
    tl.store(row, values.to(row.dtype.element_ty), inside)


@triton.jit
def _read(
    rows: tl.tensor, scales: tl.tensor, slot: tl.tensor, stride: tl.tensor, seen: tl.tensor, inside: tl.tensor,
) -> tl.tensor:  # fmt: skip
    values = tl.load(rows, seen[:, None] & inside[None, :], 0)
    if scales is not None:
        if rows.dtype.element_ty == tl.uint8:
            bits = values.to(tl.int32)
            values = (((bits & 127) << 20) | ((bits & 128) << 24)).to(tl.float32, bitcast=True) * 2.0**120
        values = values.to(tl.float32) * tl.load(scales + slot * stride, seen, 0.0)[:, None]
    return values


@triton.jit(
    do_not_specialize=[
        "slots", "reach", "q_batch", "q_head", "k_batch", "k_head", "v_batch", "v_head", "cos_batch", "sin_batch",
        "mask_batch", "mask_head", "ks_batch", "ks_head", "ks_slot", "vs_batch", "vs_head", "vs_slot",
    ]
)  # fmt: skip
def _attend(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, cos: tl.tensor, sin: tl.tensor, mask: tl.tensor, keys: tl.tensor,
    key_scales: tl.tensor, values: tl.tensor, value_scales: tl.tensor, length: tl.tensor, sums: tl.tensor,
    weights: tl.tensor, slots: tl.tensor, reach: tl.tensor, scale: tl.tensor, q_batch: tl.tensor,
    q_head: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor,
    cos_batch: tl.tensor, sin_batch: tl.tensor, mask_batch: tl.tensor, mask_head: tl.tensor,
    ks_batch: tl.tensor, ks_head: tl.tensor, ks_slot: tl.tensor, vs_batch: tl.tensor, vs_head: tl.tensor,
    vs_slot: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, TURNED: tl.constexpr,
    SOFTCAP: tl.constexpr, KEY_ROW: tl.constexpr, KEY_DYNAMIC: tl.constexpr, VALUE_ROW: tl.constexpr,
    VALUE_DYNAMIC: tl.constexpr, QUERIES: tl.constexpr, CHANNELS: tl.constexpr, TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """The GROUP queries that share one of the cache's HEADS, over one split of its tokens."""
    DTYPE: tl.constexpr = v.dtype.element_ty
    pair, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    batch, head = pair // HEADS, pair % HEADS
    channel, member = tl.arange(0, CHANNELS), tl.arange(0, QUERIES)
    inside, is_query = channel < WIDTH, member < GROUP
    keys += pair * slots * KEY_ROW
    values += pair * slots * VALUE_ROW
    if key_scales is not None:
        key_scales += batch * ks_batch + head * ks_head
    if value_scales is not None:
        value_scales += batch * vs_batch + head * vs_head
    if cos is not None:
        cos += batch * cos_batch
        sin += batch * sin_batch
    past = tl.load(length).to(tl.int32)
    query_head = (head * GROUP + member)[:, None]
    is_real = is_query[:, None] & inside[None, :]
    query = _turned(
        q + batch * q_batch + query_head * q_head, cos, sin, channel[None, :], is_real, TURNED
    ).to(DTYPE)
    key = _turned(k + batch * k_batch + head * k_head, cos, sin, channel, inside, TURNED).to(DTYPE)
    value = tl.load(v + batch * v_batch + head * v_head + channel, inside, 0.0)

    count = tl.minimum(past + 1, reach)
    share = tl.cdiv(tl.cdiv(count, tl.num_programs(1)), TOKENS) * TOKENS
    first = past + 1 - count + split * share
    end = tl.minimum(first + share, past + 1)
    if (first <= past) & (past < end):  # no other split reads the new token's slot
        new = past % slots
        key_scale = None if key_scales is None else key_scales + new * ks_slot
        value_scale = None if value_scales is None else value_scales + new * vs_slot
        _append(keys + new * KEY_ROW + channel, key_scale, key, inside, KEY_DYNAMIC)
        _append(values + new * VALUE_ROW + channel, value_scale, value, inside, VALUE_DYNAMIC)
    tl.debug_barrier()

    top = tl.full((QUERIES,), -3.4028234e38, tl.float32)
    weight = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, CHANNELS), tl.float32)
    for start in range(first, end, TOKENS):
        token = start + tl.arange(0, TOKENS)
        seen, slot = token < end, token % slots
        tile = _read(
            keys + slot[:, None] * KEY_ROW + channel[None, :], key_scales, slot, ks_slot, seen, inside
        )
        mixed = _read(
            values + slot[:, None] * VALUE_ROW + channel[None, :], value_scales, slot, vs_slot, seen, inside
        )
        marks = tl.load(
            mask + batch * mask_batch + query_head * mask_head + token[None, :],
            is_query[:, None] & seen[None, :],
            0,
        )
        scores = tl.dot(query, tl.trans(tile.to(DTYPE)), input_precision="ieee") * scale
        if SOFTCAP != 0:
            scores = tanh(scores / SOFTCAP) * SOFTCAP
        if mask.dtype.element_ty.is_floating():
            scores = tl.where(seen[None, :], scores + marks.to(tl.float32), -float("inf"))
        else:
            scores = tl.where(marks != 0, scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        shares, kept = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        weight = weight * kept + tl.sum(shares, 1)
        total = tl.dot(shares.to(DTYPE), mixed.to(DTYPE), total * kept[:, None], input_precision="ieee")
        top = higher
    part = (pair * GROUP + member) * SPLITS + split
    tl.store(sums + part[:, None] * WIDTH + channel[None, :], total, is_real)
    tl.store(weights + 2 * part, top, is_query)
    tl.store(weights + 2 * part + 1, weight, is_query)


@triton.jit(do_not_specialize=["splits"])
def _join(
    sums: tl.tensor, weights: tl.tensor, y: tl.tensor, splits: tl.tensor, WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    query, channel = tl.program_id(0).to(tl.int64), tl.arange(0, CHANNELS)
    part, is_used = query * SPLITS + tl.arange(0, SPLITS), tl.arange(0, SPLITS) < splits
    tops = tl.load(weights + 2 * part, is_used, -float("inf"))
    parts = tl.load(weights + 2 * part + 1, is_used, 0.0)
    totals = tl.load(
        sums + part[:, None] * WIDTH + channel[None, :], is_used[:, None] & (channel < WIDTH)[None, :], 0.0
    )
    kept = tl.exp(tops - tl.max(tops))
    result = tl.sum(totals * kept[:, None], 0) / tl.maximum(tl.sum(parts * kept), 1e-30)
    tl.store(y + query * WIDTH + channel, result, channel < WIDTH)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    angles: Sequence[Tensor],
    mask: Tensor,
    keys: Ring,
    values: Ring,
    length: Tensor,
    scale: float,
    softcap: float,
    window: int | None,
) -> Tensor:
    """Appends `key` and `value` after `length` tokens, and attends to the last `window` tokens or to all.

    The new tensors are [batch, heads, 1, width], and the result has `value`'s type. `angles` are RoPE's cosines and
    sines, or none. `mask` is boolean or added, and has a column for every token so far.
    """
    query, key, value, mask = map(_dense_rows, (query, key, value, mask))
    (batch, queries, _, width), (_, heads, slots, _) = query.shape, keys.rows.shape
    cos, sin = (_dense_rows(x).expand(batch, 1, 1, -1) for x in angles) if angles else (None, None)
    mask = mask.expand(batch, queries, 1, -1)
    channels, reach = max(triton.next_power_of_2(width), 16), min(slots, window or slots)
    tokens = min(max(_TILE_BYTES // (channels * value.itemsize), 16), 64)
    splits = min(triton.cdiv(reach, tokens), triton.cdiv(_PROGRAMS, batch * heads), _SPLITS)
    sums, weights = (query.new_empty(batch, queries, _SPLITS, n, dtype=torch.float32) for n in (width, 2))
    y = value.new_empty(query.shape)
    strided = (
        (query, 2),
        (key, 2),
        (value, 2),
        (cos, 1),
        (sin, 1),
        (mask, 2),
        (keys.scales, 3),
        (values.scales, 3),
    )
    strides = [0 if x is None else x.stride(axis) for x, axes in strided for axis in range(axes)]
    with torch.cuda.device_of(query):
        _attend[batch * heads, splits](
            query, key, value, cos, sin, mask, keys.rows, keys.scales, values.rows, values.scales, length, sums,
            weights, slots, reach, scale, *strides, HEADS=heads, GROUP=queries // heads, WIDTH=width,
            TURNED=0 if cos is None else cos.shape[-1], SOFTCAP=softcap, KEY_ROW=keys.rows.shape[-1],
            KEY_DYNAMIC=keys.is_dynamic, VALUE_ROW=values.rows.shape[-1], VALUE_DYNAMIC=values.is_dynamic,
            QUERIES=max(triton.next_power_of_2(queries // heads), 16), CHANNELS=channels, TOKENS=tokens,
            SPLITS=_SPLITS, num_stages=2,
        )  # fmt: skip
        _join[(batch * queries,)](sums, weights, y, splits, WIDTH=width, CHANNELS=channels, SPLITS=_SPLITS)
    return y


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()
