"""Size and speed of a model, beside its float model's."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxquant.cli import models
from fxquant.cli.dataloader import Batch
from fxquant.cli.models import Subject
from fxquant.cli.quality import Rows

_PROMPT_TOKENS, _NEW_TOKENS = 256, 32


def size(model: Any, reference: Any) -> Rows:
    ours, theirs = (
        sum({p.data_ptr(): p.nbytes for p in m.parameters()}.values()) for m in (model, reference)
    )
    return {"weights, MB": (theirs / 1e6, ours / 1e6)}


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
def speed(model: Any, original: Subject, batch: Batch) -> Rows:
    if original.is_causal_lm:
        return _language_speed(model, original.model, batch["input_ids"][:1])

    def call(of: Any) -> Callable[[], object]:
        if not original.generates:
            return lambda: of(**batch)
        return lambda: models.answer(of, batch, max_new_tokens=count, min_new_tokens=count)

    count = min(_NEW_TOKENS, batch["decoder_input_ids"].shape[1]) if original.generates else 0
    seconds = _least_seconds([call(original.model), call(model)])
    return {f"{count} tokens, ms" if count else "one sample, ms": (1000 * seconds[0], 1000 * seconds[1])}


def _language_speed(model: Any, reference: Any, window: Tensor) -> Rows:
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


def table(rows: Rows) -> str:
    lines = [f"{'':<24}{'float':>12}{'quantized':>12}"]
    for name, figures in rows.items():
        digits = 4 if "KL" in name or "cosine" in name else 2 if name == "perplexity" else 1
        lines.append(f"{name:<24}" + "".join(f"{figure:>12,.{digits}f}" for figure in figures))
    return "\n".join(lines)
