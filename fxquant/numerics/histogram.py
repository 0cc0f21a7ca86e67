"""A streaming histogram with logarithmic bins, and the KL search that runs on it."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

_BINS = 1 << 16
_HALF = _BINS // 2
_LINEAR_BINS = 2048


class Histogram:
    """Counts of float32 values by their top 16 bits.

    The bins are under 1% wide at every magnitude, so no range has to be known in advance, an outlier costs
    no resolution, and the counts do not depend on the order or the batching of the data.
    """

    def __init__(self) -> None:
        self.counts = torch.zeros(_BINS, dtype=torch.int64)

    def add(self, values: Tensor) -> None:
        bins = (values.contiguous().view(torch.int32) >> 16).bitwise_and_(_BINS - 1)
        self.counts += torch.bincount(bins, minlength=_BINS).cpu()

    def magnitudes(self) -> Histogram:
        folded = Histogram()
        folded.counts[:_HALF] = self.counts[:_HALF] + self.counts[_HALF:]
        return folded

    def points(self, position: int = _HALF) -> tuple[Tensor, Tensor]:
        """One value for each occupied bin (its middle, by default), ascending, with the bin's count."""
        bins = self.counts.nonzero()[:, 0]
        values, order = ((bins << 16) + position).to(torch.int32).view(torch.float32).sort()
        return values, self.counts[bins[order]].double()

    def quantile(self, share: float) -> float:
        values, counts = self.points(_BINS - 1)  # the outer edges, so that the share is really covered
        index = torch.searchsorted(counts.cumsum(0), share * counts.sum())
        return float(values[index.clamp(max=len(values) - 1)])


def least_divergence_limit(magnitudes: Histogram, largest: float, levels: int) -> float:
    """The clipping limit at which `levels` even steps lose the least information."""
    if levels >= _LINEAR_BINS or largest == 0:
        return largest
    # Exact zeros (after a ReLU, say) are kept by every limit, and their spike would drown the rest.
    nonzero = Histogram()
    nonzero.counts[1:] = magnitudes.counts[1:]
    starts, counts = (part.double().numpy() for part in nonzero.points(0))
    if not len(counts):
        return largest
    ends = nonzero.points(_BINS - 1)[0].double().numpy()
    totals = counts.cumsum()
    edges = np.linspace(0, ends[-1], _LINEAR_BINS + 1)
    knots, heights = np.stack([starts, ends], 1).ravel(), np.stack([totals - counts, totals], 1).ravel()
    linear = np.diff(np.interp(edges, knots, heights))
    # With one bin a level the two distributions agree trivially, so the search starts above that.
    stops = range(_LINEAR_BINS, min(max(2 * levels, 128), _LINEAR_BINS) - 1, -8)
    return float(edges[min(stops, key=lambda stop: _divergence(linear, stop, levels))])


def _divergence(counts: np.ndarray, stop: int, levels: int) -> float:
    kept = counts[:stop]
    observed = kept.copy()
    observed[-1] += counts[stop:].sum()
    level = np.arange(stop) * levels // stop
    occupied = observed > 0
    share = np.bincount(level, kept) / np.maximum(np.bincount(level, occupied), 1)
    p = observed[occupied] / counts.sum()
    q = np.maximum(share[level][occupied] / counts.sum(), 1e-12)
    return float((p * np.log(p / q)).sum())
