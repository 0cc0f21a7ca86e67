"""Where a tensor's values lie against the range of its grid."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from fxquant.config.fields import JsonObject
from fxquant.numerics.grid import Grid, QParams

_BINS = 72
_MARGIN = 0.25  # of the range, shown on each side of it
_OUTLIER_RATIO, _OUTLIERS_LISTED = 8.0, 8


@dataclass
class GridHistogram:
    """Values beyond its ends count in its outermost bins.

    Where scales differ within the tensor, values are shown as positions on the grid, so that one range fits all.
    """

    low: float
    high: float
    clip: tuple[float, float] | None
    is_in_codes: bool
    counts: Tensor
    clipped: int = 0

    @staticmethod
    def around(x: Tensor, grid: Grid | None, params: QParams | None, *, is_fixed: bool) -> GridHistogram:
        """`is_fixed` says that later tensors come with the same parameters."""
        clip, is_in_codes = None, False
        if grid is not None and params is not None and grid.format.is_scaled:
            params = params.map(lambda part: part.to(x.device))
            ends = torch.tensor([float(grid.lowest), float(grid.highest)], device=x.device)
            is_in_codes = not (is_fixed and grid.scope == "tensor")
            low, high = sorted((ends if is_in_codes else params.affine(grid).value(ends)).tolist())
            clip = low, high
        else:
            low, high = (float(bound) for bound in torch.aminmax(x.float().nan_to_num(0, 0, 0)))
        margin = _MARGIN * (high - low) or max(abs(high), 1.0)
        return GridHistogram(
            low - margin, high + margin, clip, is_in_codes, torch.zeros(_BINS, dtype=torch.float64)
        )

    def add(self, x: Tensor, grid: Grid | None, params: QParams | None) -> None:
        x = x.detach().float()
        if self.clip is not None and grid is not None and params is not None:
            positions = params.map(lambda part: part.to(x.device)).spread(grid, x.shape).positions(x)
            self.clipped += int(grid.clips(positions).count_nonzero())
            x = positions if self.is_in_codes else x
        self.counts += torch.histc(x.clamp(self.low, self.high), _BINS, self.low, self.high).cpu()

    @property
    def clipped_share(self) -> float | None:
        return None if self.clip is None else self.clipped / max(float(self.counts.sum()), 1)

    def to_dict(self) -> JsonObject:
        return {
            "low": self.low,
            "high": self.high,
            "clip": self.clip and list(self.clip),
            "unit": "codes" if self.is_in_codes else "values",
            "counts": self.counts.long().tolist(),
        }


def channel_peaks(x: Tensor, axis: int) -> Tensor:
    return x.detach().abs().movedim(axis, -1).reshape(-1, x.shape[axis]).amax(dim=0).float()


def outliers(peaks: Tensor) -> tuple[tuple[int, ...], float | None]:
    """The channels whose peak is far above the median of the living ones, and the largest such ratio."""
    living = peaks[peaks > 0]
    if not len(living):
        return (), None
    ratios, channels = (peaks / living.median()).topk(min(_OUTLIERS_LISTED, len(peaks)))
    return tuple(channels[ratios >= _OUTLIER_RATIO].tolist()), float(ratios[0])
