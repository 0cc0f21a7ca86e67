"""Operators that ONNX has and ATen lacks, and those whose result's type cannot be inferred."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fxquant.ir.signature import TensorType

_LIBRARY = torch.library.Library("fxquant", "FRAGMENT")


class Foreign:
    """A call that is no operator of PyTorch's. It returns a list, whose types were recorded at the probes."""

    tags = (torch.Tag.nondeterministic_seeded,)  # so that no pass folds or merges it
    samples: Sequence[list[Any]] = ()

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _operator(name: str, schema: str, run: Callable[..., object]) -> Callable[..., Any]:
    """Autograd and the meta device see the operators that `run` is made of."""
    _LIBRARY.define(name + schema)
    _LIBRARY.impl(name, run, "CompositeImplicitAutograd")
    return getattr(torch.ops.fxquant, name).default


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, adds: bool) -> Tensor:
    return x.index_put(indices.unbind(-1), updates, accumulate=adds)


def _top_k(x: Tensor, count: int, axis: int, largest: bool) -> list[Tensor]:
    return [part.narrow(axis, 0, count) for part in x.sort(dim=axis, descending=largest, stable=True)]


def _source_positions(size: int, length: int, scale: float, coordinates: str) -> Tensor:
    places = torch.arange(size, dtype=torch.float32)
    if coordinates == "align_corners":
        return places * (length - 1) / max(size - 1, 1)
    if coordinates == "asymmetric":
        return places / scale
    return places if coordinates == "pytorch_half_pixel" and size == 1 else (places + 0.5) / scale - 0.5


def _taps(positions: Tensor, mode: str, nearest: str) -> list[tuple[Tensor, Tensor | None]]:
    """The (index, weight) pairs whose sum is the value at each position."""
    if mode == "nearest":
        shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(nearest, 0.0)
        rounds_up = nearest in ("ceil", "round_prefer_floor")
        return [((positions + shift).ceil() if rounds_up else (positions + shift).floor(), None)]
    below = positions.floor()
    return [(below, below + 1 - positions), (below + 1, positions - below)]


def _resize(
    x: Tensor, sizes: list[int], scales: list[float], mode: str, coordinates: str, nearest: str
) -> Tensor:
    for axis, length in enumerate(x.shape):
        size = sizes[axis] if sizes else int(np.float32(length) * np.float32(scales[axis]))
        scale = size / max(length, 1) if sizes else scales[axis]
        if scale == 1 or not length:
            continue
        parts = []
        for index, weight in _taps(_source_positions(size, length, scale, coordinates), mode, nearest):
            part = x.index_select(axis, index.clamp(0, length - 1).long().to(x.device))
            parts.append(
                part if weight is None else part * weight.to(x).view(-1, *[1] * (x.dim() - axis - 1))
            )
        x = sum(parts[1:], parts[0])
    return x


gather_nd = _operator(
    "gather_nd", "(Tensor x, Tensor indices) -> Tensor", lambda x, indices: x[indices.unbind(-1)]
)
scatter_nd = _operator(
    "scatter_nd", "(Tensor x, Tensor indices, Tensor updates, bool adds) -> Tensor", _scatter_nd
)
# Of equal values, the earlier comes first.
top_k = _operator("top_k", "(Tensor x, int count, int axis, bool largest) -> Tensor[]", _top_k)
# ONNX's Resize in the modes "nearest" and "linear". One of `sizes` and `scales` has an entry for each axis.
resize = _operator(
    "resize",
    "(Tensor x, int[] sizes, float[] scales, str mode, str coordinates, str nearest) -> Tensor",
    _resize,
)
# These two follow their input's values. `recorded` is JSON: the number, or the count, at each probe.
item = _operator("item", "(Tensor x, str recorded) -> Scalar", lambda x, _: x.item())
nonzero = _operator("nonzero", "(Tensor x, str recorded) -> Tensor", lambda x, _: x.nonzero().T.contiguous())


def recorded_sample(target: object, args: Sequence[Any], probe: int) -> Any:
    """The type of a call that only a run on real values can show; None for any other call."""
    if isinstance(target, Foreign):
        return target.samples[probe]
    if target is not item and target is not nonzero:
        return None
    number = json.loads(args[1])[probe]
    return number if target is item else TensorType((len(args[0].shape), number), torch.int64)
