"""The items of whatever holds the data: a list, a stream, a data set or a DataLoader."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any

import numpy as np
import torch.utils.data
from torch import Tensor

from fxquant.data import hub, media
from fxquant.data.batches import batches_of, empty_data_error, peek
from fxquant.data.columns import rows_of
from fxquant.data.objects import is_chat
from fxquant.data.samples import Quota, Reading

if TYPE_CHECKING:
    import datasets


class DataSet(Sequence[object]):
    """Items that are read one by one, by their places."""

    def __init__(self, read: Callable[[int], object], places: Sequence[int]) -> None:
        self._read, self._places = read, places

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> object:  # type: ignore[override]
        return self._read(self._places[index])


def _is_of(value: object, module: str, *names: str) -> bool:
    """It imports nothing: an object of the library means that the library is loaded."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)


def is_data_set(data: object) -> bool:
    """Whether it is of a kind that holds single samples, and any number of them."""
    return (
        isinstance(data, (torch.utils.data.Dataset, torch.utils.data.DataLoader))
        or _is_of(
            data, "datasets", "Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict", "Column"
        )
        or _is_of(data, "pandas", "DataFrame")
    )


def items_of(
    data: Any, is_batch: Callable[[object], bool], *, held_out: bool, decodes: bool
) -> tuple[object, Iterable[object]]:
    """The first item, and all of them: a sequence if they can be read in any order.

    Only with `decodes` does a data set decode its pictures. Otherwise that waits until each is used.
    """
    if _is_of(data, "datasets", "DatasetDict", "IterableDatasetDict") and data:
        data = data[hub.choose_split(list(map(str, data)), Reading(held_out=held_out), "The data set")]
    if isinstance(data, torch.utils.data.DataLoader) and data.batch_sampler is not None:
        data = _of_loader(data, is_batch)
    if _is_of(data, "datasets", "Dataset", "IterableDataset"):
        data = _undecoded(data, ("Audio",) if decodes else ("Audio", "Image"))
    items = [data] if media.is_array(data) and not is_batch(data) else _opened(data)
    if not isinstance(items, Sequence):
        return peek(items)
    if not len(items):
        raise empty_data_error()
    return items[0], items


def _opened(data: Any) -> Iterable[object]:
    if (
        isinstance(data, (str, os.PathLike))
        or is_chat(data)
        or media.is_picture(data)
        or media.is_recording(data)
    ):
        return [data]
    if isinstance(data, np.ndarray) and data.dtype.kind in "OU":
        return data.tolist()
    if isinstance(data, Mapping) and data and all(isinstance(column, list) for column in data.values()):
        return rows_of(data)  # a slice of a data set, or a tokenizer's lists
    if _is_of(data, "pandas", "DataFrame"):
        return DataSet(lambda index: data.iloc[index].to_dict(), range(len(data)))
    is_indexed = isinstance(data, Sized) and hasattr(data, "__getitem__") and not isinstance(data, Iterable)
    if is_indexed or _is_of(data, "datasets", "Dataset", "Column"):
        return DataSet(data.__getitem__, range(len(data)))
    return data if isinstance(data, (list, tuple, DataSet)) else batches_of(data)


def _undecoded(data: datasets.Dataset, kinds: tuple[str, ...]) -> datasets.Dataset:
    """The library needs torchcodec for sound. A transform that the user set on the data expects it decoded."""
    if getattr(data, "format", {}).get("type") == "custom":
        return data
    for name, feature in (data.features or {}).items():
        if _is_of(feature, "datasets", *kinds):
            data = data.cast_column(name, type(feature)(decode=False))
    return data


def _of_loader(loader: torch.utils.data.DataLoader[object], is_batch: Callable[[object], bool]) -> object:
    """Its batches if the model can take them, and else its samples."""
    is_default = loader.collate_fn is torch.utils.data.default_collate
    try:
        first, batches = peek(loader)
    except (TypeError, RuntimeError):  # pictures and rows of several lengths cannot be stacked
        if not is_default:
            raise
    else:
        if is_batch(first):
            return batches
        if not is_default:
            return itertools.chain.from_iterable(map(_samples_of, batches))
    dataset = loader.dataset
    if isinstance(dataset, torch.utils.data.IterableDataset):
        return dataset
    places = sorted(itertools.chain.from_iterable(loader.batch_sampler or ()))
    return DataSet(dataset.__getitem__, places)


def _samples_of(batch: Any) -> Iterable[object]:
    """Of what a user's own `collate_fn` gives: columns, samples and their labels, or samples."""
    if isinstance(batch, Mapping):
        return rows_of(batch)
    has_labels = isinstance(batch, tuple) and len(batch) > 1 and isinstance(batch[0], (list, tuple, Tensor))
    return batch[0] if has_labels else batch


def head(items: Iterable[object], quota: Quota) -> tuple[list[object], bool]:
    """As much of a stream as `quota` allows, and whether that is all of it."""
    kept, size = list[object](), 0
    for item in items:
        if quota.is_met(len(kept), size):
            return kept, False
        kept.append(item)
        size += _size(item)
    return kept, True


def _size(item: Any) -> int:
    """About the characters or bytes that it holds."""
    if isinstance(item, (str, bytes)) or (
        isinstance(item, list) and item and isinstance(item[0], (int, float))
    ):
        return len(item)
    if isinstance(item, (Mapping, list, tuple)):
        return sum(map(_size, item.values() if isinstance(item, Mapping) else item))
    if media.is_picture(item):
        return 3 * item.width * item.height
    return item.nbytes if media.is_array(item) else 0
