"""Text that a language model writes itself, to calibrate on where the user gave none."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fxquant.compat.transformers_api import cache_argument, cache_in
from fxquant.data.samples import check_count
from fxquant.data.text import starting_tokens
from fxquant.data.traits import Traits, within_context
from fxquant.errors import InputError
from fxquant.models import hugging_face
from fxquant.models.float_model import evaluating
from fxquant.runs.progress import progress

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

_WINDOWS, _WINDOWS_AT_MAX, _TOKENS_AT_FAST = 32, 128, 4096
_SHORTEST, _LONGEST = 32, 512
SELF = "self"  # as the data, it asks for such text
HELD_OUT_SEED = 1_000_003  # keeps the text that a model is scored on apart from what it was calibrated on
_WRITTEN_TOGETHER = 32
_FIRST_TOKENS = 8000  # a vocabulary starts with its commonest
_LEAST_BATCHES = 8  # the recipe holds one out


def self_written_windows(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None = None,
    count: int = _WINDOWS,
    length: int | None = None,
    seed: int = 0,
) -> list[Tensor]:
    """Batches for a language model that it samples itself: `count` windows of shape (1, `length`).

    Each starts as a text does and then with a random token, and has no other special tokens. With no tokenizer,
    the model's config says which those are. By default a window is as long as the model is wide.
    """
    check_writer(Traits(model))
    check_count("count", count, 1)
    check_count("length", length, 2)
    with evaluating(model):
        return _sampled_windows(model, tokenizer, count, window_length(model.config, length), seed)


def is_asked_for(data: object) -> bool:
    return isinstance(data, str) and data == SELF


def check_writer(traits: Traits) -> None:
    if not traits.is_causal_lm:
        raise InputError(
            f"A {traits.class_name or 'model of this kind'} cannot write text, as only a causal language model can. "
            f"Pass {traits.modality or 'batches'} as the data."
        )


def window_length(config: PreTrainedConfig, asked: int | None = None) -> int:
    """A solver needs tokens in proportion to the layers' width, so a narrow model writes shorter windows."""
    width = getattr(config.get_text_config(), "hidden_size", None) or _LONGEST
    return within_context(config, asked or min(max(width, _SHORTEST), _LONGEST))


def window_count(effort: str, length: int) -> int:
    """The effort "fast" solves on a few thousand tokens, and writing more would take longer than it does."""
    if effort == "fast":
        return min(math.ceil(_TOKENS_AT_FAST / length), _WINDOWS)
    return _WINDOWS_AT_MAX if effort == "max" else _WINDOWS


def in_batches(windows: list[Tensor]) -> list[Tensor]:
    """Short windows go together, since each batch costs a walk through the graph."""
    rows = max(min(_LONGEST // windows[0].shape[1], len(windows) // _LEAST_BATCHES), 1)
    return list(torch.cat(windows).split(rows))


def _sampled_windows(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, count: int, length: int, seed: int
) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    size, start, special = _vocabulary(model.config.get_text_config(), tokenizer)
    is_special = torch.zeros(size, dtype=torch.bool).index_fill_(0, torch.tensor(special).long(), True)
    is_special &= not is_special.all()
    ordinary = (~is_special).nonzero()[:, 0]
    ordinary = ordinary[: max(int((ordinary < _FIRST_TOKENS).sum()), 1)]
    options = {"logits_to_keep": 1} if hugging_face.accepts(model, "logits_to_keep") else {}
    cache = cache_argument(model)
    windows: list[Tensor] = []
    for done in progress(range(0, count, _WRITTEN_TOGETHER), "Writing batches of text"):
        rows = min(_WRITTEN_TOGETHER, count - done)
        first = ordinary[torch.randint(len(ordinary), (rows, 1), generator=generator)]
        ids = torch.cat([torch.tensor([start]).long().expand(rows, -1), first], dim=1)
        fresh, past = ids, dict[str, object]()
        for _ in progress(range(length - ids.shape[1]), "Writing text"):
            output = model(input_ids=fresh.to(model.device), use_cache=True, **past, **options)
            scores = output.logits[:, -1, :size].float().cpu()
            token = _sample(scores.masked_fill(is_special[: scores.shape[1]], -torch.inf), generator)
            ids = torch.cat([ids, token], dim=1)
            past = {cache: cache_in(output)} if cache and cache_in(output) is not None else {}
            fresh = token if past else ids
        windows += [row[None].clone() for row in ids]
    return windows


def _vocabulary(
    config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase | None
) -> tuple[int, list[int], list[int]]:
    """Its size, the tokens that start a text, and all special ones."""
    size = config.vocab_size
    start: Sequence[object]
    if tokenizer is not None:
        size, start = min(size, len(tokenizer)), starting_tokens(tokenizer)
        special = tokenizer.all_special_ids
    else:
        bos, eos, pad = (getattr(config, f"{name}_token_id", None) for name in ("bos", "eos", "pad"))
        start, special = [bos], [bos, pad, *(eos if isinstance(eos, list) else [eos])]

    def known(ids: Sequence[object]) -> list[int]:
        return [token for token in ids if isinstance(token, int) and 0 <= token < size]

    return size, known(start), known(special)


def _sample(scores: Tensor, generator: torch.Generator) -> Tensor:
    """By the inverse of the cumulative distribution, which draws one number a row, not one a token."""
    totals = scores.softmax(dim=-1).cumsum(dim=-1)
    draws = torch.rand(len(scores), 1, generator=generator) * totals[:, -1:]
    return torch.searchsorted(totals, draws, right=True).clamp(max=scores.shape[1] - 1)
