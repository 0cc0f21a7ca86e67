"""Layers that multiply floats by packed weights. None waits for the device, so a CUDA graph can hold them."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from fxquant.backends.gpu.weights import Weights
from fxquant.models.frozen_source import Readers
from fxquant.triton_kernels import products

# Up to here each row is multiplied alone, and up to the next in tiles. Past that, decoding the weights for
# PyTorch's product costs less than the tiles lose to it.
FEW_ROWS, MOST_TILED_ROWS = 2, 64


class Layer(nn.Module):
    kernel = "triton"

    def __init__(self, weights: Weights, dtype: torch.dtype) -> None:
        super().__init__()
        self.weights, self.matrix, self.dtype = weights, weights.matrix, dtype

    def readers(self) -> Readers:
        return self.weights.readers()

    def extra_repr(self) -> str:
        return f"{self.matrix.depth} to {len(self.matrix.words)}, {self.weights.grid.describe()}"


class Linear(Layer):
    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        with torch.cuda.device_of(x):
            y = self.product(x.contiguous().view(-1, self.matrix.depth), bias)
        return y.view(*x.shape[:-1], y.shape[1])

    def product(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        if len(rows) <= FEW_ROWS:
            return products.row_product(rows, self.matrix, bias)
        if len(rows) <= MOST_TILED_ROWS and rows.dtype is not torch.float32:  # no matrix unit is that exact
            return products.tile_product(rows, self.matrix, bias)
        return functional.linear(rows, products.decode(self.matrix, rows.dtype), bias)


class Experts(Layer):
    """`torch.ops.fxquant.expert_linear`"""

    def forward(self, x: Tensor, ends: Tensor | None) -> Tensor:
        ((experts, width, depth),) = self.weights.shapes.values()
        with torch.cuda.device_of(x):
            if ends is None:
                return x @ products.decode(self.matrix, x.dtype).view(experts, width, depth).mT
            product = products.row_product if len(x) <= FEW_ROWS * experts else products.tile_product
            return product(x.contiguous(), self.matrix, None, ends.contiguous())


class Embedding(Layer):
    def forward(self, indices: Tensor) -> Tensor:
        with torch.cuda.device_of(indices):
            rows = products.decode(self.matrix.select(indices.flatten()), self.dtype)
        return rows.view(*indices.shape, self.matrix.depth)
