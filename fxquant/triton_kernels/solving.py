"""The steps of `numerics.inner_loops`. A weight's rows are independent, so each program takes a few through a step."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fxquant.triton_kernels.elements import Elements
from fxquant.triton_kernels.grids import snap, value

Parameters = Sequence[Tensor | None]  # scale, zero point and offset

_COLUMNS = 128  # of one launch, whose errors stay in registers
_ROWS, _WARPS = 8, 1
_TILE = 2048  # values that a program of the other kernels takes


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x.contiguous() for x in tensors]


@triton.jit(do_not_specialize=["columns", "rows"])
def _round_block(
    chosen: tl.tensor, errors: tl.tensor, wanted: tl.tensor, start: tl.tensor, shares: tl.tensor,
    scales: tl.tensor, zero_points: tl.tensor, offsets: tl.tensor, columns: tl.tensor, rows: tl.tensor,
    ELEMENTS: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(1).to(tl.int64)
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[:, None]
    inside = row < rows
    made, j = tl.zeros((COLUMNS, ROWS), tl.float32), 0
    while j < columns:
        at = (group * columns + j) * rows + row
        own_shares = tl.load(shares + (group * columns + j) * columns + column, column < j, 0.0)
        x, before = tl.load(wanted + at, inside, 0.0), tl.load(start + at, inside, 0.0)
        scale = tl.load(scales + at, inside, 1.0)
        zero_point = None if zero_points is None else tl.load(zero_points + at, inside, 0.0)
        offset = None if offsets is None else tl.load(offsets + at, inside, 0.0)
        element = snap(x + tl.sum(own_shares * made, axis=0), scale, zero_point, offset, ELEMENTS)
        error = before - value(element, scale, zero_point, offset)
        made = tl.where(column == j, error[None, :], made)
        tl.store(chosen + at, element, inside)
        tl.store(errors + at, error, inside)
        j += 1


def round_block(
    wanted: Tensor, start: Tensor, shares: Tensor, parameters: Parameters, elements: Elements
) -> tuple[Tensor, Tensor]:
    groups, columns, rows = wanted.shape
    if columns > _COLUMNS:
        return _round_halves(wanted, start, shares, parameters, elements)
    chosen, errors = wanted.new_empty(wanted.shape), wanted.new_empty(wanted.shape)
    with torch.cuda.device_of(wanted):
        _round_block[triton.cdiv(rows, _ROWS), groups](
            chosen, errors, *_dense(wanted, start, shares, *parameters), columns, rows,
            elements, _COLUMNS, _ROWS, num_warps=_WARPS, enable_fp_fusion=False,
        )  # fmt: skip
    return chosen, errors


def _round_halves(
    wanted: Tensor, start: Tensor, shares: Tensor, parameters: Parameters, elements: Elements
) -> tuple[Tensor, Tensor]:
    def rounded(part: slice, own: Tensor) -> tuple[Tensor, Tensor]:
        sliced = [None if x is None else x[:, part] for x in parameters]
        return round_block(own, start[:, part], shares[:, part, part], sliced, elements)

    middle = triton.next_power_of_2(wanted.shape[1]) // 2
    first, second = slice(middle), slice(middle, None)
    chosen, errors = rounded(first, wanted[:, first])
    later = rounded(second, torch.baddbmm(wanted[:, second], shares[:, second, first], errors))
    return torch.cat([chosen, later[0]], dim=1), torch.cat([errors, later[1]], dim=1)


@triton.jit(do_not_specialize=["rows"])
def _rounding_errors(
    sums: tl.tensor, values: tl.tensor, costs: tl.tensor, units: tl.tensor, scales: tl.tensor,
    zero_points: tl.tensor, offsets: tl.tensor, rows: tl.tensor, width: tl.tensor, tiles: tl.tensor,
    ELEMENTS: tl.constexpr, POWER: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    row, tile = program // tiles * ROWS + tl.arange(0, ROWS)[:, None], program % tiles
    column = tile * WIDTH + tl.arange(0, WIDTH)[None, :]
    is_row = row < rows
    at, inside = row * width + column, is_row & (column < width)
    x, scale = tl.load(values + at, inside, 0.0), tl.load(scales + row, is_row, 1.0)
    zero_point = None if zero_points is None else tl.load(zero_points + row, is_row, 0.0)
    offset = None if offsets is None else tl.load(offsets + row, is_row, 0.0)
    error = value(snap(x, scale, zero_point, offset, ELEMENTS), scale, zero_point, offset) - x
    error = tl.div_rn(tl.abs(error), tl.load(units + row, is_row, 1.0))
    powers = error
    for _ in tl.static_range(1, POWER):
        powers *= error
    weighted = tl.where(inside, powers * tl.load(costs + at, inside), 0.0)
    tl.store(sums + row * tiles + tile, tl.sum(weighted, axis=1, keep_dims=True), is_row)


def rounding_errors(
    values: Tensor, costs: Tensor, units: Tensor, parameters: Parameters, elements: Elements, power: int
) -> Tensor:
    rows, width = values.shape
    tile_width = min(triton.next_power_of_2(width), _TILE)
    tile_rows, tiles = _TILE // tile_width, triton.cdiv(width, tile_width)
    sums = values.new_empty(rows, tiles)
    with torch.cuda.device_of(values):
        _rounding_errors[(triton.cdiv(rows, tile_rows) * tiles,)](
            sums, *_dense(values, costs, units, *parameters), rows, width, tiles,
            elements, power, tile_rows, tile_width, enable_fp_fusion=False,
        )  # fmt: skip
    return sums if tiles == 1 else sums.sum(dim=1, keepdim=True)


@triton.jit
def _addresses(
    stack: tl.tensor, strides: tl.tuple, group: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    return stack + group * strides[0] + row * strides[1] + column * strides[2]


@triton.jit(do_not_specialize=["rows"])
def _rescale_run(
    errors: tl.tensor, error_strides: tl.tuple, scales: tl.tensor, scale_strides: tl.tuple, steps: tl.tensor,
    step_strides: tl.tuple, dampings: tl.tensor, damping_strides: tl.tuple, gradients: tl.tensor,
    curvatures: tl.tensor, rows: tl.tensor, width: tl.tensor, STORED: tl.constexpr, ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :].to(tl.int64)
    at, inside = (group * rows + row) * width + column, (row < rows) & (column < width)
    errors = _addresses(errors, error_strides, group, row, column)
    scales = _addresses(scales, scale_strides, group, row, column)
    error, old = tl.load(errors, inside, 0.0), tl.load(scales, inside, 1.0)
    own = tl.load(_addresses(steps, step_strides, group, row, column), inside, 0.0)
    damping = tl.load(_addresses(dampings, damping_strides, group, 0, column), column < width, 0.0)
    gradient = tl.sum(own * (tl.load(gradients + at, inside, 0.0) + damping * error), axis=1)
    curvature = tl.sum(own * (tl.load(curvatures + at, inside, 0.0) + damping * own), axis=1)
    new = (old + tl.div_rn(gradient, tl.where(curvature > 0, curvature, float("inf")))[:, None]).to(STORED)
    new = new.to(tl.float32)
    is_sound = (curvature > 0)[:, None] & (tl.abs(new) < float("inf")) & (tl.div_rn(new, old) > 0.5)
    new = tl.where(is_sound, new, old)
    tl.store(scales, new, inside)
    tl.store(errors, error - own * (new - old), inside)


def rescale_run(
    error: Tensor, scale: Tensor, steps: Tensor, damping: Tensor, products: tuple[Tensor, Tensor], dtype: torch.dtype
) -> None:  # fmt: skip
    groups, rows, width = error.shape
    tile_width = triton.next_power_of_2(width)
    tile_rows = max(_TILE // tile_width, 1)
    stored = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}[dtype]
    with torch.cuda.device_of(error):
        _rescale_run[triton.cdiv(rows, tile_rows), groups](
            error, error.stride(), scale, scale.stride(), steps, steps.stride(), damping, damping.stride(),
            *_dense(*products), rows, width, stored, tile_rows, tile_width, enable_fp_fusion=False,
        )  # fmt: skip
