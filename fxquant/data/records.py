"""From a table's rows to samples."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fxquant.data import columns, media
from fxquant.data.media import Origin, Slot
from fxquant.data.samples import Chat, ColumnError, Modality, Prose, Sample
from fxquant.data.tables import Row, is_message

_ROWS_TO_CHOOSE_BY = 100
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_TEMPLATE_NAMES = {
    columns.folded(name): name
    for name in ("tools", "documents", "tool_calls", "tool_call_id", "reasoning_content")
}


def clean(text: str) -> str:
    """One form of accents and line ends. JSON can also hold half a surrogate pair, which tokenizers refuse."""
    text = text.encode("utf-8", "replace").decode()
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")


def samples_of(
    rows: Iterable[Row], modality: Modality, asked: Sequence[str], table: Origin
) -> Iterator[Sample]:
    """Empty rows give none."""
    rows = iter(rows)
    head = list(itertools.islice(rows, _ROWS_TO_CHOOSE_BY))
    choice = None
    for place, row in itertools.chain(head, rows):
        origin = dataclasses.replace(table, where=f"{place} of {table.where}")
        cells, rest = [row], {}
        if isinstance(row, dict) and row:
            first_rows = [other for _, other in head if isinstance(other, dict)] or [row]
            choice = choice or _choice(first_rows, modality, asked, table)
            cells = [_cell(row, name) for name in choice.columns]
            rest = {name: value for name, value in row.items() if name not in choice.columns}
        if all(map(_is_empty, cells)):
            if media.in_row(rest, origin.media):
                yield captioned("", rest, origin)
        elif modality == "text":
            yield _text(cells, rest, bool(choice and choice.is_exchange), origin)
        else:
            yield (media.image_of if modality == "images" else media.sound_of)(cells[0], origin)


def _choice(
    rows: Sequence[Mapping[str, object]], modality: Modality, asked: Sequence[str], table: Origin
) -> columns.Choice:
    """A model that takes pictures or sound beside text can do with no text."""
    others = [{name: x for name, x in row.items() if not media.is_column(name, table.media)} for row in rows]
    has_media = any(len(other) < len(row) for other, row in zip(others, rows, strict=True))
    if (
        has_media
        and not asked
        and not any(isinstance(x, (str, list)) for row in others for x in row.values())
    ):
        return columns.Choice(())
    return columns.choose(others, modality, asked, table.where)


def chat_of(messages: Iterable[Mapping[str, object]], rest: Mapping[str, object], origin: Origin) -> Chat:
    """`rest` is what else its row holds."""
    read = [_message(message, origin.where) for message in messages]
    first = next((index for index, message in enumerate(read) if message["role"] == "user"), 0)
    given: list[list[str | Slot]] = [
        [] if isinstance(message["content"], dict) else message["content"] for message in read
    ]
    contents = media.filled(given, media.in_row(rest, origin.media), first, origin)
    has_media = not all(isinstance(part, str) for parts in contents for part in parts)
    for message, parts in zip(read, contents, strict=True):
        if isinstance(message["content"], dict):  # a tool's result, which the template writes out
            message["content"] = [json.dumps(message["content"])] if has_media else message["content"]
        else:
            message["content"] = parts if has_media else "\n".join(map(str, parts)).strip()
    variables = {name: value for name, value in rest.items() if not media.is_column(name, origin.media)}
    return Chat(tuple(read), _variables(variables))


def captioned(text: str, row: Mapping[str, object], origin: Origin) -> Chat:
    """The row's pictures and sounds with a text, as one message."""
    return chat_of([{"role": "user", "content": text}], row, origin)


def _is_empty(cell: object) -> bool:
    if isinstance(cell, (str, bytes, list, dict)):
        return not (cell.strip() if isinstance(cell, str) else cell)
    return cell is None or (isinstance(cell, float) and cell != cell)


def _cell(row: dict[str, object], name: str) -> object:
    if name in row:
        return row[name]
    return next((value for key, value in row.items() if columns.folded(key) == columns.folded(name)), None)


def _text(cells: list[object], rest: dict[str, object], is_exchange: bool, origin: Origin) -> Prose | Chat:
    cells = [_parsed(cell) for cell in cells]
    lists = [cell for cell in cells if isinstance(cell, list)]
    if len(lists) == len(cells) and all(map(is_message, messages := list(itertools.chain(*lists)))):
        return chat_of(messages, rest, origin)
    texts = [_string(cell, origin.where) for cell in cells]
    if is_exchange and len(texts) > 1:
        question = "\n\n".join(filter(None, texts[:-1]))
        exchange = [{"role": "user", "content": question}, {"role": "assistant", "content": texts[-1]}]
        return chat_of(exchange, rest, origin)
    text = "\n".join(filter(None, texts))
    if media.in_row(rest, origin.media):
        return captioned(text, rest, origin)
    return Prose(text, cells=tuple(texts) if len(texts) > 1 else ())


def _variables(row: dict[str, object]) -> dict[str, object]:
    """Tables fill in what a row lacks, and keep lists such as tools as JSON in a cell."""
    found = {}
    for name, value in row.items():
        if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(value)
        if not _is_empty(value):
            found[_template_name(name)] = value
    return found


def _template_name(name: str) -> str:
    return _TEMPLATE_NAMES.get(columns.folded(name), name)


def _parsed(cell: object) -> object:
    """In CSV, a chat is JSON inside a cell."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            if (value := json.loads(cell)) and all(map(is_message, value)):
                return value
    return cell


def _string(cell: object, where: str) -> str:
    if cell is None or isinstance(cell, (str, int, float)):
        return "" if cell is None else clean(str(cell)).strip()
    if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
        return clean("\n".join(cell)).strip()
    raise ColumnError(
        f"In {where}, {repr(cell)[:60]} is neither text nor a list of messages with a role and content. "
        "Name another column; token ids go in a .npy file."
    )


def _message(message: Mapping[str, object], where: str) -> dict[str, Any]:
    """Its content is a list of texts and `Slot`s, or a tool's dictionary."""
    fields = {columns.folded(key): value for key, value in message.items()}
    role, content = str(fields.get("role", fields.get("from"))), fields.get("content", fields.get("value"))
    if not isinstance(content, dict):
        content = [_part(part, where) for part in (content if isinstance(content, list) else [content])]
    rest = {
        _template_name(key): value
        for key, value in message.items()
        if columns.folded(key) not in ("role", "from", "content", "value") and value not in (None, [])
    }
    role = re.sub(r"^\W+|\W+$", "", unicodedata.normalize("NFKC", role)).lower()
    return {"role": _ROLES.get(role, role), "content": content, **rest}


def _part(part: object, where: str) -> str | Slot:
    text = part.get("text") if isinstance(part, Mapping) else part
    return media.slot_of(part) or (clean(text) if isinstance(text, str) else _string(text, where))
