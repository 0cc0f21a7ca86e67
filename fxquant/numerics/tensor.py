"""A tensor held as packed codes and parameters."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fxquant.numerics import packing
from fxquant.numerics.fitting import fit
from fxquant.numerics.grid import Affine, Grid, QParams, dequantize, quantize
from fxquant.numerics.pieces import values_at_once

_VALUES_AT_ONCE = 1 << 20  # so that the float temporaries of a large tensor stay small


def _row_pieces(shape: tuple[int, ...], grid: Grid, most: int) -> list[slice]:
    is_grouped_by_rows = grid.scope == "group" and grid.axes[0] % len(shape) == 0
    if len(shape) < 2 or is_grouped_by_rows or math.prod(shape) <= most:
        return [slice(None)]
    step = max(most // math.prod(shape[1:]), 1)
    return [slice(start, start + step) for start in range(0, shape[0], step)]


def _of_rows(params: QParams, rows: slice) -> QParams:
    return params.map(lambda part: part[rows] if part.dim() and len(part) > 1 else part)


def _by_rows(like: Tensor, shape: tuple[int, ...], grid: Grid, compute: Callable[[slice], Tensor]) -> Tensor:
    most = values_at_once(like.device, _VALUES_AT_ONCE)
    pieces = [slice(None)] if like.is_meta else _row_pieces(shape, grid, most)
    first = compute(pieces[0])
    if len(pieces) == 1:
        return first
    whole = first.new_empty(shape[0], *first.shape[1:])
    for index, rows in enumerate(pieces):
        whole[rows] = compute(rows) if index else first
    return whole


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    grid: Grid
    shape: tuple[int, ...]
    packed: Tensor
    params: QParams

    @staticmethod
    def from_codes(codes: Tensor, grid: Grid, params: QParams) -> QuantizedTensor:
        params = params.map(Tensor.contiguous)
        return QuantizedTensor(grid, tuple(codes.shape), packing.pack(codes, grid.format), params)

    @staticmethod
    def from_float(x: Tensor, grid: Grid, params: QParams | None = None) -> QuantizedTensor:
        """Rounds to nearest, by default under parameters that cover all of `x`."""
        chosen, shape = (fit(x, grid) if params is None else params).map(Tensor.contiguous), tuple(x.shape)
        packed = _by_rows(
            x,
            shape,
            grid,
            lambda rows: packing.pack(
                quantize(x[rows] if shape else x, grid, _of_rows(chosen, rows)), grid.format
            ),
        )
        return QuantizedTensor(grid, shape, packed, chosen)

    def codes(self) -> Tensor:
        return packing.unpack(self.packed, self.grid.format, self.shape)

    def affine(self) -> Affine:
        return self.params.affine(self.grid)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        def values(rows: slice) -> Tensor:
            part = self if rows == slice(None) else self._rows(rows)
            return dequantize(part.codes(), self.grid, part.params, dtype)

        return _by_rows(self.packed, self.shape, self.grid, values)

    def pieces(self, most_values: int = _VALUES_AT_ONCE) -> list[QuantizedTensor]:
        """Runs of its rows, each small enough to decode in little memory."""
        pieces = _row_pieces(self.shape, self.grid, most_values)
        return [self] if len(pieces) == 1 else [self._rows(rows) for rows in pieces]

    def _rows(self, rows: slice) -> QuantizedTensor:
        packed = self.packed[rows]
        return QuantizedTensor(self.grid, (len(packed), *self.shape[1:]), packed, _of_rows(self.params, rows))

    def map(self, change: Callable[[Tensor], Tensor]) -> QuantizedTensor:
        return QuantizedTensor(self.grid, self.shape, change(self.packed), self.params.map(change))

    def to(self, device: torch.device | str) -> QuantizedTensor:
        return self.map(lambda part: part.to(device))

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes + self.params.nbytes
