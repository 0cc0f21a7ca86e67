"""Figures that need no model. KL divergence is `numerics.distances.summed_kl`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

_NO_NOISE_DB = 200.0


def signal_and_noise(got: Tensor, wanted: Tensor) -> tuple[float, float]:
    """The summed squares of `wanted` and of the error. Masked scores, which are infinite, do not count."""
    finite = wanted.isfinite()
    signal, noise = (float(x[finite].cpu().double().square().sum()) for x in (wanted, got - wanted))
    return signal, noise


def decibels(signal: float, noise: float) -> float:
    """The signal-to-quantization-noise ratio (SQNR)."""
    return 10 * (math.log10(max(signal, 1e-30)) - math.log10(noise)) if noise else _NO_NOISE_DB


def word_error_rate(texts: Sequence[str], expected: Sequence[str]) -> float:
    """The words to change, add or drop, as a share of the expected ones."""
    edits = sum(_edit_distance(a.split(), b.split()) for a, b in zip(texts, expected, strict=True))
    return edits / max(sum(len(text.split()) for text in expected), 1)


def _edit_distance(words: Sequence[str], expected: Sequence[str]) -> int:
    row = list(range(len(expected) + 1))
    for word in words:
        above, row = row, [row[0] + 1]
        for index, other in enumerate(expected):
            row.append(min(above[index] + (word != other), above[index + 1] + 1, row[index] + 1))
    return row[-1]
