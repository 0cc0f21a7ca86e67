"""Decodes the quantized matrices of any checkpoint, a run of rows at a time, with no code of our writers'."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_VALUES_AT_ONCE = 1 << 20
_EXPONENT_BITS = {"fp4": 2, "fp6_e2m3": 2, "fp6_e3m2": 3}


class Spec(NamedTuple):
    element: str  # such as "int4" or "fp8_e4m3"
    scope: str = "tensor"
    group_size: int = 0
    symmetric: bool = True
    is_dynamic: bool = False
    has_outer_scale: bool = False
    group_rows: int = 1  # a block is a group of several rows

    @property
    def bits(self) -> int:
        return int(re.findall(r"\d+", self.element)[0])

    @property
    def is_integer(self) -> bool:
        return "int" in self.element

    def __str__(self) -> str:
        if self.group_rows > 1:
            return f"{self.element} per block of {self.group_rows} x {self.group_size}"
        return f"{self.element} per {self.scope}" + (f" of {self.group_size}" if self.group_size else "")


class StoredMatrix(NamedTuple):
    """value = (element - zero_point) * scale * outer_scale. The last groups of a row or column may be short."""

    spec: Spec
    shape: tuple[int, int]
    elements: Callable[[slice], Tensor]
    scale: Tensor  # bytes are powers of two
    zero_point: Tensor | None = None
    outer_scale: Tensor | None = None
    groups: Tensor | None = None  # each column's, where they are not in order

    @property
    def _block(self) -> tuple[int, int]:
        spec = self.spec
        return self.shape if spec.scope == "tensor" else (spec.group_rows, spec.group_size or self.shape[1])

    @property
    def _blocks(self) -> tuple[int, int]:
        return -(-self.shape[0] // self._block[0]), -(-self.shape[1] // self._block[1])

    @property
    def is_consistent(self) -> bool:
        """Whether its parameters are those that its spec needs."""
        blocks, groups = self._blocks, self.groups
        parameters = [self.scale] if self.zero_point is None else [self.scale, self.zero_point]
        return (
            all(x.shape == blocks or (x.dim() < 2 and blocks == (x.numel(), 1)) for x in parameters)
            and (self.scale.is_floating_point() or self.scale.dtype is torch.uint8)
            and (self.outer_scale is None or self.outer_scale.numel() == 1)
            and (
                groups is None
                or (groups.shape == self.shape[1:] and bool(((groups >= 0) & (groups < blocks[1])).all()))
            )
        )

    def pieces(self) -> Iterator[Tensor]:
        """Runs of its rows, in float32."""
        (height, width), (block_height, block_width) = self.shape, self._block
        columns = torch.arange(width) // block_width if self.groups is None else self.groups.long()

        def spread(parameter: Tensor, rows: slice) -> Tensor:
            blocks = torch.arange(height)[rows] // block_height
            own = parameter.reshape(self._blocks)[blocks[0] : blocks[-1] + 1].float()
            return (own if own.shape[1] == 1 else own[:, columns])[blocks - blocks[0]]

        step = max(_VALUES_AT_ONCE // width, 1)
        for rows in (slice(start, start + step) for start in range(0, height, step)):
            elements, scale = self.elements(rows).float(), spread(self.scale, rows)
            if self.scale.dtype is torch.uint8:
                scale = torch.exp2(scale - 127)
            if self.outer_scale is not None:
                scale = scale * self.outer_scale
            if self.zero_point is not None:
                elements = elements - spread(self.zero_point, rows)
            yield elements * scale


class StoredWeight(NamedTuple):
    """A matrix, or a stack of experts."""

    matrices: list[StoredMatrix]
    is_stack: bool = False
    transposed: bool = False  # the float model has each matrix the other way round

    @property
    def shape(self) -> tuple[int, ...]:
        matrix = self.matrices[0].shape[:: -1 if self.transposed else 1]
        return (len(self.matrices), *matrix) if self.is_stack else matrix

    def numel(self) -> int:
        return math.prod(self.shape)

    def pieces(self) -> Iterator[Tensor]:
        """Runs of the rows of its matrices, as the float model has them."""
        for matrix in self.matrices:
            yield from [torch.cat(list(matrix.pieces())).T] if self.transposed else matrix.pieces()


def float_matrix(
    spec: Spec, stored: Tensor, scale: Tensor, outer_scale: Tensor | None = None
) -> StoredMatrix:
    """Of FP8 values, or of narrower ones that are packed in bytes."""
    width = stored.shape[1] * 8 // spec.bits

    def elements(rows: slice) -> Tensor:
        if spec.bits == 8:
            return stored[rows]
        return _minifloats(spec)[unpack(stored[rows], spec.bits, width).long()]

    return StoredMatrix(spec, (len(stored), width), elements, scale, None, outer_scale)


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` unsigned fields of each row, which is a little-endian bit stream."""
    data, mask = packed.flatten().view(torch.uint8).reshape(len(packed), -1), (1 << bits) - 1
    if 8 % bits == 0:
        return torch.stack([data >> shift & mask for shift in range(0, 8, bits)], -1).flatten(1)[:, :count]
    starts, data = torch.arange(count) * bits, functional.pad(data, (0, 1)).int()
    return ((data[:, starts // 8] | data[:, starts // 8 + 1] << 8) >> starts % 8 & mask).to(torch.uint8)


def _minifloats(spec: Spec) -> Tensor:
    exponent_bits = _EXPONENT_BITS[spec.element]
    steps, bias = 1 << (spec.bits - 1 - exponent_bits), (1 << (exponent_bits - 1)) - 1
    sizes = [
        (bool(exponent) + step / steps) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(1 << exponent_bits)
        for step in range(steps)
    ]
    return torch.tensor([*sizes, *(-size for size in sizes)])
