"""How far outputs are from those that were wanted."""

from __future__ import annotations

import math

import torch
from torch import Tensor

_SCORES_AT_ONCE = 1 << 22
_WIDEST_GAP = 30.0  # beyond it p is nothing beside q


def summed_kl(got: Tensor, wanted: Tensor) -> float:
    """KL(wanted || got) of scores along the last axis, summed over the others. Infinite where `got` is broken."""
    step, total = max(_SCORES_AT_ONCE // got.shape[-1], 1), 0.0
    pieces = (scores.detach().reshape(-1, scores.shape[-1]).split(step) for scores in (got, wanted))
    for pair in zip(*pieces, strict=True):
        ours, theirs = (scores.float().log_softmax(dim=-1) for scores in pair)
        # p * (q/p - 1 - log(q/p)) has the same sum as p * log(p/q), and keeps its digits where q is near p.
        gaps = ours - theirs
        terms = gaps.expm1().sub_(gaps).mul_(theirs.exp_())
        total += float(torch.where(gaps < _WIDEST_GAP, terms, ours.exp_()).sum())
    return max(total, 0.0) if math.isfinite(total) else math.inf
