"""How a grid's scale follows from a range, as constants for a kernel."""

from __future__ import annotations

from dataclasses import dataclass

from fxquant.triton_kernels.elements import Elements


@dataclass(frozen=True)
class Scaling:
    elements: Elements
    mantissa_bits: int  # of a float element
    sign: int  # its sign bit
    is_dynamic: bool
    is_symmetric: bool
    up: float  # how far the grid reaches above and below zero
    down: float
    middle: float  # the zero point of a symmetric grid
    stored: str  # the name of a `ScaleType`. In a compiled kernel, `.type` would be Triton's own attribute
    least: float  # of the scale
    most: float
    inner: Elements  # of FP8 scales
    # Whether a power of two is taken from the largest value, and not from the ideal scale.
    follows_largest: bool
    carry: int
    top_exponent: int
