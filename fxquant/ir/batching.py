"""Splitting a batch of a graph's inputs into smaller ones."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from fxquant.ir.signature import Signature

_BATCH = "batch"


def rows_in(signature: Signature, inputs: Sequence[Tensor]) -> int:
    """1 where it cannot be split: an input whose size varies apart from the batch, such as edges, may index it."""
    apart = (e for e in signature.inputs if _BATCH not in e.dims and any(isinstance(d, str) for d in e.dims))
    return 1 if any(apart) and not signature.is_causal_lm else _sizes(signature, inputs).get(_BATCH, 1)


def piece_count(signature: Signature, inputs: Sequence[Tensor], most_rows: int) -> int:
    """1 where the graph would not hold for the pieces."""
    rows, sizes = rows_in(signature, inputs), _sizes(signature, inputs)
    count = max(-(-rows // most_rows), 1)
    pieces = [sizes | {_BATCH: size} for size in (rows // count, -(-rows // count))]
    return count if all(guard.holds(own) for guard in signature.guards for own in pieces) else 1


def split(signature: Signature, inputs: Sequence[Tensor], count: int) -> list[list[Tensor]]:
    parts = [
        x.tensor_split(count, axis) if axis is not None and x.shape[axis] > 1 else [x] * count
        for entry, x in zip(signature.inputs, inputs, strict=True)
        for axis in [entry.dims.index(_BATCH) if _BATCH in entry.dims else None]
    ]
    return [list(piece) for piece in zip(*parts, strict=True)]


def _sizes(signature: Signature, inputs: Sequence[Tensor]) -> dict[str, int]:
    """The largest of each, as an input may broadcast."""
    sizes: dict[str, int] = {}
    for entry, x in zip(signature.inputs, inputs, strict=True):
        for dim, size in zip(entry.dims, x.shape, strict=False):
            if isinstance(dim, str):
                sizes[dim] = max(sizes.get(dim, 0), size)
    return sizes
