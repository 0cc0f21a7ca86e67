"""A mixture of experts: choosing them, sorting the tokens, their layers, and mixing the results."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fxquant.errors import InputError
from fxquant.kernels.build import Library
from fxquant.kernels.elementwise import as_rows, index_count, operand
from fxquant.kernels.layout import C, Fields
from fxquant.kernels.linear import Epilogue, product_fields
from fxquant.kernels.memory import ALIGNMENT, round_up
from fxquant.kernels.plan import PlanBuilder, View, constant
from fxquant.kernels.rounding import Coding, Rounder
from fxquant.kernels.weights import PackedMatrix, UnsupportedError, choose_storage, pack
from fxquant.numerics import packing
from fxquant.numerics.tensor import QuantizedTensor

_MOST_ROWS = torch.iinfo(torch.int32).max  # where an expert's rows may end


class ExpertStack:
    """An [experts, out, in] weight as a matrix for each expert, all stored alike and back to back."""

    def __init__(self, library: Library, weight: QuantizedTensor, name: str = "") -> None:
        experts = _split(weight)
        of_all = weight.params.map(lambda part: part.flatten(0, 1) if part.dim() == 3 else part)
        storage = choose_storage(replace(experts[0], params=of_all))
        self.matrices, self.name = [PackedMatrix([expert], storage) for expert in experts], name
        pack(library, self.matrices)

    def readers(self, library: Library) -> dict[str, Callable[[], Tensor]]:
        def packed() -> Tensor:
            grid, _ = self.matrices[0].forms[0]
            return packing.pack(torch.stack([x.codes(library, 0) for x in self.matrices]), grid.format)

        return {self.name: packed}


def _split(weight: QuantizedTensor) -> list[QuantizedTensor]:
    grid = weight.grid
    axes = tuple(sorted(axis % 3 - 1 for axis in grid.axes if axis % 3))
    if grid.scope == "tensor" or (grid.scope, axes) in (("channel", ()), ("token", (0, 1))):
        grid = replace(grid, scope="tensor", axes=())
    elif axes:
        grid = replace(grid, axes=axes)
    else:
        raise UnsupportedError("its scales run across the experts")

    def expert(index: int, codes: Tensor) -> QuantizedTensor:
        params = weight.params.map(lambda part: part[min(index, len(part) - 1)] if part.dim() == 3 else part)
        return QuantizedTensor.from_codes(codes, grid, params)

    return [expert(index, codes) for index, codes in enumerate(weight.codes())]


@dataclass(frozen=True, eq=False)
class Experts:
    """`torch.ops.fxquant.expert_linear`. With `picks`, its rows are those rows of a float `x`."""

    stack: ExpertStack
    rounder: Rounder | None = None
    input_coding: Coding | None = None

    def plan(
        self, builder: PlanBuilder, x: View, ends: View | None = None, picks: View | None = None
    ) -> View:
        if ends is None:
            return self._for_all_experts(builder, x)
        first, experts = self.stack.matrices[0], len(self.stack.matrices)
        if index_count(ends, torch.int32) != experts or len(x.shape) != 2:
            raise InputError(f"{experts} experts cannot share rows of shape {x.shape} by {ends.shape} ends.")
        x, stride = as_rows(builder, x, first.storage.depth, self.input_coding)
        rows = x.shape[0] if picks is None else index_count(picks)
        output, after = Epilogue().plan(builder, (rows, first.columns), None)
        layer = {
            "input": operand(x, self.input_coding, [stride]),
            "rows": rows,
            "picks": picks,
            "after": after,
        }
        step = {"layer": layer, "ends": ends, "input_rows": x.shape[0]}
        builder.emit("experts", step, builder.template("experts", self._fixed_fields))
        return output

    def _for_all_experts(self, builder: PlanBuilder, x: View) -> View:
        experts = len(self.stack.matrices)
        x = x.expand(torch.broadcast_shapes(x.shape, (experts, 1, 1))).through(lambda x: x.movedim(-3, 0))
        x, stride = as_rows(builder, x, x.shape[-1], self.input_coding)
        leading, rows = x.shape[:-1], math.prod(x.shape[:-1])
        if rows > _MOST_ROWS:
            raise InputError(f"Experts take at most {_MOST_ROWS} rows at once, but got {rows}.")
        ends = constant(torch.arange(1, experts + 1, dtype=torch.int32, device="cpu") * (rows // experts))
        output = self.plan(builder, x._replace(shape=(rows, x.shape[-1]), strides=(stride, 1)), ends)
        return output.through(lambda y: y.unflatten(0, leading).movedim(0, -3))

    def _fixed_fields(self, builder: PlanBuilder) -> Fields:
        matrices, settings = self.stack.matrices, (self.rounder, self.input_coding, Epilogue())
        layers = [dict(product_fields(builder, matrix, *settings)) for matrix in matrices]
        first = layers[0]
        if first["weight"]["sums"] is not None:
            first["weight"]["sums"] = torch.cat([layer["weight"]["sums"] for layer in layers])
        if first["reach"] is not None:
            first["reach"] = {
                name: torch.cat([layer["reach"][name].tensor(torch.uint8) for layer in layers])
                for name in first["reach"]
            }
        apart = round_up(first["weight"]["data"].size, ALIGNMENT)
        return {"layer": first, "experts": len(matrices), "expert_bytes": apart}


@dataclass(frozen=True)
class Reduce:
    """Along the last axis: a sum that keeps it, a softmax, or the `count` largest values and their indices."""

    reduction: int
    count: int = 1

    def plan(self, builder: PlanBuilder, x: View) -> View | list[View]:
        *leading, width = x.shape
        x, stride = as_rows(builder, x, width)
        if not 0 < self.count <= max(width, self.reduction != C.REDUCE_TOP):
            raise InputError(f"{self.count} values cannot be chosen from rows of {width}.")
        output = builder.empty((*leading, width if self.reduction == C.REDUCE_SOFTMAX else self.count))
        indices = builder.empty(output.shape, torch.int64) if self.reduction == C.REDUCE_TOP else None
        source = {"input": operand(x, strides=[stride]), "rows": math.prod(leading), "width": width}
        builder.emit("reduce", {**vars(self), **source, "output": output, "indices": indices})
        return output if indices is None else [output, indices]


@dataclass(frozen=True)
class Route:
    """Sorts the experts that the tokens chose. It gives `RESULTS`, which the C struct `route_step` explains."""

    RESULTS = ("sorted", "order", "tokens", "places", "ends")

    experts: int

    def plan(self, builder: PlanBuilder, choices: View) -> list[View]:
        count = index_count(choices)
        if count > _MOST_ROWS:
            raise InputError(f"Experts take at most {_MOST_ROWS} rows at once, but got {count}.")
        results = [builder.empty([count], torch.int64) for _ in self.RESULTS[:-1]]
        results.append(builder.empty([self.experts], torch.int32))
        step = {"choices": choices, "count": count, "per_token": choices.shape[-1], "experts": self.experts}
        builder.emit("route", step | dict(zip(self.RESULTS, results, strict=True)))
        return results


@dataclass(frozen=True)
class Mix:
    """For `weights` of [tokens, per token], each token's weighted sum of the rows of `x` at its `places`."""

    def plan(self, builder: PlanBuilder, x: View, places: View, weights: View) -> View:
        if {len(x.shape), len(weights.shape)} != {2} or {index_count(places), x.shape[0]} != {
            math.prod(weights.shape)
        }:
            raise InputError(f"Rows of shape {x.shape} cannot be mixed by weights of shape {weights.shape}.")
        (tokens, per_token), width = weights.shape, x.shape[1]
        (x, stride), (weights, weights_stride) = (
            as_rows(builder, x, width),
            as_rows(builder, weights, per_token),
        )
        output = builder.empty((tokens, width))
        sources = {
            "input": operand(x, strides=[stride]),
            "weights": operand(weights, strides=[weights_stride]),
        }
        sizes = {"tokens": tokens, "per_token": per_token, "width": width}
        builder.emit("mix", {**sources, **sizes, "places": places, "output": output})
        return output
