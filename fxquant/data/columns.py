"""Which columns of a table hold the samples."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fxquant.data.samples import ColumnError, Modality
from fxquant.errors import DataError, suggest, warn

_CHATS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
_TEXTS = ("text", "texts", "content", "sentence", "document", "article", "body", "review", "caption")
_PAIRS = (
    ("sentence1", "sentence2"),
    ("text1", "text2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("query", "passage"),
    ("anchor", "positive"),
)
_EXCHANGES = (
    ("instruction", "input", "output"),
    ("instruction", "context", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
)
_FILES = ("filename", "file", "path", "filepath")
_NAMES: dict[Modality, tuple[str, ...]] = {
    "text": (*_CHATS, *_TEXTS),
    "images": ("image", "img", "picture", "imagepath", *_FILES),
    "sound": ("audio", "sound", "speech", "audiopath", *_FILES),
}


class Choice(NamedTuple):
    columns: tuple[str, ...]
    is_exchange: bool = False  # the last column answers the others


def folded(name: object) -> str:
    """A name without its case, accents, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", str(name)).casefold()) or str(name).strip()


def usual_names(modality: Modality) -> set[str]:
    return {*_NAMES[modality], *(exchange[0] for exchange in _EXCHANGES if modality == "text")}


def rows_of(columns: Mapping[str, Sequence[object]]) -> list[dict[str, object]]:
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise DataError(f"The data's columns have different lengths, {lengths}. For one row, pass [row].")
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def choose(
    rows: Sequence[Mapping[str, object]], modality: Modality, asked: Sequence[str], what: str
) -> Choice:
    """`rows` are the table's first few."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    listed = ", ".join(repr(name[:40]) for name in names[:20])
    by_fold: dict[str, list[str]] = {}
    for name in names:
        by_fold.setdefault(folded(name), []).append(name)

    def column(name: str) -> str:
        found = by_fold.get(folded(name))
        if not found:
            raise DataError(f"{what} has no column {name!r}.{suggest(name, names)} Its columns are {listed}.")
        return name if name in found else found[0]

    if asked:
        return Choice(tuple(map(column, asked)))
    for name in _NAMES[modality]:
        if name in by_fold:
            return Choice((column(name),))
    for exchange in _EXCHANGES:
        if modality == "text" and by_fold.keys() >= set(exchange):
            return Choice(tuple(map(column, exchange)), is_exchange=True)
    for pair in _PAIRS:
        if modality == "text" and by_fold.keys() >= set(pair):
            return Choice(tuple(map(column, pair)))
    likely = [name for name in names if _looks_like_samples([row.get(name) for row in rows], modality)]
    has_words = any(re.search(r"[^\W\d]", str(value)) for row in rows for value in row.values())
    if len(names) == 1 and has_words:
        return Choice(tuple(names))
    if len(likely) != 1:
        raise ColumnError(
            f"Cannot tell which column of {what} holds the {modality}: {listed}. Name the one to read."
        )
    warn(f"Reading the column {likely[0]!r} of {what}. Name another column if that is wrong.")
    return Choice(tuple(likely))


def _looks_like_samples(values: Sequence[object], modality: Modality) -> bool:
    def fits(value: object) -> bool:
        if modality != "text":
            is_decoded = hasattr(value, "getpixel") or getattr(value, "ndim", 0) > 0
            has_content = isinstance(value, Mapping) and ("bytes" in value or "array" in value)
            return isinstance(value, bytes) or is_decoded or has_content
        if isinstance(value, list):
            return bool(value) and isinstance(value[0], Mapping)
        return isinstance(value, str) and len(value.split()) > 2

    return 2 * sum(map(fits, values)) > len(values)
