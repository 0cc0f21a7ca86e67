"""The batches of whatever the user passes as `data`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fxquant.errors import DataError

Batch = Tensor | np.ndarray | Sequence[object] | Mapping[str, object]  # one input, arguments or keywords


def peek(data: Iterable[Any]) -> tuple[Any, Iterable[Any]]:
    """The first batch, and data that still has it, even where it can be read only once."""
    batches = batches_of(data)
    first = next(batches, None)
    if first is None:
        raise empty_data_error()
    if isinstance(data, (list, tuple)) and first is data[0]:
        return first, data
    return first, itertools.chain([first], batches)


def batches_of(data: Any) -> Iterator[Batch]:
    if callable(getattr(data, "get_next", None)):  # onnxruntime's CalibrationDataReader
        return itertools.takewhile(
            lambda batch: batch is not None, (data.get_next() for _ in itertools.count())
        )
    if isinstance(data, (Tensor, np.ndarray, Mapping)) or not (
        isinstance(data, Iterable) or hasattr(data, "__getitem__")
    ):
        raise DataError(
            f"data must be an iterable of batches, not a {type(data).__name__}. For one batch, pass [batch]."
        )
    return iter(data)


def empty_data_error() -> DataError:
    return DataError("The data is empty. Pass at least one batch; a generator can be read only once.")
