"""A quantized model has no gradient. Asking for one is an error, as a missing term would be a silent zero."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from fxquant.errors import InputError


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(context: FunctionCtx, held: list[Tensor], *sources: Tensor) -> Tensor:
        return held[0].detach()

    @staticmethod
    def backward(context: FunctionCtx, *gradients: Tensor) -> NoReturn:
        raise InputError(
            "A quantized model is for inference, so no gradient passes through it. Use the float model for "
            "gradients, or detach() this result if none should pass."
        )


def refusing_backward(outputs: Sequence[object], arguments: Sequence[object]) -> Sequence[object]:
    """The outputs, tied to those of the arguments that want a gradient."""
    sources = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]
    if not (sources and torch.is_grad_enabled()):
        return outputs
    return [_Refusal.apply([x], *sources) if _lacks_gradient(x) else x for x in outputs]


def _lacks_gradient(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.grad_fn is None
