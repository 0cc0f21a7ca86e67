"""Text that a language model writes itself, to calibrate on where the user gave none."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxquant.compat.transformers_api import cache_argument, cache_in
from fxquant.data import special_tokens
from fxquant.models import hugging_face
from fxquant.runs.progress import progress

WINDOWS, _SHORTEST, _LONGEST = 32, 32, 512
_WRITTEN_TOGETHER = 32
_FIRST_TOKENS = 8000  # a vocabulary starts with its commonest
_LEAST_BATCHES = 8  # the recipe holds one out


def window_length(config: Any, asked: int | None = None) -> int:
    """A solver needs tokens in proportion to the layers' width, so a narrow model writes shorter windows."""
    config = config.get_text_config()
    length = asked or min(max(getattr(config, "hidden_size", None) or _LONGEST, _SHORTEST), _LONGEST)
    limit = getattr(config, "max_position_embeddings", None)
    return min(length, limit) if isinstance(limit, int) and limit > 0 else length


def in_batches(windows: list[Tensor]) -> list[Tensor]:
    """Short windows go together, since each batch costs a walk through the graph."""
    rows = max(min(_LONGEST // windows[0].shape[1], len(windows) // _LEAST_BATCHES), 1)
    return list(torch.cat(windows).split(rows))


@torch.no_grad()
def written_by_model(model: Any, tokenizer: Any, count: int, length: int, seed: int) -> list[Tensor]:
    """Text sampled from the model, each window from a random first token, with no special tokens in it.

    With no tokenizer, the model's config says which tokens are special and which one starts a text.
    """
    generator = torch.Generator().manual_seed(seed)
    size, start, special = _vocabulary(model.config.get_text_config(), tokenizer)
    is_special = torch.zeros(size, dtype=torch.bool).index_fill_(0, torch.tensor(special).long(), True)
    is_special &= not is_special.all()
    ordinary = (~is_special).nonzero()[:, 0]
    ordinary = ordinary[: max(int((ordinary < _FIRST_TOKENS).sum()), 1)]
    options = {"logits_to_keep": 1} if hugging_face.accepts(model, "logits_to_keep") else {}
    cache = cache_argument(model)
    windows: list[Tensor] = []
    for done in range(0, count, _WRITTEN_TOGETHER):
        rows = min(_WRITTEN_TOGETHER, count - done)
        first = ordinary[torch.randint(len(ordinary), (rows, 1), generator=generator)]
        ids = torch.cat([torch.tensor([start]).long().expand(rows, -1), first], dim=1)
        fresh, past = ids, dict[str, Any]()
        for _ in progress(range(length - ids.shape[1]), "Writing text"):
            output = model(input_ids=fresh.to(model.device), use_cache=True, **past, **options)
            scores = output.logits[:, -1, :size].float().cpu()
            token = _sample(scores.masked_fill(is_special[: scores.shape[1]], -torch.inf), generator)
            ids = torch.cat([ids, token], dim=1)
            past = {cache: cache_in(output)} if cache and cache_in(output) is not None else {}
            fresh = token if past else ids
        windows += [row[None].clone() for row in ids]
    return windows


def _vocabulary(config: Any, tokenizer: Any) -> tuple[int, list[int], list[int]]:
    """Its size, the tokens that start a text, and all special ones."""
    size = config.vocab_size
    start: list[Any]
    if tokenizer is not None:
        size, start = min(size, len(tokenizer)), special_tokens.starting(tokenizer)
        special = tokenizer.all_special_ids
    else:
        bos, eos, pad = (getattr(config, f"{name}_token_id", None) for name in ("bos", "eos", "pad"))
        start, special = [bos], [bos, pad, *(eos if isinstance(eos, list) else [eos])]
    start, special = ([i for i in ids if isinstance(i, int) and 0 <= i < size] for ids in (start, special))
    return size, start, special


def _sample(scores: Tensor, generator: torch.Generator) -> Tensor:
    """By the inverse of the cumulative distribution, which draws one number a row, not one a token."""
    totals = scores.softmax(dim=-1).cumsum(dim=-1)
    draws = torch.rand(len(scores), 1, generator=generator) * totals[:, -1:]
    return torch.searchsorted(totals, draws, right=True).clamp(max=scores.shape[1] - 1)
