"""Windows of tokens for calibration and evaluation: from text files, or written by the model itself."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxquant.calibration.progress import progress
from fxquant.errors import DataError, warn

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_STRUCTURED = {".json", ".jsonl", ".csv", ".tsv", ".parquet", ".npy", ".npz"}
_WRITTEN_TOGETHER = 32


def read_text(path: Path) -> str:
    if path.suffix.lower() in _STRUCTURED:
        raise DataError(
            f"{path} is structured data, and only plain text is read. Save its text column as a .txt file."
        )
    try:
        content = path.read_bytes()
        text = content.decode(next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8-sig"))
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Pass a text file.") from error
    except UnicodeDecodeError as error:
        raise DataError(
            f"{path} is not UTF-8 or UTF-16 text (byte {error.start}). Save it as UTF-8."
        ) from error
    if not text.strip() or "\0" in text:
        raise DataError(f"{path} holds no text. Pass a plain text file, in UTF-8.")
    return text.replace("\r\n", "\n")


def windows_of(text: str, tokenizer: Any, count: int, length: int) -> list[Tensor]:
    """Up to `count` windows that do not overlap, spread evenly over the text."""
    ids = torch.tensor([tokenizer(text, verbose=False)["input_ids"]])
    if ids.shape[1] < 2:
        raise DataError("The text has fewer than two tokens. Pass a longer one.")
    length = min(length, ids.shape[1])
    fitting = min(count, ids.shape[1] // length)
    if fitting < count:
        warn(f"The text has {ids.shape[1]} tokens, which make {fitting} windows of {length}, not {count}.")
    starts = torch.linspace(0, ids.shape[1] - length, fitting).long()
    return [ids[:, start : start + length].clone() for start in starts.tolist()]


@torch.no_grad()
def written_by_model(model: Any, tokenizer: Any, count: int, length: int, seed: int) -> list[Tensor]:
    """Text sampled from the model, each window from a random first token, with no special tokens in it."""
    generator = torch.Generator().manual_seed(seed)
    special = torch.tensor(tokenizer.all_special_ids, dtype=torch.int64)
    ordinary = torch.tensor(
        [i for i in range(min(len(tokenizer), 8000)) if i not in tokenizer.all_special_ids]
    )
    prefix = torch.tensor(
        [tokenizer("")["input_ids"][:1]], dtype=torch.int64
    )  # BOS, where the model expects one
    windows: list[Tensor] = []
    for start in range(0, count, _WRITTEN_TOGETHER):
        rows = min(_WRITTEN_TOGETHER, count - start)
        ids = torch.cat(
            [prefix.expand(rows, -1), ordinary[torch.randint(len(ordinary), (rows, 1), generator=generator)]],
            1,
        )
        fresh, cache = ids, None
        for _ in progress(range(length - ids.shape[1]), "Writing text"):
            output = model(input_ids=fresh.to(model.device), cache=cache, use_cache=True)
            scores = output.logits[:, -1, : len(tokenizer)].float().cpu().index_fill(1, special, -torch.inf)
            token = _sample(scores, generator)
            ids, cache = torch.cat([ids, token], dim=1), output.cache
            fresh = ids if cache is None else token
        windows += [row[None].clone() for row in ids]
    return windows


def _sample(scores: Tensor, generator: torch.Generator) -> Tensor:
    """By the inverse of the cumulative distribution, which draws one number a row, not one a token."""
    totals = scores.softmax(dim=-1).cumsum(dim=-1)
    draws = torch.rand(len(scores), 1, generator=generator) * totals[:, -1:]
    return torch.searchsorted(totals, draws, right=True).clamp(max=scores.shape[1] - 1)


def read_texts(paths: Sequence[Path]) -> str:
    return "\n\n".join(map(read_text, paths))
