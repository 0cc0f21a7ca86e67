"""Orthogonal matrices that spread each channel's energy over all the others, at any width."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

_SYLVESTER = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64)


@functools.lru_cache(maxsize=16)
def hadamard_matrix(size: int) -> Tensor:
    """A symmetric orthogonal float64 matrix, so it is its own inverse.

    For a power of two it is Sylvester's Hadamard matrix. An odd factor of the size contributes a Hartley
    matrix (the first factor of the Kronecker product), whose entries are within sqrt(2) of flat.
    """
    odd = size // (size & -size)
    angles = torch.outer(*[torch.arange(odd, dtype=torch.float64)] * 2) * (2 * math.pi / odd)
    matrix = angles.cos() + angles.sin()
    while len(matrix) < size:
        matrix = torch.kron(matrix, _SYLVESTER)
    return matrix / math.sqrt(size)


def hadamard_transform(x: Tensor, block: int) -> Tensor:
    """Multiplies each run of `block` values along the last axis by `hadamard_matrix(block)`."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    # As a Kronecker product of two small factors, a wide transform costs far less than its full matrix.
    inner = block if block <= 128 else min(block & -block, 64)
    y = x.to(dtype).unflatten(-1, (x.shape[-1] // block, block // inner, inner))
    y = y @ hadamard_matrix(inner).to(y)
    if inner < block:
        y = hadamard_matrix(block // inner).to(y) @ y
    return y.reshape(x.shape).to(x.dtype)


def largest_block(width: int, limit: int) -> int:
    """The largest power of two, up to `limit`, that divides `width`."""
    return min(width & -width, 1 << (limit.bit_length() - 1))
