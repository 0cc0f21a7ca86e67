"""Holding values in memory up to a budget, and on disk past it."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

import torch
from torch import Tensor

from fxquant.errors import ConfigError, DataError
from fxquant.runs.paging import Scratch, default_folder

BATCHES_SHARE = 1 / 64  # of the budget, for the inputs themselves
BUDGET_VARIABLE = "FXQUANT_MEMORY_BUDGET_MB"
_DEFAULT_BUDGET_MB, _PAGED_BUDGET_MB = 4096, 128


def memory_budget(*, is_paged: bool = False) -> int:
    """The bytes of activations to keep in memory; few, where even the weights stay on disk."""
    text = os.environ.get(BUDGET_VARIABLE, str(_PAGED_BUDGET_MB if is_paged else _DEFAULT_BUDGET_MB))
    if not text.isdecimal():
        raise ConfigError(f"{BUDGET_VARIABLE} is {text!r}; it must be a whole number of megabytes.")
    return int(text) << 20


def _size(value: Any) -> int:
    if isinstance(value, (list, tuple)):
        return sum(map(_size, value))
    return value.nbytes if isinstance(value, Tensor) else 0


class Held:
    """A value in a store. Dropping the last reference frees its memory or its file."""

    def __init__(self, value: Any = None, path: Path | None = None, folder: object = None) -> None:
        self._value, self._path, self._folder = value, path, folder

    def get(self) -> Any:
        return self._value if self._path is None else torch.load(self._path, weights_only=True)


class Store:
    def __init__(self, budget: int, parent: Path | None = None) -> None:
        self.budget, self.parent, self.used, self.files = budget, parent or default_folder(), 0, 0
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    @staticmethod
    def beside(scratch: Scratch | None, share: float = 1.0) -> Store:
        """A store with that share of the budget, for a program that keeps its weights in `scratch`."""
        budget = int(share * memory_budget(is_paged=scratch is not None))
        return Store(budget, None if scratch is None else scratch.folder)

    def hold(self, value: Any) -> Held:
        size = _size(value)
        if size == 0 or self.used + size <= self.budget:
            held = Held(value)
            self.used += size
            weakref.finalize(held, self._release, size)
            return held
        self.files += 1
        try:
            self.parent.mkdir(parents=True, exist_ok=True)
            self._folder = self._folder or tempfile.TemporaryDirectory(
                prefix="fxquant-", dir=self.parent, ignore_cleanup_errors=True
            )
            path = Path(self._folder.name) / f"{self.files}.pt"
            torch.save(value, path)
        except (OSError, RuntimeError) as error:
            raise DataError(
                f"Cannot write calibration data to {self.parent}: {error}. Free some disk space, choose "
                f"another work folder or TMPDIR, raise {BUDGET_VARIABLE}, or use fewer batches."
            ) from error
        held = Held(path=path, folder=self._folder)
        weakref.finalize(held, path.unlink, True)
        return held

    def _release(self, size: int) -> None:
        self.used -= size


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

    def __deepcopy__(self, memo: object) -> Batches:
        return self[:]


def batch_numbers(batches: Sequence[list[Tensor]]) -> list[int]:
    return [batches.number(index) if isinstance(batches, Batches) else index for index in range(len(batches))]
