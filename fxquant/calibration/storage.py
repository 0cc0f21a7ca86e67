"""Holding values on their GPU while there is room, in host memory up to a budget, and on disk past it."""

from __future__ import annotations

import functools
import io
import os
import tempfile
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal, overload

import torch
from torch import Tensor

from fxquant.compat.torch_api import tree_map_only
from fxquant.errors import ConfigError, DataError
from fxquant.numerics.strides import extent
from fxquant.runs import memory
from fxquant.runs.distributed import local_processes
from fxquant.runs.folders import make_private
from fxquant.runs.limits import free_memory
from fxquant.runs.paging import Scratch, default_folder

BATCHES_SHARE = 1 / 64  # of the budget, for the inputs themselves
BUDGET_VARIABLE = "FXQUANT_MEMORY_BUDGET_MB"
_DEFAULT_BUDGET_MB, _PAGED_BUDGET_MB = 4096, 128
_Place = Literal["gpu", "host"]


def memory_budget(*, is_paged: bool = False) -> int:
    """The bytes of activations to keep in memory; few, where even the weights stay on disk."""
    usual = min((_PAGED_BUDGET_MB if is_paged else _DEFAULT_BUDGET_MB) << 20, free_memory() // 4)
    return _given_budget(usual)


def _given_budget(default: int) -> int:
    text = os.environ.get(BUDGET_VARIABLE)
    if text is not None and not text.isdecimal():
        raise ConfigError(f"{BUDGET_VARIABLE} is {text!r}; it must be a whole number of megabytes.")
    return default if text is None else int(text) << 20


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [x for item in value for x in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


@dataclass(frozen=True)
class _Parked:
    """A tensor's memory, from its first element to its last, on the host. It gets its strides back."""

    flat: Tensor
    shape: torch.Size
    strides: tuple[int, ...]
    device: torch.device

    @staticmethod
    def of(x: Tensor) -> _Parked:
        x = x.detach().resolve_conj().resolve_neg()
        return _Parked(x.as_strided([extent(x.shape, x.stride())], [1]).cpu(), x.shape, x.stride(), x.device)

    def tensor(self) -> Tensor:
        return self.flat.to(self.device).as_strided(self.shape, self.strides)


@dataclass(frozen=True)
class _Span:
    """A parked tensor whose bytes are in a file."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    length: int
    checksum: int

    @staticmethod
    def write(file: BinaryIO, x: Tensor) -> _Span:
        parked = _Parked.of(x)
        data = parked.flat.view(torch.uint8).numpy().data
        file.write(data)
        return _Span(x.shape, parked.strides, x.dtype, x.device, len(parked.flat), zlib.crc32(data))

    def read(self, file: io.BufferedReader) -> Tensor:
        flat = torch.empty(self.length, dtype=self.dtype, device="cpu")
        data = flat.view(torch.uint8).numpy().data
        if file.readinto(data) != flat.nbytes or zlib.crc32(data) != self.checksum:
            raise DataError(f"{file.name}, which held calibration data, was cut short or damaged. Run again.")
        return _Parked(flat, self.shape, self.strides, self.device).tensor()


class Held:
    """A value in a store. Dropping the last reference frees its memory or its file."""

    def __init__(self, value: object) -> None:
        self._value = value

    def get(self) -> Any:
        return self._value


class _OnHost(Held):
    def get(self) -> Any:
        return tree_map_only(_Parked, _Parked.tensor, self._value)


class _OnDisk(Held):
    def __init__(self, spans: object, path: Path) -> None:
        self._value, self._path = spans, path

    def get(self) -> Any:
        with self._path.open("rb") as file:
            return tree_map_only(_Span, lambda span: span.read(file), self._value)


class _OnGpu(Held):
    """It moves when the GPU runs out of memory."""

    def __init__(self, store: Store, value: object, size: int) -> None:
        self._store, self._size, self._inner = store, size, store.counted(Held(value), size, "gpu")
        memory.holders.add(self)

    def get(self) -> Any:
        return self._inner.get()

    def release(self) -> None:
        memory.holders.discard(self)
        self._inner = self._store.hold_off_gpu(self.get(), self._size)


class Store:
    """`budget` is for the values of a CPU. Those of a GPU, which is far quicker than any disk, may take more."""

    def __init__(self, budget: int, parent: Path | None = None) -> None:
        self.budget, self.parent, self.files = budget, parent or default_folder(), 0
        self.used: dict[_Place, int] = {"gpu": 0, "host": 0}
        self._gpu_budget: int | None = None  # measured when the first value from there comes
        memory.holders.add(self)
        # Files to write over, by the power of two above their size. New ones cost far more.
        self._free: dict[int, list[Path]] = {}
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    @staticmethod
    def beside(scratch: Scratch | None, share: float = 1.0) -> Store:
        """A store with that share of the budget, for a program that keeps its weights in `scratch`."""
        budget = int(share * memory_budget(is_paged=scratch is not None))
        return Store(budget, None if scratch is None else scratch.folder)

    def hold(self, value: object) -> Held:
        tensors = _tensors(value)
        if not (size := sum(x.nbytes for x in tensors)):
            return Held(value)
        if gpu := next((x.device for x in tensors if memory.is_gpu(x.device)), None):
            if self.used["gpu"] + size <= self._room_on(gpu):
                return _OnGpu(self, value, size)
            return self.hold_off_gpu(value, size)
        if self.used["host"] + size <= self.budget:
            return self.counted(Held(value), size, "host")
        return self._on_disk(value, size)

    def hold_off_gpu(self, value: object, size: int) -> Held:
        if self.used["host"] + size <= self._parking_budget:
            return self.counted(_OnHost(tree_map_only(Tensor, _Parked.of, value)), size, "host")
        return self._on_disk(value, size)

    def counted(self, held: Held, size: int, place: _Place) -> Held:
        self.used[place] += size
        weakref.finalize(held, self._uncount, size, place)
        return held

    def release(self) -> None:
        self._gpu_budget = None

    def _room_on(self, gpu: torch.device) -> int:
        if self._gpu_budget is None:
            room = memory.room_on(gpu)
            self._gpu_budget = min(room, _given_budget(room))
        return self._gpu_budget

    @functools.cached_property
    def _parking_budget(self) -> int:
        return _given_budget(free_memory() // (2 * local_processes()))

    def _on_disk(self, value: object, size: int) -> Held:
        try:
            path = self._file_for(size)
            with path.open("r+b") as file:
                held = _OnDisk(tree_map_only(Tensor, functools.partial(_Span.write, file), value), path)
        except OSError as error:
            raise DataError(
                f"Cannot write calibration data to {self.parent}: {error}. Free some disk space, choose "
                f"another work folder or TMPDIR, raise {BUDGET_VARIABLE}, or use fewer batches."
            ) from error
        weakref.finalize(held, self._recycle, path, size)
        return held

    def _file_for(self, size: int) -> Path:
        if free := self._free.get(size.bit_length()):
            return free.pop()
        make_private(self.parent)
        self._folder = self._folder or tempfile.TemporaryDirectory(
            prefix="fxquant-", dir=self.parent, ignore_cleanup_errors=True
        )
        self.files += 1
        (path := Path(self._folder.name) / str(self.files)).touch()
        return path

    def _recycle(self, path: Path, size: int) -> None:
        self._free.setdefault(size.bit_length(), []).append(path)

    def _uncount(self, size: int, place: _Place) -> None:
        self.used[place] -= size


class Batches(Sequence[list[Tensor]]):
    """Graph inputs that can be replayed, however they first arrived."""

    def __init__(self, items: Sequence[tuple[int, Held]] = (), store: Store | None = None) -> None:
        self._items, self._store = list(items), store or Store.beside(None, BATCHES_SHARE)

    def append(self, inputs: Sequence[Tensor], number: int) -> None:
        """`number` is that of the user's batch, which may have been split."""
        # A loader may reuse its buffers for the next batch.
        copies = [tensor.detach().to("cpu", copy=True) for tensor in inputs]
        self._items.append((number, self._store.hold(copies)))

    def number(self, index: int) -> int:
        return self._items[index][0]

    def pick(self, indices: Sequence[int]) -> Batches:
        return Batches([self._items[index] for index in indices], self._store)

    def __len__(self) -> int:
        return len(self._items)

    @overload
    def __getitem__(self, index: int) -> list[Tensor]: ...
    @overload
    def __getitem__(self, index: slice) -> Batches: ...
    def __getitem__(self, index: int | slice) -> list[Tensor] | Batches:
        if isinstance(index, slice):
            return Batches(self._items[index], self._store)
        return self._items[index][1].get()

    def __reduce__(self) -> tuple[object, ...]:
        """Its files are temporary, so the values go along."""
        return Batches, ([(number, Held(held.get())) for number, held in self._items],)

    def __deepcopy__(self, memo: object) -> Batches:
        return self[:]


def batch_numbers(batches: Sequence[list[Tensor]]) -> list[int]:
    return [batches.number(index) if isinstance(batches, Batches) else index for index in range(len(batches))]


def picked(batches: Sequence[list[Tensor]], indices: Sequence[int]) -> Sequence[list[Tensor]]:
    """Those that are on disk stay there."""
    return batches.pick(indices) if isinstance(batches, Batches) else [batches[index] for index in indices]
