"""Size, quality and speed of a language model, beside its float model's."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fxquant.calibration.progress import progress

_PROMPT_TOKENS, _NEW_TOKENS = 256, 32


@torch.no_grad()
def quality(model: Any, reference: Any, windows: Sequence[Tensor]) -> dict[str, tuple[float, float]]:
    """Each figure for (the float model, the model), averaged over all predicted tokens."""
    totals = torch.zeros(4, dtype=torch.float64)
    for ids in progress(windows, "Evaluating"):
        ours, theirs = (
            m(ids, use_cache=False).logits[0, :-1].float().log_softmax(dim=-1) for m in (model, reference)
        )
        losses = [functional.nll_loss(scores, ids[0, 1:], reduction="sum") for scores in (theirs, ours)]
        divergence = functional.kl_div(ours, theirs, reduction="sum", log_target=True)
        totals += torch.stack([*losses, divergence, (ours.argmax(-1) == theirs.argmax(-1)).sum()])
    float_loss, loss, divergence, agreement = (totals / sum(ids.shape[1] - 1 for ids in windows)).tolist()
    return {
        "perplexity": (math.exp(float_loss), math.exp(loss)),
        "KL divergence": (0.0, max(divergence, 0.0)),
        "top-1 agreement, %": (100.0, 100 * agreement),
    }


def _least_seconds(calls: Sequence[Callable[[], object]]) -> list[float]:
    """Taking turns, so that a busy moment of the machine does not fall on one call alone."""
    least = [math.inf] * len(calls)
    for _ in range(3):
        for index, call in enumerate(calls):
            start = time.perf_counter()
            call()
            least[index] = min(least[index], time.perf_counter() - start)
    return least


@torch.no_grad()
def speed(model: Any, reference: Any, window: Tensor) -> dict[str, tuple[float, float]]:
    prompt, count = window[:, :_PROMPT_TOKENS], min(_NEW_TOKENS, window.shape[1] - 1)
    start = window[:, :1]
    options = {"attention_mask": torch.ones_like(start), "max_new_tokens": count, "min_new_tokens": count}

    def prefill(of: Any) -> Callable[[], object]:
        return lambda: of(prompt, logits_to_keep=1)

    def decode(of: Any) -> Callable[[], object]:
        return lambda: of.generate(start, do_sample=False, pad_token_id=0, **options)

    seconds = _least_seconds([prefill(reference), prefill(model), decode(reference), decode(model)])
    return {
        "prefill, tokens/s": (prompt.shape[1] / seconds[0], prompt.shape[1] / seconds[1]),
        "decode, tokens/s": (count / seconds[2], count / seconds[3]),
    }


def table(rows: dict[str, tuple[float, float]]) -> str:
    lines = [f"{'':<20}{'float':>12}{'quantized':>12}"]
    for name, figures in rows.items():
        digits = 4 if "KL" in name else 2 if name == "perplexity" else 1
        lines.append(f"{name:<20}" + "".join(f"{figure:>12,.{digits}f}" for figure in figures))
    return "\n".join(lines)
