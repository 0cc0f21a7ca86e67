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


def _matrix_for(x: Tensor, size: int) -> Tensor:
    if x.is_cpu or torch.compiler.is_compiling():
        return hadamard_matrix(size).to(x)
    return _matrix_on(x.device, x.dtype, size)


@functools.cache
def _matrix_on(device: torch.device, dtype: torch.dtype, size: int) -> Tensor:
    """Kept for good: a copy to a GPU would wait for it in every call, and a CUDA graph may hold its address."""
    with torch.inference_mode(False):
        return hadamard_matrix(size).to(dtype).to(device)


def hadamard_transform(x: Tensor, block: int) -> Tensor:
    """Multiplies each run of `block` values along the last axis by `hadamard_matrix(block)`."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    # As a Kronecker product of two small factors, a wide transform costs far less than its full matrix.
    inner = block if block <= 128 else min(block & -block, 64)
    y = x.to(dtype).unflatten(-1, (x.shape[-1] // block, block // inner, inner))
    y = y @ _matrix_for(y, inner)
    if inner < block:
        y = _matrix_for(y, block // inner) @ y
    return y.reshape(x.shape).to(x.dtype)


def online_block(width: int) -> int:
    """A block for a transform at run time: a power of two, which is fastest, if a fair one divides the width."""
    return min(width & -width, 1024) if width % 32 == 0 else width


def sign_generator(seed: int | None, offset: int = 0) -> torch.Generator | None:
    """For rotations with random signs, after `offset` signs have been drawn. With no seed there is none."""
    if seed is None:
        return None
    generator = torch.Generator().manual_seed(seed)
    _signs(offset, generator)
    return generator


def _signs(count: int, generator: torch.Generator) -> Tensor:
    return torch.randint(2, (count,), generator=generator) * 2.0 - 1


class Rotation:
    """A Hadamard transform in blocks, after random signs if there is a generator for them.

    With `keeps_ones`, a reflection then takes the image of the all-ones vector back to it. Such a rotation
    leaves the mean alone, so it passes through LayerNorm as any rotation does through RMSNorm.
    """

    def __init__(
        self,
        width: int,
        block: int,
        generator: torch.Generator | None = None,
        *,
        keeps_ones: bool = False,
        signs: Tensor | None = None,
    ) -> None:
        self.block, self.mirror = block, None
        if signs is None:
            signs = torch.ones(width) if generator is None else _signs(width, generator)
        self.signs = signs
        if keeps_ones:
            gap = (hadamard_transform(self.signs.double(), block) - 1).view(-1, block)
            self.mirror = torch.nn.functional.normalize(gap, dim=1, eps=1e-6)

    def __call__(self, x: Tensor, axis: int = -1) -> Tensor:
        """Rotates the vectors along `axis`."""
        y = hadamard_transform(x.movedim(axis, -1) * self.signs.to(x), self.block)
        return self._reflected(y).movedim(-1, axis)

    def inverse(self, y: Tensor) -> Tensor:
        """Along the last axis."""
        return hadamard_transform(self._reflected(y), self.block) * self.signs.to(y)

    def _reflected(self, y: Tensor) -> Tensor:
        if self.mirror is None:
            return y
        blocks, mirror = y.unflatten(-1, (-1, self.block)), self.mirror.to(y)
        return (blocks - 2 * (blocks * mirror).sum(dim=-1, keepdim=True) * mirror).flatten(-2)
