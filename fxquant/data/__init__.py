"""Calibration and evaluation data, from the texts and files that people have."""

from fxquant.data.arrays import array_batches
from fxquant.data.own_text import self_written_windows
from fxquant.data.reading import read_samples
from fxquant.data.text import token_windows

__all__ = ["array_batches", "read_samples", "self_written_windows", "token_windows"]
