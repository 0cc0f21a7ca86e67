"""From a table's rows to samples."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fxquant.data import columns
from fxquant.data.samples import Chat, ColumnError, Image, Modality, Prose, Sample, Sound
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
    rows: Iterable[Row], modality: Modality, asked: Sequence[str], what: str, folder: Path
) -> Iterator[Sample]:
    """Empty rows give none. The paths of images and sounds start at `folder`."""
    rows = iter(rows)
    head = list(itertools.islice(rows, _ROWS_TO_CHOOSE_BY))
    choice = None
    for place, row in itertools.chain(head, rows):
        where, cells = f"{place} of {what}", [row]
        if isinstance(row, dict) and row:
            first_rows = [other for _, other in head if isinstance(other, dict)] or [row]
            choice = choice or columns.choose(first_rows, modality, asked, what)
            cells = [_cell(row, name) for name in choice.columns]
        if all(map(_is_empty, cells)):
            continue
        if modality != "text":
            yield _media(cells[0], Image if modality == "images" else Sound, where, folder)
        elif choice and isinstance(row, dict):
            rest = {name: value for name, value in row.items() if name not in choice.columns}
            yield _text(cells, rest, choice.is_exchange, where)
        else:
            yield _text(cells, {}, False, where)


def chat_of(messages: Iterable[dict[str, object]], rest: dict[str, object], where: str) -> Chat:
    """`rest` is what else its row holds."""
    return Chat(tuple(_message(message, where) for message in messages), _variables(rest))


def _is_empty(cell: object) -> bool:
    is_nan = cell != cell
    return cell is None or cell in ([], {}) or is_nan or not str(cell).strip()


def _cell(row: dict[str, object], name: str) -> object:
    if name in row:
        return row[name]
    return next((value for key, value in row.items() if columns.folded(key) == columns.folded(name)), None)


def _text(cells: list[object], rest: dict[str, object], is_exchange: bool, where: str) -> Prose | Chat:
    cells = [_parsed(cell) for cell in cells]
    lists = [cell for cell in cells if isinstance(cell, list)]
    if len(lists) == len(cells) and all(map(is_message, messages := list(itertools.chain(*lists)))):
        return chat_of(messages, rest, where)
    texts = [_string(cell, where) for cell in cells]
    if is_exchange and len(texts) > 1:
        question = "\n\n".join(filter(None, texts[:-1]))
        return Chat(
            ({"role": "user", "content": question}, {"role": "assistant", "content": texts[-1]}),
            _variables(rest),
        )
    return Prose("\n".join(filter(None, texts)), cells=tuple(texts) if len(texts) > 1 else ())


def _variables(row: dict[str, object]) -> dict[str, object]:
    """Tables fill in what a row lacks, and keep lists such as tools as JSON in a cell."""
    found = {}
    for name, value in row.items():
        if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(value)
        if value not in (None, "", [], {}) and value == value:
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


def _message(message: dict[str, object], where: str) -> dict[str, object]:
    fields = {columns.folded(key): value for key, value in message.items()}
    role, content = str(fields.get("role", fields.get("from"))), fields.get("content", fields.get("value"))
    if isinstance(content, list):  # parts, of which only text can be read
        content = [(part.get("text") or "") if isinstance(part, dict) else part for part in content]
    rest = {
        _template_name(key): value
        for key, value in message.items()
        if columns.folded(key) not in ("role", "from", "content", "value") and value not in (None, [])
    }
    role = re.sub(r"^\W+|\W+$", "", unicodedata.normalize("NFKC", role)).lower()
    return {
        "role": _ROLES.get(role, role),
        "content": content if isinstance(content, dict) else _string(content, where),
        **rest,
    }


def _media(cell: object, kind: type[Image] | type[Sound], where: str, folder: Path) -> Image | Sound:
    content = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
    if isinstance(content, bytes):
        return kind(f"in {where}", content)
    if not isinstance(content, str):
        raise ColumnError(
            f"In {where}, {repr(cell)[:60]} is neither a file's name nor its bytes. Name another column."
        )
    path = folder / content.strip().replace("\\", "/")
    return kind(f"{path}, named in {where}", path)
