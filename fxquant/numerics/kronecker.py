"""A wide invertible matrix as the Kronecker product of two small ones, which are all that is stored or multiplied."""

from __future__ import annotations

import torch
from torch import Tensor

MOST_LEFT, MOST_RIGHT = 256, 128  # the sizes that the CPU's kernel takes


def kronecker_transform(x: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Each vector along the last axis, laid out as a matrix X, becomes left @ X @ right."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    y = x.to(dtype).unflatten(-1, (left.shape[0], right.shape[0])) @ right.to(dtype)
    return (left.to(dtype) @ y).flatten(-2).to(x.dtype)


def for_weights(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """The factors for the rows of a weight, which undo these on its inputs."""
    return torch.linalg.inv(left).T, torch.linalg.inv(right).T


def factor_sizes(width: int) -> tuple[int, int] | None:
    """The most even pair. A right factor of whole vectors comes first, as it is fastest."""
    pairs = [(width // size, size) for size in range(2, MOST_RIGHT + 1) if width % size == 0]
    pairs = [pair for pair in pairs if pair[0] <= MOST_LEFT]
    return min(pairs, key=lambda pair: (pair[1] % 32 > 0, sum(pair)), default=None)
