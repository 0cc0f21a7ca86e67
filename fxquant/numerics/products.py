"""Large float32 matrix products, where calibration spends its time.

On CPUs they go to oneDNN. PyTorch's default library leaves AVX-512 unused on AMD processors, where oneDNN
is over twice as fast; elsewhere the two are alike.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fxquant.compat import torch_api

_LEAST_WORK = 1 << 24  # multiplications; below it, setting oneDNN up costs more than it saves
_NARROWEST_STRIP, _MOST_STRIPS = 192, 8


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_plain = x.is_cpu and x.dtype is weight.dtype is torch.float32 and weight.dim() == 2 and x.dim() >= 2
    is_plain = is_plain and (bias is None or bias.dim() == 1)
    is_learned = torch.is_grad_enabled() and (
        weight.requires_grad or (bias is not None and bias.requires_grad)
    )
    is_large = math.prod(x.shape) * len(weight) >= _LEAST_WORK
    if torch_api.HAS_ONEDNN and is_plain and is_large and not is_learned:
        return _ConstantLinear.apply(x, weight, bias)
    return functional.linear(x, weight, bias)


class _ConstantLinear(torch.autograd.Function):
    """oneDNN's product, with a gradient for the input alone."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        weight = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch_api.onednn_linear(x.contiguous(), weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradient, context.weight.T), None, None


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b for stacks of matrices."""
    return linear(a[0], b[0].T)[None] if len(a) == len(b) == 1 else a @ b


def add_symmetric_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a.mT @ b, where that is symmetric. Only the strips above the diagonal are computed."""
    size = total.shape[-1]
    if len(total) > 1 or size <= 4 * _NARROWEST_STRIP:
        total += matmul(a.mT, b)
        return
    step = max(_NARROWEST_STRIP, size // _MOST_STRIPS)
    left = a[0].T.contiguous()
    right = left if b is a else b[0].T.contiguous()
    for start in range(0, size, step):
        stop = start + step
        strip = linear(left[start:stop], right[start:])
        total[0, start:stop, start:] += strip
        total[0, stop:, start:stop] += strip[:, step:].T
