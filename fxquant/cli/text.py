"""Windows of tokens for calibration and evaluation, from text and chats."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fxquant.data import Chat, Prose, special_tokens, spread
from fxquant.errors import DataError, first_line, warn

# More text than this for each wanted token is not tokenized at all.
_MOST_CHARACTERS_A_TOKEN = 256
_TOKENIZED_AT_ONCE = 1 << 19


def _rendered(chat: Chat, tokenizer: Any, *, as_prompt: bool = False) -> str:
    try:
        return tokenizer.apply_chat_template(
            list(chat.messages),
            tokenize=False,
            add_generation_prompt=as_prompt,
            **_template_variables(chat, tokenizer),
        )
    except Exception as error:
        start = str(chat.messages[0]["content"])[:40]
        raise DataError(
            f"The chat template refuses the chat that starts with {start!r} ({first_line(error)}). Mend its roles."
        ) from error


def _template_variables(chat: Chat, tokenizer: Any) -> dict[str, Any]:
    """A column must not set the tokenizer's own options or tokens, nor replace its template."""
    nested = chat.variables.get("chat_template_kwargs")
    taken = {*inspect.signature(tokenizer.apply_chat_template).parameters, *tokenizer.special_tokens_map}
    taken = (taken | {"self", "messages", "conversations", "return_assistant_tokens_mask"}) - {
        "tools",
        "documents",
    }
    variables = chat.variables | (nested if isinstance(nested, dict) else {})
    if not all(isinstance(document, dict) for document in variables.get("documents") or ()):
        taken.add("documents")  # a column of that name, but not what templates mean by it
    return {name: value for name, value in variables.items() if name not in taken}


def _as_prose(sample: Prose | Chat) -> Prose:
    if isinstance(sample, Prose):
        return sample
    warn("No chat template applies to this model, so the messages are read as plain text.")
    contents = tuple(str(message["content"]) for message in sample.messages)
    return Prose("\n".join(contents), cells=contents if len(contents) == 2 else ())


def lines_of(samples: Sequence[Any], count: int, *, as_pairs: bool = False) -> list[str | tuple[str, str]]:
    """For a model that reads texts one at a time: a table's rows and a text file's lines, evenly spaced.

    With `as_pairs`, the first of a row's cells and the others stay apart.
    """
    texts = [_as_prose(sample) for sample in samples]

    def each() -> Iterator[str | tuple[str, str]]:
        for prose in texts:
            if as_pairs and prose.cells:
                yield prose.cells[0], "\n".join(filter(None, prose.cells[1:]))
            elif prose.is_file:
                yield from (line[0].rstrip() for line in re.finditer(r"\S[^\n]*", prose.text))
            elif prose.text.strip():
                yield prose.text.strip()

    chosen = set(spread(range(sum(1 for _ in each())), count))
    return [item for index, item in enumerate(each()) if index in chosen]


def windows_from(samples: Sequence[Any], tokenizer: Any, count: int, length: int) -> list[Tensor]:
    """Windows of running text and of chats, each in proportion to its size."""
    chats = [s for s in samples if isinstance(s, Chat) and tokenizer.chat_template is not None]
    is_rendered = set(map(id, chats))
    prose = "\n\n".join(_as_prose(s).text for s in samples if id(s) not in is_rendered)
    chat_size = sum(len(str(message["content"])) for chat in chats for message in chat.messages)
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
    """Up to `count` windows that do not overlap, spread evenly over the text. Each starts as a text does."""
    piece = length * _MOST_CHARACTERS_A_TOKEN
    if len(text) > count * piece:
        text = "".join(text[start : start + piece] for start in spread(range(len(text)), count))
    first = torch.tensor([special_tokens.starting(tokenizer)[: length - 1]], dtype=torch.int64)
    ids = torch.cat([_token_ids(part, tokenizer) for part in _parts(text)], dim=1)
    if not ids.shape[1] or first.shape[1] + ids.shape[1] < 2:
        raise DataError("The text has fewer than two tokens. Pass a longer one.")
    size = min(length - first.shape[1], ids.shape[1])
    fitting = min(count, ids.shape[1] // size)
    if fitting < count:
        warn(
            f"The text has {ids.shape[1]} tokens, which make {fitting} windows of {first.shape[1] + size}, not {count}."
        )
    starts = torch.linspace(0, ids.shape[1] - size, fitting, dtype=torch.float64).long()
    return [torch.cat([first, ids[:, start : start + size]], dim=1) for start in starts.tolist()]


def _parts(text: str) -> Iterator[str]:
    """A tokenizer takes hundreds of bytes for each character that it is given at once."""
    start = 0
    while len(text) - start > _TOKENIZED_AT_ONCE:
        stop = start + _TOKENIZED_AT_ONCE
        middle = stop - _TOKENIZED_AT_ONCE // 2
        stop = text.rfind("\n", middle, stop) + 1 or text.rfind(" ", middle, stop) + 1 or stop
        yield text[start:stop]
        start = stop
    yield text[start:]


def _token_ids(text: str, tokenizer: Any) -> Tensor:
    return torch.tensor(
        [tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]], dtype=torch.int64
    )
