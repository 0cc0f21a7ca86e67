"""Turns stored weights into float tensors, each when it is needed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import EllipsisType

import torch
from torch import Tensor

from fxquant.models.prequantized.matrices import StoredWeight
from fxquant.runs.disk import require_room
from fxquant.runs.paging import SMALLEST_PAGED, Scratch

_LOADERS_ROUNDING = 2.0**-6  # they may multiply in bfloat16


def decoded(weight: Tensor | StoredWeight, dtype: torch.dtype, scratch: Scratch | None = None) -> Tensor:
    """In `scratch`, or else in memory. A tensor is returned as it is."""
    if isinstance(weight, Tensor):
        return weight
    pieces = (piece.to(dtype) for piece in weight.pieces())
    is_paged = scratch is not None and weight.numel() * dtype.itemsize >= SMALLEST_PAGED
    return (scratch.joined(pieces) if scratch and is_paged else torch.cat(list(pieces))).view(weight.shape)


def decoded_bytes(weights: Iterable[Tensor | StoredWeight], dtype: torch.dtype) -> int:
    return sum(weight.numel() * dtype.itemsize for weight in weights if isinstance(weight, StoredWeight))


def starts_alike(weight: StoredWeight, loaded: Tensor) -> bool:
    """Whether its first rows are those of a tensor that another loader has decoded."""
    ours = next(weight.pieces())
    theirs = loaded.detach().flatten(0, -2)[: len(ours)].to(ours)
    return torch.allclose(ours, theirs, _LOADERS_ROUNDING, torch.finfo(loaded.dtype).tiny)


@dataclass(frozen=True)
class Deferred:
    """transformers reads it as it does a safetensors slice, so a block's experts are decoded only to be stacked."""

    weight: StoredWeight
    dtype: torch.dtype
    scratch: Scratch | None

    def __getitem__(self, _: EllipsisType) -> Tensor:
        return decoded(self.weight, self.dtype, self.scratch)


def for_loading(
    weights: Mapping[str, Tensor | StoredWeight], dtype: torch.dtype, scratch: Scratch | None
) -> dict[str, Tensor | Deferred]:
    """A `state_dict` for `from_pretrained`. Refuses weights that `scratch` has no room for."""
    if scratch is not None and (size := decoded_bytes(weights.values(), dtype)):
        require_room("Decoding the quantized source", [(scratch.folder, size)])
    return {name: x if isinstance(x, Tensor) else Deferred(x, dtype, scratch) for name, x in weights.items()}
