"""Arithmetic on a tensor's strides."""

from __future__ import annotations

from collections.abc import Sequence


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
