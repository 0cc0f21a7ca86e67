"""Windows of tokens for calibration and evaluation, from text and chats."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxquant.data import Chat, Prose, spread
from fxquant.errors import DataError, first_line, warn

# More text than this for each wanted token is not tokenized at all.
_MOST_CHARACTERS_A_TOKEN = 256


def _rendered(chat: Chat, tokenizer: Any, *, as_prompt: bool = False) -> str:
    try:
        return tokenizer.apply_chat_template(
            list(chat.messages), tokenize=False, add_generation_prompt=as_prompt
        )
    except Exception as error:
        start = chat.messages[0]["content"][:40]
        raise DataError(
            f"The chat template refuses the chat that starts with {start!r} ({first_line(error)}). Mend its roles."
        ) from error


def _as_prose(sample: Prose | Chat) -> Prose:
    if isinstance(sample, Prose):
        return sample
    warn("No chat template applies to this model, so the messages are read as plain text.")
    return Prose("\n".join(message["content"] for message in sample.messages))


def lines_of(samples: Sequence[Any]) -> list[str]:
    """The texts for a model that reads them one at a time: a table's cells, and a text file's lines."""
    texts = [_as_prose(sample) for sample in samples]
    lines = (line for prose in texts for line in (prose.text.split("\n") if prose.is_file else [prose.text]))
    return [line.strip() for line in lines if line.strip()]


def windows_from(samples: Sequence[Any], tokenizer: Any, count: int, length: int) -> list[Tensor]:
    """Windows of running text and of chats, each in proportion to its size."""
    chats = [s for s in samples if isinstance(s, Chat) and tokenizer.chat_template is not None]
    is_rendered = set(map(id, chats))
    prose = "\n\n".join(_as_prose(s).text for s in samples if id(s) not in is_rendered)
    chat_size = sum(len(message["content"]) for chat in chats for message in chat.messages)
    for_chats = math.ceil(count * chat_size / max(chat_size + len(prose), 1))
    windows = _packed_chats(chats, tokenizer, for_chats, length) if for_chats else []
    return windows + (windows_of(prose, tokenizer, count - for_chats, length) if for_chats < count else [])


def _packed_chats(chats: Sequence[Chat], tokenizer: Any, count: int, length: int) -> list[Tensor]:
    """Each window starts with a chat, and takes the following ones until it is full."""
    starts = spread(range(len(chats)), count)
    windows = []
    for start, stop in zip(starts, [*starts[1:], len(chats)], strict=True):
        ids: list[int] = []
        for chat in chats[start:stop]:
            if len(ids) < length:  # the template writes its own special tokens
                ids += tokenizer(_rendered(chat, tokenizer), add_special_tokens=False, verbose=False)[
                    "input_ids"
                ]
        windows += [torch.tensor([ids[:length]])] if len(ids) > 1 else []
    if not windows:
        raise DataError("The chats have fewer than two tokens each. Pass longer ones.")
    if len(windows) < count:
        warn(f"The chats make {len(windows)} windows, not {count}.")
    return windows


def prompt_ids(prompt: str, tokenizer: Any, *, as_chat: bool) -> Tensor:
    if as_chat:
        prompt = _rendered(Chat(({"role": "user", "content": prompt},)), tokenizer, as_prompt=True)
    return torch.tensor([tokenizer(prompt, add_special_tokens=not as_chat, verbose=False)["input_ids"]])


def windows_of(text: str, tokenizer: Any, count: int, length: int) -> list[Tensor]:
    """Up to `count` windows that do not overlap, spread evenly over the text."""
    piece = length * _MOST_CHARACTERS_A_TOKEN
    if len(text) > count * piece:
        text = "".join(text[start : start + piece] for start in spread(range(len(text)), count))
    ids = torch.tensor([tokenizer(text, verbose=False)["input_ids"]])
    if ids.shape[1] < 2:
        raise DataError("The text has fewer than two tokens. Pass a longer one.")
    length = min(length, ids.shape[1])
    fitting = min(count, ids.shape[1] // length)
    if fitting < count:
        warn(f"The text has {ids.shape[1]} tokens, which make {fitting} windows of {length}, not {count}.")
    starts = torch.linspace(0, ids.shape[1] - length, fitting).long()
    return [ids[:, start : start + length].clone() for start in starts.tolist()]
