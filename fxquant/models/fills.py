"""The tensors that stand for an argument which a call leaves None, such as a mask. Capture finds which one does."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fxquant.ir.signature import Input


def _causal(blank: Tensor, past: int) -> Tensor:
    """As transformers reads a missing mask: a lone query sees all keys, and several are `is_causal`."""
    seen = torch.ones(blank.shape[-2:], dtype=torch.bool, device=blank.device)
    seen = seen.tril() if len(seen) > 1 else seen
    return blank.masked_fill(~seen, torch.finfo(blank.dtype).min) if blank.is_floating_point() else seen


# Each is given zeros of the last two axes' shape, and the number of tokens in the cache.
_FILLS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "ones": lambda blank, past: torch.ones_like(blank),
    "positions": lambda blank, past: torch.arange(past, past + blank.shape[-1], device=blank.device),
    "causal": _causal,
    "zeros": lambda blank, past: blank,
}


def candidates(entry: Input) -> list[str]:
    unfit = {"positions"} if entry.dtype is not torch.int64 or not entry.dims else set()
    if len(entry.dims) < 2:
        unfit.add("causal")
    return [name for name in _FILLS if name not in unfit]


def make(name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device, past: int) -> Tensor:
    blank = torch.zeros(shape[-2:], dtype=dtype, device=device)
    return _FILLS[name](blank, past).to(dtype).expand(shape).contiguous()
