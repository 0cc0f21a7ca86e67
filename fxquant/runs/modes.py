"""PyTorch's ambient modes, which must not change what quantizing computes."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.compat.precision import full_precision


@contextlib.contextmanager
def plain_modes() -> Iterator[None]:
    """No inference mode, gradients, autocast or TF32, and float32 on the CPU by default. It is a decorator too."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(full_precision())
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        if torch.get_default_device().type != "cpu":  # a device mode slows every operator
            stack.enter_context(torch.device("cpu"))
        if (dtype := torch.get_default_dtype()) is not torch.float32:
            stack.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(torch.float32)
        yield


def ordinary(tensor: Tensor) -> Tensor:
    """The same memory, in a tensor that autograd may save even if it was made in inference mode."""
    if not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return empty.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


@contextlib.contextmanager
def ordinary_weights(model: object) -> Iterator[None]:
    """Tracing cannot take parameters that were made in inference mode, so for a while others stand in for them."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    tables: list[dict[str, Any]] = [
        table for module in modules for table in (module._parameters, module._buffers)
    ]
    places = [(t, name, x) for t in tables for name, x in t.items() if x is not None and x.is_inference()]
    stand_ins = {
        id(x): nn.Parameter(ordinary(x), x.requires_grad) if isinstance(x, nn.Parameter) else ordinary(x)
        for _, _, x in places
    }
    try:
        for table, name, x in places:
            table[name] = stand_ins[id(x)]
        yield
    finally:
        for table, name, x in places:
            table[name] = x


@contextlib.contextmanager
def without_logs(level: int) -> Iterator[None]:
    """Drops the records of every logger up to that level."""
    before = logging.root.manager.disable
    logging.disable(level)
    try:
        yield
    finally:
        logging.disable(before)
