"""Tries a kind of layer on random weights of a real one's grid and depth, at each number of rows that has a kernel."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from fxquant import triton_kernels
from fxquant.backends.gpu import trials
from fxquant.backends.gpu.kernels import FEW_ROWS, MOST_TILED_ROWS, Embedding, Experts, Layer
from fxquant.backends.gpu.narrow import NarrowLinear
from fxquant.backends.gpu.rounding import Rounder
from fxquant.backends.gpu.weights import Weights, layout_of
from fxquant.ir import ops
from fxquant.numerics.tensor import QuantizedTensor

_WIDTH, _EXPERTS = 32, 2


def layer_works(
    kind: type[Layer],
    weight: QuantizedTensor,
    dtype: torch.dtype,
    rounder: Rounder | None = None,
    *,
    has_bias: bool = False,
) -> bool:
    layout, device = layout_of(weight, in_order=rounder is not None), weight.packed.device

    def agrees() -> bool:
        shape = (_EXPERTS, _WIDTH, weight.shape[-1])[-len(weight.shape) :]
        sample = QuantizedTensor.from_float(
            trials.noise(shape, torch.float32, device) / shape[-1] ** 0.5, weight.grid
        )
        weights = Weights({"sample": sample}, layout)
        layer = (
            kind(weights, dtype, rounder)
            if issubclass(kind, NarrowLinear) and rounder
            else kind(weights, dtype)
        )
        bias = trials.noise((_WIDTH,), dtype, device) if has_bias else None
        return all(trials.is_close(*pair) for pair in _results(layer, sample.dequantize(), bias, rounder))

    variant = (weight.grid, weight.shape[-1], dtype, has_bias, rounder and rounder.scaling)
    return triton_kernels.works(f"{kind.__name__} for {weight.grid.describe()}", device, variant, agrees)


def _results(
    layer: Layer, values: Tensor, bias: Tensor | None, rounder: Rounder | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """What the layer gives, and what it should."""
    if isinstance(layer, Embedding):
        yield layer(torch.arange(_WIDTH, device=values.device)), values
        return
    for count in (1, FEW_ROWS + 1, MOST_TILED_ROWS, MOST_TILED_ROWS + 1):
        x = trials.noise((count, values.shape[-1]), layer.dtype, values.device)
        if isinstance(layer, Experts):
            ends = torch.tensor([count // 3, count], dtype=torch.int32, device=values.device)
            yield layer(x, ends), ops.expert_linear(x.float(), values, ends)
        else:
            expected = (rounder(x) if rounder else x).float() @ values.T
            yield layer(x, bias), expected if bias is None else expected + bias
