"""A KV cache that grows in place."""

from __future__ import annotations

import weakref
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxquant.errors import InputError
from fxquant.kernels.elementwise import ELEMENT_TYPES
from fxquant.kernels.layout import Fields
from fxquant.kernels.memory import ALIGNMENT, allocate, plain, round_up
from fxquant.kernels.plan import PlanBuilder, dense_strides
from fxquant.kernels.rounding import Rounder, code_type
from fxquant.numerics.cache_rows import trailer_bytes

_SPARE_TOKENS = 64


@dataclass(frozen=True)
class Entry:
    """The keys or the values of one layer, as [batch, heads, tokens, row]."""

    heads: int
    width: int
    dtype: torch.dtype
    rounder: Rounder | None = None  # for an 8-bit cache

    @property
    def row(self) -> int:
        if self.rounder is None or self.rounder.coding is not None:
            return self.width
        return self.width + trailer_bytes(self.rounder.grid, self.width)

    def fields(self) -> Fields:
        """The parts of the C struct `cache` that never change."""
        if self.rounder is None:
            return {"rows": {"type": ELEMENT_TYPES[self.dtype]}}
        round = self.rounder.fields(self.width)
        return {"rows": {"type": code_type(self.rounder.grid), "grid": round["grid"]}, "round": round}


@dataclass(frozen=True, eq=False)
class CacheLayout:
    entries: tuple[Entry, ...]


class CacheView(NamedTuple):
    """A cache as a plan sees it: its addresses and its length are slots."""

    layout: CacheLayout
    batch: int
    fresh: int
    length: object
    sides: Sequence[Fields]


class KVCache:
    """Every layer's keys and values in one block with room to spare. A call appends `fresh` tokens, between
    `open` and `close`."""

    def __init__(self, layout: CacheLayout, batch: int) -> None:
        self.layout = layout
        self.batch = batch
        self.length = self.fresh = self.capacity = 0
        self.block = allocate(0)
        self._places: list[tuple[tuple[int, ...], int]] = []  # each entry's strides and offset, in elements
        self._slots = array("q")
        self._handed_out: list[tuple[object, ...]] = []
        self._loans: list[weakref.ref[np.ndarray]] = []  # each lives as long as any tensor of one handing out

    def open(self, fresh: int, expected: int = 0) -> None:
        """Makes room for `fresh` more tokens. `expected` is a guess at the final length."""
        needed = self.length + fresh
        if needed > self.capacity or not self._places:
            self._grow(max(expected, needed + needed // 2 + _SPARE_TOKENS if expected < needed else 0))
        self.fresh = fresh

    def close(self) -> None:
        self.length += self.fresh
        self.fresh = 0

    def _grow(self, capacity: int) -> None:
        old, entries = self._views(self.block.array), self.layout.entries
        shapes = [(self.batch, entry.heads, capacity, entry.row) for entry in entries]
        sizes = [self.batch * entry.heads * capacity * entry.row * entry.dtype.itemsize for entry in entries]
        self.block, start = allocate(sum(round_up(size, ALIGNMENT) for size in sizes)), 0
        self._places, self._slots, self._loans, self.capacity = [], array("q"), [], capacity
        for entry, shape, size in zip(entries, shapes, sizes, strict=True):
            strides = dense_strides(shape)
            self._places.append((strides, start // entry.dtype.itemsize))
            self._slots.extend((self.block.address + start, *strides[:2]))
            start += round_up(size, ALIGNMENT)
        self._fill(old)

    def _views(self, memory: np.ndarray) -> list[Tensor]:
        if not self._places:
            return []
        entries = self.layout.entries
        typed = {dtype: torch.from_numpy(memory).view(dtype) for dtype in {entry.dtype for entry in entries}}
        return [
            typed[entry.dtype].as_strided((self.batch, entry.heads, self.length, entry.row), *place)
            for entry, place in zip(entries, self._places, strict=True)
        ]

    def _fill(self, tensors: Sequence[Tensor]) -> None:
        if self.length:
            for view, tensor in zip(self._views(self.block.array), tensors, strict=True):
                view.copy_(plain(tensor).detach())

    def slot_values(self) -> array[int]:
        if self.length + self.fresh > self.capacity or not self._places:
            raise InputError("The KV cache has no room for this call: open it first.")
        return array("q", (self.length,)) + self._slots

    def view(self, builder: PlanBuilder) -> CacheView:
        length, sides = builder.slot(), []
        for entry in self.layout.entries:
            fields = entry.fields()
            data = builder.slot()
            strides = (builder.slot(), builder.slot(), entry.row)
            sides.append({**fields, "rows": {**fields["rows"], "data": data, "strides": strides}})
        return CacheView(self.layout, self.batch, self.fresh, length, sides)

    def tensors(self) -> list[Tensor]:
        """Views of what the cache holds. Given back to `resume`, they are extended with no copy."""
        loan = self.block.array[:]
        views = self._views(loan)
        self._handed_out = _whereabouts(views)
        self._loans = [*self._loans[-1:], weakref.ref(loan)]
        _owners[id(views[0])] = self
        weakref.finalize(views[0], _owners.pop, id(views[0]), None)
        return views

    @staticmethod
    def overlaps_earlier(present: Sequence[Tensor]) -> bool:
        """Whether someone still holds the tensors that these extend, so that an edit would change both."""
        owner = next(filter(None, map(_owners.get, map(id, present))), None)
        return owner is not None and any(loan() is not None for loan in owner._loans[:-1])

    @staticmethod
    def resume(layout: CacheLayout, past: Sequence[Tensor], fresh: int, expected: int = 0) -> KVCache:
        """An open cache that starts with `past`, whose tensors keep their values whatever is appended.

        `expected` is a guess at how many tokens will be, in all.
        """
        # Only the first call to extend some tensors may do it in place: a second would overwrite its tokens.
        owner = _owners.pop(id(past[0]), None)
        if owner and owner.layout is layout and owner._handed_out == _whereabouts(past):
            owner.open(fresh)
            return owner
        cache, length = KVCache(layout, past[0].shape[0]), past[0].shape[-2]
        for entry, tensor in zip(layout.entries, past, strict=True):
            wanted = (cache.batch, entry.heads, length, entry.row)
            if tensor.shape != wanted or tensor.dtype.is_floating_point != entry.dtype.is_floating_point:
                raise InputError(
                    f"The cache holds a {tensor.dtype} tensor of shape {tuple(tensor.shape)} where this "
                    f"model keeps {entry.dtype} ones of shape {wanted}. Pass one that it returned."
                )
        cache.open(length + fresh, length + expected)
        cache.length, cache.fresh = length, fresh
        cache._fill(past)
        return cache


def _whereabouts(tensors: Sequence[Tensor]) -> list[tuple[object, ...]]:
    """What `set_`, `.data =`, `share_memory_` and their like change in a tensor that stays the same object."""
    return [(id(x), x.data_ptr(), x.shape, x.stride(), x.dtype) for x in tensors]


# The cache behind each live first tensor that `tensors` handed out.
_owners: dict[int, KVCache] = {}
