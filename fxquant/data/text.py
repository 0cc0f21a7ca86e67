"""Texts and chats as windows of tokens, or as lines."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fxquant.data.objects import samples_in
from fxquant.data.samples import Chat, Prose, Sample, check_count, spread
from fxquant.errors import DataError, first_line, warn

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Text = str | Sequence[Mapping[str, object]] | Prose | Chat  # a sequence is a chat's messages
LENGTH = 512
# More text than this for each wanted token is not tokenized at all.
_MOST_CHARACTERS_A_TOKEN = 256
_TOKENIZED_AT_ONCE = 1 << 19
_RESERVED_NAMES = ("self", "messages", "conversations", "return_assistant_tokens_mask")


def token_windows(
    texts: str | Iterable[Text],
    tokenizer: PreTrainedTokenizerBase,
    count: int | None = None,
    length: int = LENGTH,
) -> list[Tensor]:
    """Batches for a language model: `count` windows of shape (1, `length`), or by default as many as fit.

    Strings are joined into one running text. Its windows are spread evenly, do not overlap, and start as the
    tokenizer starts a text. Chats, which are lists of messages, go through the chat template, and each of their
    windows starts with one. A window is shorter only where the data runs out.
    """
    check_count("count", count, 1)
    check_count("length", length, 2)
    chats, parts = [], []
    for sample in texts_among(samples_in(enumerate([texts] if isinstance(texts, str) else texts), "text")):
        if isinstance(sample, Chat) and tokenizer.chat_template is not None:
            chats.append(sample)
        else:
            parts.append(_as_prose(sample).text)
    prose = "\n\n".join(parts)
    if not chats:
        return _prose_windows(prose, tokenizer, count, length)
    if count is None:
        for_chats, for_prose = len(chats), None
    else:  # each gets a share in proportion to its size
        size = max(sum(len(str(message["content"])) for chat in chats for message in chat.messages), 1)
        for_chats = math.ceil(count * size / (size + len(prose)))
        for_prose = count - for_chats
    windows = _chat_windows(chats, tokenizer, for_chats, length)
    if prose and for_prose != 0:
        windows += _prose_windows(prose, tokenizer, for_prose, length)
    return windows


def lines_of(
    samples: Sequence[Prose | Chat], count: int | None, *, as_pairs: bool = False
) -> list[str | tuple[str, str]]:
    """For a model that reads texts one at a time: a table's rows and a text file's lines, evenly spaced.

    With `as_pairs`, the first of a row's cells and the others stay apart.
    """
    texts = [_as_prose(sample) for sample in samples]

    def each() -> Iterator[str | tuple[str, str]]:
        for prose in texts:
            if (as_pairs or prose.is_pair) and prose.cells:
                yield prose.cells[0], "\n".join(filter(None, prose.cells[1:]))
            elif prose.is_file:
                yield from (line[0].rstrip() for line in re.finditer(r"\S[^\n]*", prose.text))
            elif prose.text.strip():
                yield prose.text.strip()

    chosen = set(spread(range(sum(1 for _ in each())), count))
    return [item for index, item in enumerate(each()) if index in chosen]


def prompt_ids(prompt: str, tokenizer: PreTrainedTokenizerBase, *, as_chat: bool) -> Tensor:
    if as_chat:
        prompt = _rendered(Chat(({"role": "user", "content": prompt},)), tokenizer, as_prompt=True)
    return torch.tensor([tokenizer(prompt, add_special_tokens=not as_chat, verbose=False)["input_ids"]])


def starting_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens that it puts before every text, such as BOS. Those that it puts after are not among them."""
    added = tokenizer("")["input_ids"]
    framed, bare = (tokenizer("a", add_special_tokens=adds)["input_ids"] for adds in (True, False))
    places = range(len(added) + 1)
    return next((added[:at] for at in places if framed == [*added[:at], *bare, *added[at:]]), added[:1])


def texts_among(samples: Iterable[Sample]) -> list[Prose | Chat]:
    """Those that are text alone."""
    return [x for x in samples if isinstance(x, Prose) or (isinstance(x, Chat) and not x.has_media)]


def _as_prose(sample: Prose | Chat) -> Prose:
    if isinstance(sample, Prose):
        return sample
    warn("No chat template applies to this model, so the messages are read as plain text.")
    contents = tuple(str(message["content"]) for message in sample.messages)
    return Prose("\n".join(contents), cells=contents if len(contents) == 2 else ())


def _prose_windows(
    text: str, tokenizer: PreTrainedTokenizerBase, count: int | None, length: int
) -> list[Tensor]:
    piece = length * _MOST_CHARACTERS_A_TOKEN
    if count and len(text) > count * piece:
        text = "".join(text[start : start + piece] for start in spread(range(len(text)), count))
    first = torch.tensor(starting_tokens(tokenizer)[: length - 1], dtype=torch.int64)
    ids = torch.cat([torch.tensor(_ids(part, tokenizer), dtype=torch.int64) for part in _parts(text)])
    if not len(ids) or len(first) + len(ids) < 2:
        raise DataError("The text has fewer than two tokens. Pass a longer one.")
    size = min(length - len(first), len(ids))
    fitting = len(ids) // size
    if count and fitting < count:
        warn(
            f"The text has {len(ids)} tokens, which make {fitting} windows of {len(first) + size}, not {count}."
        )
    starts = torch.linspace(0, len(ids) - size, min(fitting, count or fitting), dtype=torch.float64).long()
    return [torch.cat([first, ids[start : start + size]])[None] for start in starts.tolist()]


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


def _ids(text: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _chat_windows(
    chats: Sequence[Chat], tokenizer: PreTrainedTokenizerBase, count: int, length: int
) -> list[Tensor]:
    """Each window starts with a chat, and takes the following ones until it is full."""
    starts = spread(range(len(chats)), count)
    windows = []
    for start, stop in zip(starts, [*starts[1:], len(chats)], strict=True):
        ids: list[int] = []
        for chat in chats[start:stop]:
            if len(ids) < length:
                ids += _ids(_rendered(chat, tokenizer), tokenizer)  # the template writes the special tokens
        if len(ids) > 1:
            windows.append(torch.tensor([ids[:length]]))
    if not windows:
        raise DataError("The chats have fewer than two tokens each. Pass longer ones.")
    if len(windows) < count:
        warn(f"The chats make {len(windows)} windows, not {count}.")
    return windows


def _rendered(chat: Chat, tokenizer: PreTrainedTokenizerBase, *, as_prompt: bool = False) -> str:
    """A multimodal model's template may take only lists of parts, and write nothing of a string."""
    in_parts = [
        {**message, "content": [{"type": "text", "text": message["content"]}]} for message in chat.messages
    ]
    asked = next((str(message["content"]) for message in chat.messages if message["role"] == "user"), "")
    texts, errors = [], []
    for messages in (list(chat.messages), in_parts):
        try:
            variables = _template_variables(chat, tokenizer)
            texts.append(
                tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=as_prompt, **variables
                )
            )
        except Exception as error:
            errors.append(error)
        else:
            if asked in texts[-1]:
                return texts[-1]
    if texts:
        return texts[0]
    start = str(chat.messages[0]["content"])[:40]
    raise DataError(
        f"The chat template refuses the chat that starts with {start!r} ({first_line(errors[0])}). Mend its roles."
    ) from errors[0]


def _template_variables(chat: Chat, tokenizer: PreTrainedTokenizerBase) -> dict[str, object]:
    """A column must not set the tokenizer's own options or tokens, nor replace its template."""
    nested = chat.variables.get("chat_template_kwargs")
    variables = chat.variables | (nested if isinstance(nested, dict) else {})
    options = inspect.signature(tokenizer.apply_chat_template).parameters
    taken = {*options, *tokenizer.special_tokens_map, *_RESERVED_NAMES} - {"tools", "documents"}
    documents = variables.get("documents")
    if not (isinstance(documents, list) and all(isinstance(document, dict) for document in documents)):
        taken.add("documents")  # a column of that name, but not what templates mean by it
    return {name: value for name, value in variables.items() if name not in taken}
