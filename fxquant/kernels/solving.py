"""The steps of `numerics.inner_loops` on a CPU, each as one call of csrc/solving.c."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping

import torch
from torch import Tensor

from fxquant.config.dtypes import RoundType
from fxquant.kernels.build import Library, chosen
from fxquant.kernels.layout import C, Fields, encode
from fxquant.numerics.grid import Affine, Grid


def library_for(values: Tensor, grid: Grid, columns: int = 0) -> Library | None:
    """The kernels, if they take this work."""
    is_plain = values.is_cpu and values.dtype is torch.float32 and columns <= C.MOST_SOLVED_COLUMNS
    return chosen() if is_plain and grid.format.bits <= 8 and grid.rounding is RoundType.half_even else None


def round_block(
    kernels: Library, wanted: Tensor, start: Tensor, shares: Tensor, grid: Grid, affine: Affine
) -> tuple[Tensor, Tensor]:
    groups, columns, rows = wanted.shape
    elements, errors = wanted.new_empty(wanted.shape), wanted.new_empty(wanted.shape)
    fields = {
        "grid": _grid_fields(grid, affine, wanted.shape),
        "groups": groups,
        "columns": columns,
        "rows": rows,
        "wanted": wanted,
        "start": start.expand(wanted.shape),
        "shares": shares.expand(groups, columns, columns),
        "elements": elements,
        "errors": errors,
    }
    _call(kernels, "round_block", fields)
    return elements, errors


def rounding_errors(
    kernels: Library, rows: Tensor, costs: Tensor, units: Tensor, grid: Grid, affine: Affine, power: int
) -> Tensor:
    totals = rows.new_empty(len(rows), 1)
    fields = {
        "grid": _grid_fields(grid, affine, totals.shape),
        "rows": len(rows),
        "width": rows.shape[1],
        "power": power,
        "values": rows,
        "costs": costs.expand(rows.shape),
        "units": units.expand(totals.shape),
        "totals": totals,
    }
    _call(kernels, "rounding_errors", fields)
    return totals


def _grid_fields(grid: Grid, affine: Affine, shape: torch.Size) -> Fields:
    format, (scales, zero_points, offsets) = grid.format, affine.map(lambda part: part.expand(shape))
    rounder: dict[str, object] = {"grid": {"low": grid.lowest, "high": grid.highest}}
    if format.exponent_bits:
        rounder |= {"least_binade": 2.0**format.min_exponent, "relative_step": 2.0**-format.mantissa_bits}
    return {
        "round": rounder,
        "levels": scales.new_tensor(format.levels) if format.levels else None,
        "level_count": len(format.levels),
        "scales": scales,
        "zero_points": zero_points,
        "offsets": offsets,
    }


def _call(kernels: Library, name: str, fields: Mapping[str, object]) -> None:
    words, deferred = encode(f"{name}_call", fields)
    dense = {at: tensor.detach().to("cpu", torch.float32).contiguous() for at, tensor in deferred}
    for at, tensor in dense.items():
        words[at] = tensor.data_ptr()
    if getattr(kernels.native, f"fxq_{name}")((ctypes.c_int64 * len(words))(*words), kernels.thread_pool):
        raise RuntimeError("PyTorch's thread pool failed.")
