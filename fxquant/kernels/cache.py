"""A KV cache that grows in place, and lets go of the tokens that have left a sliding window."""

from __future__ import annotations

import math
import weakref
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxquant.errors import InputError
from fxquant.kernels.elementwise import ELEMENT_TYPES
from fxquant.kernels.layout import Fields
from fxquant.kernels.memory import ALIGNMENT, Block, allocate, plain, round_up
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
    window: int | None = None  # the masks show a token only so many, itself included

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
    """A cache as a plan sees it: its addresses and its lengths are slots."""

    layout: CacheLayout
    batch: int
    fresh: int
    spans: Mapping[int | None, Fields]  # by window: how many tokens it holds, and how many came before those
    sides: Mapping[int, Fields]  # by entry


class _Group:
    """The entries of one window, in one block that has room for the tokens from `first` to `stop`."""

    def __init__(self, entries: dict[int, Entry], batch: int) -> None:
        self.entries, self.batch = entries, batch
        self.first = self.stop = 0
        self.kept = 0  # the first token that is still wanted
        self.block = allocate(0)
        self.slots = array("q")
        self.loans: list[weakref.ref[np.ndarray]] = []  # each lives as long as any tensor of one handing out
        self._places: list[tuple[tuple[int, ...], int]] = []  # each entry's strides and offset, in elements

    def reserve(self, length: int, fresh: int) -> None:
        needed = length + fresh
        is_wasteful = self.kept - self.first > needed - self.kept + 2 * _SPARE_TOKENS
        if needed > self.stop or is_wasteful or not self.slots:
            self.move(self.views(self.block.array, length), needed)

    def move(self, tensors: Sequence[Tensor], needed: int, expected: int = 0) -> None:
        """To a new block, so that what was handed out keeps its values. `tensors` start at `kept`."""
        stop = expected if expected >= needed else needed + (needed - self.kept) // 2 + _SPARE_TOKENS
        entries = self.entries.values()
        shapes = [(self.batch, entry.heads, stop - self.kept, entry.row) for entry in entries]
        sizes = [math.prod(shape) * x.dtype.itemsize for x, shape in zip(entries, shapes, strict=True)]
        self.block, start = allocate(sum(round_up(size, ALIGNMENT) for size in sizes)), 0
        self._places, self.slots, self.loans, self.first, self.stop = [], array("q"), [], self.kept, stop
        for entry, shape, size in zip(entries, shapes, sizes, strict=True):
            strides = dense_strides(shape)
            self._places.append((strides, start // entry.dtype.itemsize))
            self.slots.extend((self.block.address + start, *strides[:2]))
            start += round_up(size, ALIGNMENT)
        if tensors and (count := tensors[0].shape[2]):
            for view, tensor in zip(self.views(self.block.array, self.kept + count), tensors, strict=True):
                view.copy_(plain(tensor).detach())

    def views(self, memory: np.ndarray, length: int) -> list[Tensor]:
        """Of the tokens from `kept` to `length`."""
        if not self._places:
            return []
        entries, skipped = self.entries.values(), self.kept - self.first
        typed = {dtype: torch.from_numpy(memory).view(dtype) for dtype in {entry.dtype for entry in entries}}
        return [
            typed[entry.dtype].as_strided(
                (self.batch, entry.heads, length - self.kept, entry.row), strides, start + skipped * entry.row
            )
            for entry, (strides, start) in zip(entries, self._places, strict=True)
        ]


class KVCache:
    """Every layer's keys and values, with room to spare. A call appends `fresh` tokens, between `open` and `close`."""

    def __init__(self, layout: CacheLayout, batch: int) -> None:
        self.layout = layout
        self.batch = batch
        self.length = self.fresh = 0
        self._groups = {
            window: _Group({i: x for i, x in enumerate(layout.entries) if x.window == window}, batch)
            for window in dict.fromkeys(entry.window for entry in layout.entries)
        }
        self._handed_out: list[tuple[object, ...]] = []

    @property
    def blocks(self) -> list[Block]:
        return [group.block for group in self._groups.values()]

    def open(self, fresh: int) -> None:
        """Makes room for `fresh` more tokens."""
        for group in self._groups.values():
            group.reserve(self.length, fresh)
        self.fresh = fresh

    def close(self) -> None:
        self.length += self.fresh
        self.fresh = 0

    def slide(self) -> None:
        """Gives up the tokens that no later one sees."""
        for window, group in self._groups.items():
            if window is not None:
                group.kept = max(group.kept, self.length - window + 1)

    def slot_values(self) -> array[int]:
        values = array("q")
        for group in self._groups.values():
            if not (group.slots and group.first <= self.length <= group.stop - self.fresh):
                raise InputError("The KV cache has no room for this call: open it first.")
            values += array("q", (self.length - group.first, group.first)) + group.slots
        return values

    def view(self, builder: PlanBuilder) -> CacheView:
        spans: dict[int | None, Fields] = {}
        sides: dict[int, Fields] = {}
        for window, group in self._groups.items():
            spans[window] = {"past": builder.slot(), "dropped": builder.slot()}
            for index, entry in group.entries.items():
                fields = entry.fields()
                data = builder.slot()
                strides = (builder.slot(), builder.slot(), entry.row)
                sides[index] = {**fields, "rows": {**fields["rows"], "data": data, "strides": strides}}
        return CacheView(self.layout, self.batch, self.fresh, spans, sides)

    def tensors(self) -> list[Tensor]:
        """Views of what the cache holds. Given to `resume`, whole or cut to their windows, they grow with no copy."""
        by_entry: dict[int, Tensor] = {}
        for group in self._groups.values():
            loan = group.block.array[:]
            by_entry.update(zip(group.entries, group.views(loan, self.length), strict=True))
            group.loans = [*group.loans[-1:], weakref.ref(loan)]
        views = [by_entry[index] for index in sorted(by_entry)]
        self._handed_out = _whereabouts(views)
        _owners[views[0].untyped_storage()] = self
        return views

    @staticmethod
    def overlaps_earlier(present: Sequence[Tensor]) -> bool:
        """Whether someone still holds the tensors that these extend, so that an edit would change both."""
        owner = next(filter(None, (_owners.get(x.untyped_storage()) for x in present)), None)
        groups = owner._groups.values() if owner else ()
        return any(loan() is not None for group in groups for loan in group.loans[:-1])

    @staticmethod
    def resume(
        layout: CacheLayout, past: Sequence[Tensor], length: int, fresh: int, expected: int = 0
    ) -> KVCache:
        """An open cache that goes on from `length` tokens. `past` keeps its values whatever is appended.

        `expected` is a guess at how many tokens will be appended, in all.
        """
        kept = _first_tokens(layout, past, length)
        # Only the first call to extend some tensors may do it in place: a second would overwrite its tokens.
        owner = _owners.pop(past[0].untyped_storage(), None)
        if owner and owner._ends_with(layout, past, length, kept):
            for window, group in owner._groups.items():
                group.kept = kept[window]
            owner.open(fresh)
            return owner
        cache, needed = KVCache(layout, past[0].shape[0]), length + fresh
        for window, group in cache._groups.items():
            group.kept = kept[window]
            group.move([past[i] for i in group.entries], needed, length + expected)
        cache.length, cache.fresh = length, fresh
        return cache

    def _ends_with(
        self, layout: CacheLayout, past: Sequence[Tensor], length: int, kept: Mapping[int | None, int]
    ) -> bool:
        holds = all(group.kept <= kept.get(window, -1) for window, group in self._groups.items())
        return (
            (layout, length) == (self.layout, self.length)
            and holds
            and _whereabouts(past) == self._handed_out
        )


def _first_tokens(layout: CacheLayout, past: Sequence[Tensor], length: int) -> dict[int | None, int]:
    """By window, the first token that `past` holds. Refuses a past that does not fit."""
    firsts: dict[int | None, int] = {None: 0}
    for entry, tensor in zip(layout.entries, past, strict=True):
        may_drop = max(length - entry.window + 1, 0) if entry.window else 0
        first = firsts.setdefault(entry.window, min(max(length - tensor.shape[-2], 0), may_drop))
        wanted = (past[0].shape[0], entry.heads, length - first, entry.row)
        if tensor.shape != wanted or tensor.dtype.is_floating_point != entry.dtype.is_floating_point:
            raise InputError(
                f"The cache holds a {tensor.dtype} tensor of shape {tuple(tensor.shape)} where this "
                f"model keeps {entry.dtype} ones of shape {wanted}. Pass one that it returned."
            )
    return firsts


def _whereabouts(tensors: Sequence[Tensor]) -> list[tuple[object, ...]]:
    """Where each one's tokens end. That stays if the first are cut off, and not after `set_` or `share_memory_`."""
    return [
        (x.data_ptr() + x.shape[2] * x.shape[3] * x.itemsize, len(x), x.stride(), x.dtype) for x in tensors
    ]


# The cache behind the memory of each first tensor that `tensors` handed out.
_owners = weakref.WeakKeyDictionary[torch.UntypedStorage, KVCache]()
