"""Calibration and evaluation data, from the texts and files that people have."""

from fxquant.data.arrays import Expected, array_batches, holds_arrays
from fxquant.data.own_text import self_written_windows
from fxquant.data.reading import read_samples
from fxquant.data.samples import Chat, Image, Modality, Prose, Reading, Sample, Sound
from fxquant.data.text import token_windows

__all__ = [
    "Chat",
    "Expected",
    "Image",
    "Modality",
    "Prose",
    "Reading",
    "Sample",
    "Sound",
    "array_batches",
    "holds_arrays",
    "read_samples",
    "self_written_windows",
    "token_windows",
]
