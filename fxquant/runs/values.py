"""Results as bytes, for checkpoints and for other processes. Reading them runs no code."""

from __future__ import annotations

from collections.abc import Callable
from typing import IO, Any

import torch
from torch import Tensor

from fxquant.numerics.grid import Grid, QParams
from fxquant.numerics.tensor import QuantizedTensor

_CODES = "quantized tensor"


def write(value: object, file: IO[bytes]) -> None:
    """`value` is made of tensors, quantized tensors, numbers and text, in lists, tuples and dicts."""
    torch.save(_plain(value), file)


def read(file: IO[bytes], device: torch.device | str = "cpu") -> Any:
    return _restored(torch.load(file, map_location=device, weights_only=True))


def on_cpu(value: object) -> object:
    return value.cpu() if isinstance(value, Tensor) else _each(value, on_cpu)


def _each(value: object, change: Callable[[object], object]) -> object:
    if isinstance(value, dict):
        return {key: change(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(change, value))
    return value


def _plain(value: object) -> object:
    if isinstance(value, QuantizedTensor):
        return {_CODES: _plain([str(value.grid), value.shape, value.packed, value.params])}
    if (
        isinstance(value, Tensor)
        and value.is_contiguous()
        and value.untyped_storage().nbytes() > value.nbytes
    ):
        return value.clone()  # all of a view's storage would be written
    return _each(value, _plain)


def _restored(value: object) -> object:
    if isinstance(value, dict) and _CODES in value:
        grid, shape, packed, params = value[_CODES]
        return QuantizedTensor(Grid.parse(grid), shape, packed, QParams(*params))
    return _each(value, _restored)
