"""How much of a large tensor to work on at a time, and how to sum one."""

from __future__ import annotations

import torch
from torch import Tensor

# A float32 copy takes 256 MB. It does not follow the free memory, since all processes of a run must cut alike.
_ON_ACCELERATORS = 1 << 26


def values_at_once(device: torch.device, on_cpu: int) -> int:
    """A CPU is fastest on pieces that stay in its caches. An accelerator pays for each launch instead."""
    return on_cpu if device.type == "cpu" else _ON_ACCELERATORS


def precise_sum(x: Tensor) -> Tensor:
    """In float64 on a CPU. Not every accelerator has that, and their sums are trees, which lose little."""
    return x.sum(dtype=torch.float64 if x.is_cpu else torch.float32)
