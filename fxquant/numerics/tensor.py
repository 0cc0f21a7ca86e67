"""A tensor held as packed codes and parameters."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from fxquant.numerics import packing
from fxquant.numerics.fitting import fit
from fxquant.numerics.grid import Affine, Grid, QParams, dequantize, quantize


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
        params = fit(x, grid) if params is None else params
        return QuantizedTensor.from_codes(quantize(x, grid, params), grid, params)

    def codes(self) -> Tensor:
        return packing.unpack(self.packed, self.grid.format, self.shape)

    def affine(self) -> Affine:
        return self.params.affine(self.grid)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return dequantize(self.codes(), self.grid, self.params, dtype)

    def to(self, device: torch.device | str) -> QuantizedTensor:
        params = self.params.map(lambda part: part.to(device))
        return QuantizedTensor(self.grid, self.shape, self.packed.to(device), params)

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes + self.params.nbytes
