"""What a kernel is told of a grid. It needs no Triton, so that a grid can describe itself anywhere."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Elements:
    """The numbers that codes stand for. A kernel is compiled for each."""

    is_integer: bool
    lowest: float
    highest: float
    rounding: str  # the name of a `RoundType`
    epsilon: float  # of a float format: its step at 1
    least_step: float  # and that among its subnormals
