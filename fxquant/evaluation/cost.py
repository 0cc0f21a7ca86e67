"""Size and speed of a model, beside its float model's."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor, nn

from fxquant.analysis.sizes import distinct_bytes
from fxquant.data.answers import answer
from fxquant.data.preprocessing import Inputs
from fxquant.data.traits import Traits
from fxquant.models.module import program_modules

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PROMPT_TOKENS, _NEW_TOKENS, _REPEATS = 256, 32, 3
_ENOUGH_SECONDS = 1.0  # a run this long evens out the noise by itself


class Timing(NamedTuple):
    work: Literal["prefill", "decode", "answer", "forward"]
    tokens: int  # read or written; 0 for a plain forward pass
    reference_seconds: float
    seconds: float


def weight_bytes(model: nn.Module) -> int:
    """For a model that is not lowered. Tied weights count once."""
    weights: list[Tensor] = list(model.parameters())
    for run in program_modules(model):  # inside another model, its weights are no parameters
        weights += run.program.weights.values()
    return distinct_bytes(weights)


@torch.no_grad()
def timings(model: nn.Module, reference: nn.Module, batch: Inputs) -> list[Timing]:
    """An encoder-decoder's batch has its decoder's input, which says how many tokens to write."""
    traits, timed = Traits(reference), functools.partial(_least_seconds, reference, model)
    if traits.is_seq2seq:
        count = min(_NEW_TOKENS, batch["decoder_input_ids"].shape[1])
        seconds = timed(lambda of: answer(of, batch, max_new_tokens=count, min_new_tokens=count))
        return [Timing("answer", count, *seconds)]
    if not traits.is_causal_lm:
        return [forward_timing(model, reference, batch)]
    prompt, start = batch["input_ids"][:1, :_PROMPT_TOKENS], batch["input_ids"][:1, :1]
    count = min(_NEW_TOKENS, prompt.shape[1] - 1)
    settings = {"attention_mask": torch.ones_like(start), "max_new_tokens": count, "min_new_tokens": count}
    prefill = timed(lambda of: of(prompt, logits_to_keep=1))
    decode = timed(lambda of: of.generate(start, do_sample=False, pad_token_id=0, **settings))
    return [Timing("prefill", prompt.shape[1], *prefill), Timing("decode", count, *decode)]


@torch.no_grad()
def forward_timing(model: nn.Module, reference: nn.Module, batch: Inputs) -> Timing:
    return Timing("forward", 0, *_least_seconds(reference, model, lambda of: of(**batch)))


def _least_seconds(
    first: nn.Module, second: nn.Module, work: Callable[[PreTrainedModel], object]
) -> tuple[float, float]:
    """Taking turns, so that a busy moment of the machine does not fall on one model alone."""
    least = [math.inf, math.inf]
    for _ in range(_REPEATS):
        for index, model in enumerate((first, second)):
            if _ENOUGH_SECONDS < least[index] < math.inf:
                continue
            start = time.perf_counter()
            work(model)
            least[index] = min(least[index], time.perf_counter() - start)
    return least[0], least[1]
