"""Large matrix products with float32 sums, where calibration spends its time.

On CPUs they go to oneDNN. PyTorch's default library leaves AVX-512 unused on AMD processors, where oneDNN
is over twice as fast; elsewhere the two are alike. On GPUs, the values of a 16-bit model go to the tensor cores.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fxquant import triton_kernels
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


def quick_dtype(device: torch.device, multiplications: int) -> torch.dtype:
    """The fastest type for a product of float32 values of which two digits are needed."""
    is_quick = multiplications >= _LEAST_WORK and torch_api.multiplies_bfloat16(device)
    return torch.bfloat16 if is_quick else torch.float32


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b for stacks of matrices."""
    return linear(a[0], b[0].T)[None] if len(a) == len(b) == 1 else a @ b


def operand_dtype(x: Tensor) -> torch.dtype:
    """The type in which `add_product` takes these values fastest. Products of 16-bit floats are exact in float32."""

    def agrees() -> bool:
        a = torch.arange(2 * 16 * 8, device=x.device).view(2, 16, 8).to(x.dtype)
        totals = [torch.ones(2, 8, width, dtype=torch.float32, device=x.device) for width in (8, 1)]
        for total in totals:
            add_product(total, a, a[..., : total.shape[2]])
        return all(torch.equal(own, (a.float().mT @ a.float() + 1)[..., : own.shape[2]]) for own in totals)

    is_half = x.is_cuda and x.dtype in (torch.float16, torch.bfloat16)
    is_taken = is_half and triton_kernels.works(
        "for float32 sums of 16-bit products", x.device, x.dtype, agrees
    )
    return x.dtype if is_taken else torch.float32


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a.mT @ b, for stacks of matrices. `a` and `b` are of an `operand_dtype`."""
    if a.dtype is not total.dtype:
        torch.baddbmm(total, a.mT, b, out_dtype=total.dtype, out=total)
    elif total.is_cpu:
        total += matmul(a.mT, b)
    else:
        total.baddbmm_(a.mT, b)


def add_symmetric_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a.mT @ b, where that is symmetric. In float32, only the strips above the diagonal are computed."""
    size = total.shape[-1]
    if len(total) > 1 or size <= 4 * _NARROWEST_STRIP or a.dtype is not total.dtype:
        add_product(total, a, b)
        return
    step = max(_NARROWEST_STRIP, size // _MOST_STRIPS)
    left = a[0].T.contiguous()
    right = left if b is a else b[0].T.contiguous()
    for start in range(0, size, step):
        stop = start + step
        strip = linear(left[start:stop], right[start:])
        total[0, start:stop, start:] += strip
        total[0, stop:, start:stop] += strip[:, step:].T
