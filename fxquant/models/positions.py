"""The positions that a language model gives its tokens when the caller gives none."""

from __future__ import annotations

import torch
from torch import Tensor

POSITION_RULES = ("count_all", "count_unmasked", "count_from_padding_id")


def default_positions(rule: str | None, ids: Tensor, mask: Tensor, padding_id: int | None) -> Tensor:
    """Positions of the new tokens, `ids`. `mask` covers the cached tokens too."""
    (batch, total), length = mask.shape, ids.shape[1]
    if rule == "count_from_padding_id" and padding_id is not None:  # fairseq's
        is_token = ids != padding_id
        return (is_token.cumsum(dim=1) + total - length) * is_token + padding_id
    if rule == "count_unmasked":
        return (mask.cumsum(dim=1) * mask - 1)[:, total - length :]
    return torch.arange(total - length, total, device=mask.device).repeat(batch, 1)
