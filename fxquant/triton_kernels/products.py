"""Products of float rows with packed matrices."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fxquant.triton_kernels.packed import Layout, PackedMatrix
from fxquant.triton_kernels.unpacking import UNIT, parameters, raw_codes, weight_values, whole_steps

_PROGRAMS = 512  # enough to fill a large GPU


class _Tile(NamedTuple):
    width: int  # rows of weights that one program takes
    words: int  # of each, at a time
    warps: int = 4
    stages: int = 3


_TILE, _DECODED = _Tile(64, 16), _Tile(8, 64)


@triton.jit(do_not_specialize=["count"])
def _row_product(
    x: tl.tensor, y: tl.tensor, bias: tl.tensor, ends: tl.tensor, words: tl.tensor, scales: tl.tensor,
    zeros: tl.tensor, offsets: tl.tensor, count: tl.tensor, width: tl.tensor, experts: tl.tensor,
    depth: tl.tensor, length: tl.tensor, BITS: tl.constexpr, EXPONENT: tl.constexpr, SIGNED: tl.constexpr,
    GROUP: tl.constexpr, SPAN: tl.constexpr, EXPERTS: tl.constexpr, WIDTH: tl.constexpr, WORDS: tl.constexpr,
) -> None:  # fmt: skip
    """One input row times WIDTH rows of weights, in float32. A thread sums RUN words of each before it scales them."""
    RUN: tl.constexpr = SPAN if SPAN < 4 else 4
    SCALES_LAST: tl.constexpr = GROUP == 0 and offsets is None
    m, expert = tl.program_id(0) % count, 0
    n = tl.program_id(0) // count * WIDTH + tl.arange(0, WIDTH)
    row, is_row = n[:, None], n[:, None] < width
    x += m.to(tl.int64) * depth
    if ends is not None:
        e = tl.arange(0, EXPERTS)
        expert = tl.sum((tl.load(ends + e, mask=e < experts, other=count) <= m).to(tl.int32))
        if expert == experts:
            return
        row += expert * width
    words += row.to(tl.int64) * length
    total = tl.zeros((WIDTH, WORDS // RUN), tl.float32)
    for start in range(0, length, WORDS):
        word = start + tl.arange(0, WORDS)[None, :]
        places = words + word
        if RUN < 4:  # a wider load would give a thread words whose inputs and scales it does not have
            places = tl.max_contiguous(places, [1, RUN])
        # What a masked load leaves meets inputs of zero, and any bits make a finite float.
        codes = tl.load(places, mask=is_row & (word < length), eviction_policy="evict_first")
        first = start + tl.arange(0, WORDS // RUN)[None, :] * RUN
        mask = is_row & (first // SPAN * (SPAN * 32 // BITS) < depth)
        scale, zero, offset = parameters(
            scales, zeros, offsets, row, first, mask, width * experts, BITS, SIGNED, GROUP
        )
        k = word // SPAN * (SPAN * 32 // BITS) + word % SPAN
        peak, sums = tl.zeros((1, WORDS), tl.float32), tl.zeros((1, WORDS), tl.float32)
        for plane in tl.static_range(32 // BITS):
            inputs = tl.load(x + k + plane * SPAN, mask=k + plane * SPAN < depth, other=0.0).to(tl.float32)
            peak, sums = tl.maximum(peak, tl.abs(inputs)), sums + inputs
        # The inputs take the factor in place of the many codes. Brought to about 1 first, they cannot overflow.
        exponent = tl.clamp(peak, 2.0**-126, 2.0**104).to(tl.int32, bitcast=True) & 0x7F800000
        inverse = (0x7F000000 - exponent).to(tl.float32, bitcast=True)
        products = tl.zeros((WIDTH, WORDS), tl.float32)
        for plane in tl.static_range(32 // BITS):
            inputs = tl.load(x + k + plane * SPAN, mask=k + plane * SPAN < depth, other=0.0).to(tl.float32)
            raw, factor = raw_codes(codes, plane, BITS, EXPONENT, SIGNED)
            products += raw * (inputs * inverse * factor)
        products *= exponent.to(tl.float32, bitcast=True) * (1 / UNIT)
        product = tl.sum(tl.reshape(products, (WIDTH, WORDS // RUN, RUN)), 2)
        input_sum = tl.sum(tl.reshape(sums, (1, WORDS // RUN, RUN)), 2)
        total += (product - zero * input_sum) * (1.0 if SCALES_LAST else scale)
        if offsets is not None:
            total += offset * input_sum
    result = tl.sum(total, 1)
    if SCALES_LAST:
        result *= tl.load(scales + expert * width + n, mask=n < width).to(tl.float32)
    if bias is not None:
        result += tl.load(bias + n, mask=n < width)
    tl.store(y + m.to(tl.int64) * width + n, result, mask=n < width)


@triton.jit
def _expert_tile(
    ends: tl.tensor, experts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The expert, first row and end of a tile, where each expert's rows start a new one. Spare tiles are empty."""
    e = tl.arange(0, EXPERTS)
    stops = tl.load(ends + e, mask=e < experts, other=0).to(tl.int32)
    starts = tl.load(ends + e - 1, mask=(e > 0) & (e < experts), other=0).to(tl.int32)
    tiles = tl.cdiv(stops - starts, ROWS)
    own = tile - (tl.cumsum(tiles, 0) - tiles)
    is_here = (own >= 0) & (own < tiles)
    return tl.sum(e * is_here), tl.sum((starts + own * ROWS) * is_here), tl.sum(stops * is_here)


@triton.jit
def _fetch(
    y: tl.tensor, scales: tl.tensor, zeros: tl.tensor, row: tl.tensor, first: tl.tensor, stop: tl.tensor,
    rows: tl.tensor,
) -> None:  # fmt: skip
    """Brings these groups' parameters into the cache. Triton loads codes ahead of their use, but nothing this small."""
    for group in range(first, stop, 16):
        index = row + tl.minimum(group + tl.arange(0, 16)[None, :], stop - 1) * rows
        seen = tl.load(scales + index).to(tl.float32)
        if zeros is not None:
            seen += tl.load(zeros + index).to(tl.float32)
        tl.store(y + index, seen, mask=(seen == 1e30) & (rows < 0))  # never, but it keeps the loads


@triton.jit(do_not_specialize=["count"])
def _tile_product(
    x: tl.tensor, y: tl.tensor, bias: tl.tensor, ends: tl.tensor, words: tl.tensor, scales: tl.tensor,
    zeros: tl.tensor, offsets: tl.tensor, count: tl.tensor, width: tl.tensor, experts: tl.tensor,
    depth: tl.tensor, length: tl.tensor, BITS: tl.constexpr, EXPONENT: tl.constexpr, SIGNED: tl.constexpr,
    GROUP: tl.constexpr, SPAN: tl.constexpr, EXPERTS: tl.constexpr, WIDTH: tl.constexpr, WORDS: tl.constexpr,
    ROWS: tl.constexpr, SCALES_SUMS: tl.constexpr,
) -> None:  # fmt: skip
    """ROWS input rows times WIDTH rows of weights, on the matrix units. Each split of the depth has its own output.

    With SCALES_SUMS, each WORDS words share their parameters, and the few sums are scaled in place of the many codes.
    """
    expert, first, end = 0, tl.program_id(0) * ROWS, count
    if ends is not None:
        expert, first, end = _expert_tile(ends, experts, tl.program_id(0), EXPERTS, ROWS)
        if first == end:
            return
    m = (first + tl.arange(0, ROWS)).to(tl.int64)[None, :]
    n = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[:, None]
    total = tl.zeros((WIDTH, ROWS), tl.float32)
    COLUMNS: tl.constexpr = WORDS * 32 // BITS
    row, steps = tl.minimum(n, width - 1) + expert * width, tl.cdiv(depth, COLUMNS)
    share = tl.cdiv(steps, tl.num_programs(2))
    start = tl.program_id(2) * share
    stop, rows = tl.minimum(start + share, steps), width * experts
    if SCALES_SUMS and GROUP:
        _fetch(y, scales, zeros, row, start * COLUMNS // GROUP, tl.cdiv(stop * COLUMNS, GROUP), rows)
    for step in range(start, stop):
        k = step * COLUMNS + tl.arange(0, COLUMNS)[:, None]
        inputs = tl.load(x + m * depth + k, mask=(m < end) & (k < depth), other=0.0)
        if SCALES_SUMS:
            index = row + (step * COLUMNS // GROUP * rows if GROUP else 0)
            scale = tl.load(scales + index).to(tl.float32)
            zero = tl.zeros(row.shape, tl.int32) if zeros is None else tl.load(zeros + index).to(tl.int32)
            word = step * WORDS + tl.arange(0, WORDS)[None, :]
            # Every row is padded to 16 words.
            codes = tl.load(words + row.to(tl.int64) * length + word, word < length if WORDS > 16 else None)
            total += tl.dot(whole_steps(codes, zero, inputs.dtype, BITS, SIGNED, SPAN), inputs) * scale
        else:
            weights = weight_values(
                words, scales, zeros, offsets, n + expert * width, n < width, step * WORDS, rows, depth, length,
                BITS, EXPONENT, SIGNED, GROUP, SPAN, WORDS,
            )  # fmt: skip
            total = tl.dot(weights.to(inputs.dtype), inputs, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + n, mask=n < width)
    tl.store(y + (tl.program_id(2) * count + m) * width + n, total, mask=(m < end) & (n < width))


@triton.jit(do_not_specialize=["rows"])
def _decode(
    y: tl.tensor, words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, offsets: tl.tensor, rows: tl.tensor,
    depth: tl.tensor, length: tl.tensor, BITS: tl.constexpr, EXPONENT: tl.constexpr, SIGNED: tl.constexpr,
    GROUP: tl.constexpr, SPAN: tl.constexpr, WIDTH: tl.constexpr, WORDS: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[:, None]
    start = tl.program_id(1) * WORDS
    weights = weight_values(
        words, scales, zeros, offsets, n, n < rows, start, rows, depth, length,
        BITS, EXPONENT, SIGNED, GROUP, SPAN, WORDS,
    )  # fmt: skip
    k = start * (32 // BITS) + tl.arange(0, WORDS * 32 // BITS)[None, :]
    tl.store(y + n.to(tl.int64) * depth + k, weights, mask=(n < rows) & (k < depth))


@triton.jit(do_not_specialize=["count", "splits"])
def _finish(
    sums: tl.tensor, y: tl.tensor, bias: tl.tensor, row_scales: tl.tensor, row_zeros: tl.tensor,
    scales: tl.tensor, code_sums: tl.tensor, count: tl.tensor, width: tl.tensor, splits: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    m, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(sums + m * width + n, mask=n < width)
    for split in range(1, splits):
        total += tl.load(sums + (split * count + m) * width + n, mask=n < width)
    if row_zeros is not None:
        total -= tl.load(row_zeros + m).to(tl.int32) * tl.load(code_sums + n, mask=n < width)
    result = total.to(tl.float32)
    if scales is not None:
        result *= tl.load(row_scales + m) * tl.load(scales + n, mask=n < width).to(tl.float32)
    if bias is not None:
        result += tl.load(bias + n, mask=n < width)
    tl.store(y + m * width + n, result, mask=n < width)


def _operands(
    x: Tensor, y: Tensor, matrix: PackedMatrix, bias: Tensor | None, ends: Tensor | None
) -> tuple[object, ...]:
    experts = 1 if ends is None else len(ends)
    sizes = (len(x), y.shape[-1], experts, matrix.depth, matrix.words.shape[1])
    return (x, y, bias, ends, *matrix[:4], *sizes, *matrix.layout, triton.next_power_of_2(experts))


def _output(x: Tensor, matrix: PackedMatrix, ends: Tensor | None) -> Tensor:
    if ends is None:
        return x.new_empty(len(x), len(matrix.words))
    return x.new_zeros(len(x), len(matrix.words) // len(ends))  # for the rows that go to no expert


def _row_tile(layout: Layout) -> _Tile:
    """Each thread has one run of words that share a scale. With more or fewer, they pass through shared memory."""
    warps = 2 if layout.bits == 2 else 4
    is_wide = layout.bits < 8 and layout.span * layout.planes >= 64
    return _Tile(16 if is_wide else 8, 32 * warps * min(layout.span, 4), warps, stages=1)


def row_product(
    x: Tensor, matrix: PackedMatrix, bias: Tensor | None = None, ends: Tensor | None = None
) -> Tensor:
    """For very few rows of contiguous `x`. With `ends`, the matrix stacks experts, and e has the rows up to ends[e]."""
    y, (width, words, warps, stages) = _output(x, matrix, ends), _row_tile(matrix.layout)
    grid = (len(x) * triton.cdiv(y.shape[1], width),)
    _row_product[grid](*_operands(x, y, matrix, bias, ends), width, words, num_warps=warps, num_stages=stages)
    return y


def _has_whole_steps(matrix: PackedMatrix) -> bool:
    """Whether `whole_steps` reads it, and its groups are long enough to be scaled after their product."""
    layout = matrix.layout
    if layout.exponent_bits or matrix.offsets is not None or layout.span * layout.planes < 64:
        return False
    return layout.bits < 8 or (layout.is_signed and matrix.zeros is None)


def _whole_steps_tile(layout: Layout, rows: int) -> _Tile:
    words = layout.span if layout.group else 32 if layout.bits == 8 else 16
    return _Tile(128 if rows == 64 and layout.bits == 4 and words == 16 else 64, words)


def tile_product(
    x: Tensor, matrix: PackedMatrix, bias: Tensor | None = None, ends: Tensor | None = None
) -> Tensor:
    """As `row_product`, for more rows. The depth is split where the tiles alone would leave the GPU idle."""
    y, experts = _output(x, matrix, ends), 1 if ends is None else len(ends)
    scales_sums = x.itemsize == 2 and _has_whole_steps(matrix)
    rows = min(max(triton.next_power_of_2(len(x) // experts), 16), 64)
    width, words, warps, stages = _whole_steps_tile(matrix.layout, rows) if scales_sums else _TILE
    tiles = (triton.cdiv(len(x), rows) + min(experts, len(x)) - 1, triton.cdiv(y.shape[1], width))
    steps = triton.cdiv(matrix.words.shape[1], words)
    splits = 1 if ends is not None else max(min(_PROGRAMS // (tiles[0] * tiles[1]), steps // 4), 1)
    sums = y if splits == 1 else x.new_empty(splits, *y.shape, dtype=torch.float32)
    operands = _operands(x, sums, matrix, bias if splits == 1 else None, ends)
    _tile_product[(*tiles, splits)](
        *operands, width, words, rows, scales_sums, num_warps=warps, num_stages=stages
    )
    return y if splits == 1 else finish(sums, y.dtype, bias)


def decode(matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
    (rows, length), (width, words, *_) = matrix.words.shape, _DECODED
    y = matrix.words.new_empty(rows, matrix.depth, dtype=dtype)
    sizes = (rows, matrix.depth, length)
    _decode[(triton.cdiv(rows, width), triton.cdiv(length, words))](
        y, *matrix[:4], *sizes, *matrix.layout, width, words
    )
    return y


def finish(
    sums: Tensor,
    dtype: torch.dtype,
    bias: Tensor | None,
    row_scales: Tensor | None = None,
    scales: Tensor | None = None,
    row_zeros: Tensor | None = None,
    code_sums: Tensor | None = None,
) -> Tensor:
    """(The sum of the [splits, rows, width] `sums` - row_zeros * code_sums) * row_scales * scales + bias"""
    y = sums.new_empty(sums.shape[1:], dtype=dtype)
    grid = (len(y), triton.cdiv(y.shape[1], 1024))
    _finish[grid](sums, y, bias, row_scales, row_zeros, scales, code_sums, *y.shape, len(sums), 1024)
    return y
