"""Stray values in calibration data, such as a sensor's glitch, which must not decide a range or a Hessian.

They are caught in the model's inputs. Inside a model, rare huge values are often its own doing and must be kept.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from fxquant.numerics.histogram import Histogram

_GAP = 8.0  # between the strays and all else: three of a range's bits
_MOST_SAMPLES, _MOST_VALUES = 0.05, 0.02  # shares; what is commoner belongs to the data
_LEAST_SAMPLES = 4


class _Magnitudes:
    """Of one input: its values', and the greatest of each sample and of each row."""

    def __init__(self) -> None:
        self.values, self.samples, self.rows = Histogram(), Histogram(), Histogram()
        self.peak = 0.0

    def add(self, x: Tensor) -> bool:
        x = torch.atleast_2d(x.detach().float().abs().nan_to_num(0, 0))
        if not (peak := float(x.max())):
            return False
        own = Histogram()
        own.add(x[x > 0])
        self.values.counts += own.counts
        for histogram, peaks in ((self.samples, x.flatten(1).amax(dim=1)), (self.rows, x.amax(dim=-1))):
            histogram.add(peaks[peaks > 0])
        usual = min(own.quantile(1 - _MOST_VALUES), self.peak or peak)
        self.peak = max(self.peak, peak)
        return peak > _GAP * usual

    def limit(self) -> tuple[float, int] | None:
        """The greatest ordinary magnitude, and how many values lie far beyond it."""
        units = self.samples if self.samples.counts.sum() >= _LEAST_SAMPLES else self.rows
        (peaks, counts), (values, totals) = units.points(), self.values.points()
        above = counts.sum() - counts.cumsum(dim=0)
        is_gap = (peaks[1:] > _GAP * peaks[:-1]) & (above[:-1] <= max(_MOST_SAMPLES * float(counts.sum()), 1))
        for peak in peaks[:-1][is_gap].tolist():
            if (count := int(totals[values > peak].sum())) <= max(_MOST_VALUES * float(totals.sum()), 1):
                return peak, count
        return None


class Strays:
    """Watches the float inputs, by name, in constant memory."""

    def __init__(self) -> None:
        self._inputs: defaultdict[str, _Magnitudes] = defaultdict(_Magnitudes)

    def add(self, inputs: Mapping[str, Tensor]) -> bool:
        """Whether the batch may turn out to hold a stray, once all have been seen."""
        floats = {name: x for name, x in inputs.items() if x.is_floating_point() and x.numel()}
        # An additive mask is huge on purpose, and so is the first of a few timesteps.
        watched = {name: x for name, x in floats.items() if "mask" not in name and name != "timestep"}
        return sum(self._inputs[name].add(x) for name, x in watched.items()) > 0

    def limits(self) -> tuple[dict[str, float], list[str]]:
        """The magnitude to clip to for each input that has strays, and a notice of each."""
        found = {name: limit for name, seen in self._inputs.items() if (limit := seen.limit())}
        notices = [
            f"In the calibration data, {name} stays within {limit:.3g} but for {count} stray "
            f"value{'s' * (count > 1)} of up to {self._inputs[name].peak:.3g}. They were clipped to that, "
            "so that they decide no range."
            for name, (limit, count) in found.items()
        ]
        return {name: limit for name, (limit, _) in found.items()}, notices


def clipped(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else torch.where(x.isfinite(), x.clamp(-limit, limit), x)
