"""Mixture-of-experts layers: each expert that has tokens runs on its own packed matrix."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fxquant.errors import InputError
from fxquant.kernels.build import Library
from fxquant.kernels.function import NativeFunction
from fxquant.kernels.linear import Linear
from fxquant.kernels.weights import UnsupportedError, pack
from fxquant.models.frozen_source import Readers
from fxquant.numerics import packing
from fxquant.numerics.tensor import QuantizedTensor


class Experts(nn.Module):
    """`torch.ops.fxquant.expert_linear` on packed weights."""

    def __init__(self, library: Library, layers: Sequence[Linear], dtype: torch.dtype, name: str) -> None:
        super().__init__()
        pack(library, [layer.matrix for layer in layers])
        self.kernels = [NativeFunction.of(library, layer) for layer in layers]
        self.matrices = [layer.matrix for layer in layers]
        self.columns = layers[0].matrix.columns
        self.library, self.dtype, self.name = library, dtype, name

    def readers(self) -> Readers:
        return {self.name: self._packed}

    def _packed(self) -> Tensor:
        grid, _ = self.matrices[0].forms[0]
        return packing.pack(
            torch.stack([matrix.codes(self.library, 0) for matrix in self.matrices]), grid.format
        )

    @staticmethod
    def split(weight: QuantizedTensor) -> list[QuantizedTensor]:
        """An [experts, out, in] weight as one matrix for each expert."""
        grid = weight.grid
        axes = tuple(sorted(axis % 3 - 1 for axis in grid.axes if axis % 3))
        if grid.scope == "tensor" or (grid.scope, axes) in (("channel", ()), ("token", (0, 1))):
            grid = dataclasses.replace(grid, scope="tensor", axes=())
        elif axes:
            grid = dataclasses.replace(grid, axes=axes)
        else:
            raise UnsupportedError("its scales run across the experts")

        def expert(index: int, codes: Tensor) -> QuantizedTensor:
            params = weight.params.map(
                lambda part: part[min(index, len(part) - 1)] if part.dim() == 3 else part
            )
            return QuantizedTensor.from_codes(codes, grid, params)

        return [expert(index, codes) for index, codes in enumerate(weight.codes())]

    def forward(self, x: Tensor, ends: Tensor | None) -> Tensor:
        if ends is None:
            x = x.expand(torch.broadcast_shapes(x.shape, (len(self.kernels), 1, 1)))
            outputs = [kernel(rows)[0] for kernel, rows in zip(self.kernels, x.unbind(-3), strict=True)]
            return torch.stack(outputs, dim=-3).to(self.dtype)
        if ends.shape != (len(self.kernels),):
            raise InputError(f"{len(self.kernels)} experts cannot share rows that end at {ends.tolist()}.")
        output, start = torch.zeros(len(x), self.columns, dtype=self.dtype), 0
        for kernel, stop in zip(self.kernels, ends.tolist(), strict=True):
            if stop > start:
                output[start:stop] = kernel(x[start:stop])[0]
            start = stop
        return output
