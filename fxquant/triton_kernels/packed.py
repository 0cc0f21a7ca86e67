"""Quantized matrices as the product kernels hold them.

Each row is a run of 32-bit words, and a word has one code in each of its *planes*. A *span* of words holds
neighbouring columns plane by plane, so that the inputs which one plane of a span meets are neighbours too.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

WIDEST_SPAN = 16  # the depth of a matrix instruction


class Layout(NamedTuple):
    bits: int  # of a plane: 2, 4 or 8
    exponent_bits: int  # zero for integers. A float takes the highest bits of its plane
    is_signed: bool  # whether integers are in two's complement
    group: int  # the columns that share parameters, a multiple of a span's; zero for whole rows
    span: int

    @property
    def planes(self) -> int:
        return 32 // self.bits


class PackedMatrix(NamedTuple):
    """value = (element - zero) * scale + offset. The parameters are [groups, rows], in any type."""

    words: Tensor
    scales: Tensor
    zeros: Tensor | None
    offsets: Tensor | None
    depth: int
    layout: Layout

    def select(self, rows: Tensor) -> PackedMatrix:
        scales, zeros, offsets = (None if part is None else part.index_select(1, rows) for part in self[1:4])
        assert scales is not None
        return PackedMatrix(self.words.index_select(0, rows), scales, zeros, offsets, self.depth, self.layout)


def pack(fields: Tensor, layout: Layout) -> Tensor:
    """The words for [rows, depth] bytes, of which the lowest `layout.bits` count."""
    fields = functional.pad(fields, (0, -fields.shape[1] % (WIDEST_SPAN * layout.planes)))
    spans = fields.unflatten(1, (-1, layout.planes, layout.span)).mT & ((1 << layout.bits) - 1)
    by_byte = spans.reshape(len(fields), -1, 8 // layout.bits) << _shifts(layout, fields.device)
    return by_byte.sum(-1, dtype=torch.uint8).view(torch.int32)


def unpack(words: Tensor, layout: Layout, depth: int) -> Tensor:
    fields = words.view(torch.uint8)[..., None] >> _shifts(layout, words.device) & ((1 << layout.bits) - 1)
    return fields.reshape(len(words), -1, layout.span, layout.planes).mT.flatten(1)[:, :depth]


def _shifts(layout: Layout, device: torch.device) -> Tensor:
    return torch.arange(0, 8, layout.bits, dtype=torch.uint8, device=device)
