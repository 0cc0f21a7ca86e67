"""Calibration and evaluation data, from the files that people have."""

from fxquant.data.arrays import Expected, array_batches, holds_arrays
from fxquant.data.reading import read_samples
from fxquant.data.samples import Chat, Image, Modality, Prose, Reading, Sample, Sound, spread, spread_over

__all__ = [
    "Chat",
    "Expected",
    "Modality",
    "Image",
    "Prose",
    "Reading",
    "Sample",
    "Sound",
    "array_batches",
    "holds_arrays",
    "read_samples",
    "spread",
    "spread_over",
]
