"""KV-cache rows as bytes: each head's 8-bit codes, followed by its own parameters where they are dynamic.

With the parameters inside the row, whatever reorders or crops a cache keeps them with their codes.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fxquant.numerics import formats
from fxquant.numerics.fitting import fit
from fxquant.numerics.grid import Affine, Grid

_FLOAT_BYTES = 4


def trailer_bytes(grid: Grid, width: int) -> int:
    """The bytes that follow `width` codes: float32 scales, then float32 zero points if there are any."""
    return grid.param_shape((1, width))[-1] * _FLOAT_BYTES * (1 + grid.has_zero_point)


def encode_rows(x: Tensor, grid: Grid) -> Tensor:
    if not x.numel():
        return x.new_empty((*x.shape[:-1], x.shape[-1] + trailer_bytes(grid, x.shape[-1])), dtype=torch.uint8)
    affine = fit(x, grid).affine(grid)
    codes = formats.encode(grid.snap(x, affine.map(lambda part: grid.spread(part, x.shape))), grid.format)
    parts = [part for part in (codes, affine.scale, affine.zero_point) if part is not None]
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], dim=-1)


def decode_rows(rows: Tensor, grid: Grid, width: int, dtype: torch.dtype) -> Tensor:
    if not rows.numel():
        return rows.new_empty((*rows.shape[:-1], width), dtype=dtype)
    codes = rows[..., :width].view(formats.code_dtype(grid.format))
    trailer = rows[..., width:].clone(memory_format=torch.contiguous_format).view(torch.float32)
    affine = Affine(*trailer.chunk(1 + grid.has_zero_point, dim=-1))
    affine = affine.map(lambda part: grid.spread(part, codes.shape))
    return affine.value(formats.decode(codes, grid.format)).to(dtype)
