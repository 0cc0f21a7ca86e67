"""What a kernel is tried on, and how near it must come."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

# A faulty kernel is far off. A sound one differs by roundings to 16 bits.
_TOLERANCE = 0.02


def noise(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0), device="cpu").to(device, dtype)


def is_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual.float() - expected.float()).norm() <= _TOLERANCE * expected.float().norm())
