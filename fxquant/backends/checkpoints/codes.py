"""Codes and scales in the forms that checkpoints want. No value changes on the way."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fxquant.config.dtypes import Dtype
from fxquant.numerics import packing
from fxquant.numerics.grid import Affine, Grid
from fxquant.numerics.tensor import QuantizedTensor

FP8_DTYPES = {Dtype.fp8_e4m3: torch.float8_e4m3fn, Dtype.fp8_e5m2: torch.float8_e5m2}


class Integers(NamedTuple):
    """value = (code - zero_point) * scale, all signed. Parameters are [rows, groups], or scalars."""

    grid: Grid
    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None


def _centre(grid: Grid, affine: Affine) -> Tensor | int:
    """What turns the grid's codes into signed ones."""
    if grid.symmetric and affine.zero_point is not None:
        return affine.zero_point.flatten()[0]
    return 0 if grid.format.is_signed else 1 << (grid.format.bits - 1)


def signed_zero_point(grid: Grid, affine: Affine) -> Tensor | None:
    if grid.symmetric or affine.zero_point is None:
        return None
    return (affine.zero_point - _centre(grid, affine)).to(torch.int8)


def regrouped(weight: QuantizedTensor, group_size: int) -> QuantizedTensor:
    """The same values in groups of a size that divides the old one."""
    params = weight.params.map(lambda part: weight.grid.spread(part, weight.shape)[:, ::group_size])
    return dataclasses.replace(
        weight, grid=dataclasses.replace(weight.grid, group_size=group_size), params=params
    )


def integers(weight: QuantizedTensor, per_row: bool) -> Integers:
    """`per_row` repeats a scale that is the whole tensor's."""
    grid, affine = weight.grid, weight.affine()
    codes = (weight.codes().to(torch.int16) - _centre(grid, affine)).to(torch.int8)
    if grid.scope == "tensor" and per_row:
        grid = dataclasses.replace(grid, scope="channel", axes=(0,))
        affine = affine.map(lambda part: part.expand(weight.shape[0], 1))
    return Integers(grid, codes, affine.scale, signed_zero_point(grid, affine))


def words(fields: Tensor, bits: int) -> Tensor:
    """Each row as a little-endian bit stream in int32 words, from the low `bits` of each field."""
    stream = packing.pack(fields.contiguous().view(torch.uint8), Dtype[f"uint{bits}"].format)
    return functional.pad(stream, (0, -stream.shape[1] % 4)).contiguous().view(torch.int32)


def stored_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """In the model's dtype, which loaders expect, if that is exact."""
    cast = scale.to(dtype)
    return cast if torch.equal(cast.float(), scale.float()) else scale.float()
