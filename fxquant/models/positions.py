"""The positions that a language model gives its tokens when the caller gives none."""

from __future__ import annotations

import torch
from torch import Tensor

POSITION_RULES = ("count_all", "count_unmasked")


def default_positions(rule: str | None, mask: Tensor, length: int) -> Tensor:
    """Positions of the last `length` tokens. `mask` covers the cached tokens too."""
    batch, total = mask.shape
    if rule == "count_unmasked":
        return (mask.cumsum(dim=1) * mask - 1)[:, total - length :]
    return torch.arange(total - length, total, device=mask.device).repeat(batch, 1)
