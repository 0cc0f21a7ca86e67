"""A program's `Originals` in a description and the weights file, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fxquant.backends.saved import schema
from fxquant.ir.originals import Change, Originals

_VECTOR = "#"  # and a number, where the model's tensors have their names


def _vectors(originals: Originals) -> dict[Tensor, int]:
    """Layers share many. Tensors are keys by their identity."""
    fields = (x for own in originals.changes.values() for change in own for x in vars(change).values())
    return {x: number for number, x in enumerate(dict.fromkeys(x for x in fields if isinstance(x, Tensor)))}


def described(originals: Originals | None) -> dict[str, tuple[schema.Change, ...]] | None:
    if originals is None:
        return None
    numbers = _vectors(originals)

    def one(change: Change) -> schema.Change:
        optional = change.shift, change.channels, change.left, change.right
        shift, channels, left, right = (None if x is None else numbers[x] for x in optional)
        return schema.Change(
            side=change.side,
            factors=numbers[change.factors],
            shift=shift,
            block=change.block,
            keeps_ones=change.keeps_ones,
            channels=channels,
            left=left,
            right=right,
        )

    return {name: tuple(map(one, own)) for name, own in originals.changes.items()}


def named_tensors(originals: Originals | None) -> dict[str, Tensor]:
    if originals is None:
        return {}
    return {**originals.tensors, **{f"{_VECTOR}{number}": x for x, number in _vectors(originals).items()}}


def are_factors(*matrices: Tensor | None) -> bool:
    return all(
        x is not None and x.dim() == 2 and x.shape[0] == x.shape[1] and x.dtype is torch.float32
        for x in matrices
    )


def read(
    changes: Mapping[str, Sequence[schema.Change]] | None, tensors: Mapping[str, Tensor]
) -> Originals | None:
    if changes is None:
        return None

    def vector(number: int | None) -> Tensor | None:
        return None if number is None else tensors[f"{_VECTOR}{number}"]

    def one(change: schema.Change) -> Change:
        factors, block = tensors[f"{_VECTOR}{change.factors}"], change.block
        if factors.dim() != 1 or factors.dtype is not torch.float32 or (block and len(factors) % block):
            raise ValueError("a recorded change is no vector of float32 in whole blocks")
        shift, channels, left, right = map(vector, (change.shift, change.channels, change.left, change.right))
        if (left is not None or right is not None) and not are_factors(left, right):
            raise ValueError("a recorded change has no two square matrices of float32")
        return Change(change.side, factors, shift, block, change.keeps_ones, channels, left, right)

    own = {name: x for name, x in tensors.items() if not name.startswith(_VECTOR)}
    return Originals(own, {name: tuple(map(one, steps)) for name, steps in changes.items()})
