"""The rewrites that a program has been through, as data from which they can be made again.

Each leaves the float model's function as it is. A place in the graph goes by the name of the first layer that reads
the rewritten values (queries and keys by their module's), so a record fits any program of the same model.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

# Residual streams and attention's values are rotated in the weights; queries with keys, and inputs, at run time.
RotationSite = Literal["stream", "values", "keys", "input"]


@dataclass(frozen=True)
class Rotations:
    """Hadamard transforms at one kind of site."""

    site: RotationSite
    blocks: Mapping[str, int]  # the size of the transform at each place
    # Of the random signs that come first, if any do. The places draw in turn, after `offset` earlier draws.
    seed: int | None = None
    offset: int = 0


@dataclass(frozen=True, eq=False)
class Rescalings:
    """For each scale group, the float32 vector that divides its channels and multiplies the weights that read them."""

    scales: Mapping[str, Tensor]


@dataclass(frozen=True, eq=False)
class Balancing:
    """The float32 vectors that multiply layers' channels, under a layer's name with ".input" or ".output"."""

    scales: Mapping[str, Tensor]


@dataclass(frozen=True, eq=False)
class Kroneckers:
    """For each scale group, the two float32 factors that multiply its layers' input at run time."""

    factors: Mapping[str, tuple[Tensor, Tensor]]


Transform = Rotations | Rescalings | Balancing | Kroneckers
