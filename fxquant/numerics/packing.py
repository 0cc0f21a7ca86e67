"""Codes stored at their true width.

A tensor is packed as rows (its first axis; a vector is one row). Each row is a little-endian bit stream,
padded to a whole byte, with signed integers in two's complement. 8-bit codes and half floats stay as they are.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fxquant.config.dtypes import Format
from fxquant.numerics.formats import code_dtype

_WORDS = {16: torch.int16, 32: torch.int32}


def _is_plain(format: Format) -> bool:
    return format.bits == 8 or not format.is_scaled


def _matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


def packed_type(format: Format, shape: Sequence[int]) -> tuple[torch.dtype, tuple[int, ...]]:
    """The dtype and shape of what `pack` returns."""
    if _is_plain(format):
        return code_dtype(format), tuple(shape)
    rows, length = _matrix_shape(shape)
    return torch.uint8, (rows, -(-length * format.bits // 8))


def pack(codes: Tensor, format: Format) -> Tensor:
    if _is_plain(format):
        return codes.contiguous()
    rows = codes.reshape(_matrix_shape(codes.shape)).contiguous()
    if format.bits in _WORDS:
        return rows.to(_WORDS[format.bits]).view(torch.uint8)
    fields = rows.view(torch.uint8) & ((1 << format.bits) - 1)
    return _recut(fields, format.bits, 8, packed_type(format, codes.shape)[1][1])


def unpack(packed: Tensor, format: Format, shape: Sequence[int]) -> Tensor:
    if _is_plain(format):
        return packed
    if format.bits in _WORDS:
        words = packed.contiguous().view(_WORDS[format.bits]).to(code_dtype(format))
        return (words if format.is_signed else words & int(format.highest)).reshape(shape)
    fields = _recut(packed, 8, format.bits, _matrix_shape(shape)[1])
    if format.is_integer and format.is_signed:
        spare = 8 - format.bits
        fields = (fields << spare).view(torch.int8) >> spare
    return fields.reshape(shape)


def _recut(fields: Tensor, old_bits: int, new_bits: int, count: int) -> Tensor:
    """Reads each row as a bit stream of `old_bits` fields, and cuts `count` fields of `new_bits` from it."""
    period = math.lcm(old_bits, new_bits)
    per_period = period // old_bits
    old = functional.pad(fields, (0, -fields.shape[1] % per_period)).unflatten(1, (-1, per_period))
    new = []
    for start in range(0, period, new_bits):
        field = torch.zeros_like(old[..., 0])
        for index in range(start // old_bits, (start + new_bits - 1) // old_bits + 1):
            shift = index * old_bits - start
            field |= old[..., index] << shift if shift >= 0 else old[..., index] >> -shift
        new.append(field & ((1 << new_bits) - 1))
    return torch.stack(new, dim=-1).flatten(1)[:, :count].contiguous()
