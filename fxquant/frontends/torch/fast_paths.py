"""What torch.nn computes on a fast path that tracing does not take."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn


@contextlib.contextmanager
def as_in_inference(model: nn.Module) -> Iterator[None]:
    """With nested tensors a TransformerEncoder skips its padding, and leaves zeros there."""
    with contextlib.ExitStack() as hooks:
        for module in model.modules() if torch.compiler.is_exporting() else ():
            if isinstance(module, nn.TransformerEncoder) and _may_nest(module):
                hooks.enter_context(module.layers[-1].register_forward_hook(_zero_padding, with_kwargs=True))
        yield


def _may_nest(encoder: nn.TransformerEncoder) -> bool:
    return torch.backends.mha.get_fastpath_enabled() and getattr(encoder, "use_nested_tensor", False)


def _zero_padding(layer: nn.Module, args: object, kwargs: Mapping[str, Tensor | None], y: Tensor) -> Tensor:
    mask = kwargs.get("src_key_padding_mask")
    if mask is None or kwargs.get("src_mask") is not None or y.dim() != 3:
        return y
    is_padding = mask != 0
    is_at_the_end = (is_padding == (is_padding.cumsum(1) > 0)).all()
    return y.masked_fill((is_padding & is_at_the_end).unsqueeze(-1), 0.0)
