"""What every solver is given: layers that share an input, and their moments."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor, fx

from fxquant.calibration import im2col
from fxquant.calibration.rounding import choose_params, scale_groups, weight_quantizer
from fxquant.config.dtypes import ScaleType
from fxquant.ir.layers import kind_of
from fxquant.numerics import gptq
from fxquant.numerics.fisher import OutputFisher
from fxquant.numerics.gptq import Factor
from fxquant.numerics.grid import Affine, Grid, QParams
from fxquant.numerics.moments import Moments
from fxquant.numerics.pieces import values_at_once
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.runs.distributed import World

# With fewer tokens than inputs the Hessian is singular, and light damping would fit its noise.
SCARCE_DATA_DAMPING = 0.1
UNFACTORIZABLE = "its Hessian cannot be factorized at any damping, so it was rounded to nearest"
_VALUES_AT_ONCE = 1 << 22  # GPTQ holds about eight float32 copies of them
Piece = TypeVar("Piece")


@dataclass
class LayerProblem:
    """Layers with one grid and one input. `moments` stacks their output rows in order."""

    layers: Sequence[fx.Node]
    weights: Sequence[Tensor]  # float32, in the layers' own shapes
    moments: Moments
    searches: bool  # whether to search ranges
    remarks: list[str] = field(default_factory=list)  # fallbacks that the user should hear of
    world: World = field(default_factory=World)
    fishers: Sequence[OutputFisher | None] = ()  # for each layer, if the solver uses them

    @property
    def grid(self) -> Grid:
        return weight_quantizer(self.layers[0]).grid

    @property
    def rows(self) -> list[slice]:
        sizes = [
            im2col.as_stack(node, weight).shape[1]
            for node, weight in zip(self.layers, self.weights, strict=True)
        ]
        return [slice(a, b) for a, b in itertools.pairwise([0, *itertools.accumulate(sizes)])]

    @property
    def groups_are_runs(self) -> bool:
        """Whether each group is a run of columns whose parameters depend on no other group."""
        grid = self.grid
        is_one_level = not grid.outer_group_size and grid.scale_type is not ScaleType.fp8_e4m3
        along_columns = kind_of(self.layers[0]) != "conv" and grid.axes == (self.weights[0].dim() - 1,)
        return grid.scope == "group" and is_one_level and along_columns

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        """Tensors that broadcast against the weights, as one [groups, out, in] stack."""
        parts = zip(self.layers, tensors, self.weights, strict=True)
        return torch.cat([im2col.as_stack(node, x.expand(weight.shape)) for node, x, weight in parts], dim=1)

    def unstack(self, stack: Tensor) -> list[Tensor]:
        return [
            stack[:, rows].reshape(weight.shape) for rows, weight in zip(self.rows, self.weights, strict=True)
        ]

    def params(self, weights: Sequence[Tensor], column_costs: Tensor | None) -> list[QParams]:
        """Searched under the costs ([groups, 1, in]) if the problem asks for that; else the observer's."""
        chosen: dict[fx.Node, QParams] = {}
        for group in scale_groups(self.layers):
            members, costs = [weights[self.layers.index(node)] for node in group], None
            if column_costs is not None and self.searches:
                costs = column_costs / column_costs.mean(dim=2, keepdim=True).clamp(min=1e-30) + 1e-6
                if kind_of(group[0]) == "conv":
                    costs = costs.expand(-1, len(members[0]) // len(costs), -1).reshape(members[0].shape)
                costs = costs[0] if kind_of(group[0]) == "linear" else costs
            chosen |= zip(
                group,
                choose_params(group, members, search=costs is not None, costs=costs, mapper=self.world.map),
                strict=True,
            )
        return [chosen[node] for node in self.layers]

    def affine(self, params: Sequence[QParams]) -> Affine:
        spread = [
            own.spread(self.grid, weight.shape) for own, weight in zip(params, self.weights, strict=True)
        ]
        return Affine._make(
            None if parts[0] is None else self.stack(parts) for parts in zip(*spread, strict=True)
        )

    def by_rows(self, work: Callable[[slice], Tensor]) -> Tensor:
        return torch.cat(self.row_pieces(work), dim=1)

    def row_pieces(self, work: Callable[[slice], Piece], count: int | None = None) -> list[Piece]:
        """Works on the stack's rows, or on so many, in pieces that the processes share.

        Given the Hessian, rows are independent.
        """
        count = count or self.rows[-1].stop
        values = sum(weight.numel() for weight in self.weights) // self.rows[-1].stop * count
        most = values_at_once(self.weights[0].device, _VALUES_AT_ONCE)
        pieces = min(self.world.size * -(-values // (most * self.world.size)), count)
        rows = [slice(count * piece // pieces, count * (piece + 1) // pieces) for piece in range(pieces)]
        return self.world.map(work, rows, self.weights[0].device)

    def encoded(self, codes: Tensor, params: Sequence[QParams]) -> list[QuantizedTensor]:
        parts = zip(self.unstack(codes), params, strict=True)
        return [QuantizedTensor.from_codes(part, self.grid, own) for part, own in parts]

    def nearest(self, weights: Sequence[Tensor] | None = None) -> list[QuantizedTensor]:
        """Its own weights, or others of their shapes, rounded to nearest."""
        weights = self.weights if weights is None else weights
        params = self.params(weights, self.diagonal())
        return [QuantizedTensor.from_float(w, self.grid, own) for w, own in zip(weights, params, strict=True)]

    def diagonal(self) -> Tensor:
        return self.moments.hessian.diagonal(dim1=1, dim2=2)[:, None]

    def factor(self, damping: Tensor, *, by_activity: bool) -> Factor | None:
        hessian, tokens = self.moments.hessian, self.moments.tokens
        is_scarce = (tokens < hessian.shape[1])[:, None]
        floor = SCARCE_DATA_DAMPING * gptq.mean_diagonal(hessian) * is_scarce
        if bool(is_scarce.any()):
            self.remarks.append(
                f"only {int(tokens.min())} tokens for {hessian.shape[1]} inputs, so the damping is at least "
                f"{SCARCE_DATA_DAMPING:.0%}; more calibration data would help"
            )
        factor = gptq.factorize(hessian, torch.maximum(damping, floor), by_activity=by_activity)
        if factor is None:
            self.remarks.append(UNFACTORIZABLE)
        elif factor.extra_damping:
            self.remarks.append(
                f"its Hessian is singular, so the damping was raised by {factor.extra_damping:g}"
            )
        return factor
