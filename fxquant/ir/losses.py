"""What quantizing was measured to cost, for the model card. It is only numbers, so it tells nothing of the data."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Literal

# The figures, by what they were measured on.
Losses = dict[Literal["weights", "calibration", "evaluation"], dict[str, float]]


def of_weights(errors: Iterable[float]) -> Losses:
    """From the relative error of each quantized weight."""
    return pooled({"weights": {"error": error, "count": 1}} for error in errors)


def pooled(parts: Iterable[Losses]) -> Losses:
    """The weights' error in a model, from those in its parts."""
    found = [part["weights"] for part in parts if "weights" in part]
    count = sum(figures["count"] for figures in found)
    total = sum(figures["error"] * figures["count"] for figures in found)
    return {"weights": _figures(total / count, count)} if count and math.isfinite(total) else {}


def on_calibration(error: float, batches: int) -> Losses:
    """An error of 0 means that the outputs could not be compared."""
    return {"calibration": _figures(error, batches)} if 0 < error < math.inf else {}


def _figures(error: float, count: float) -> dict[str, float]:
    """The last digits follow the number of threads, and a saved model's bytes should not."""
    return {"error": float(f"{error:.3g}"), "count": float(count)}
