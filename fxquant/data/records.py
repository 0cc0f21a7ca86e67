"""From a table's rows to samples."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fxquant.data import columns
from fxquant.data.samples import Chat, Image, Modality, Prose, Sample, Sound
from fxquant.data.tables import Row, is_message
from fxquant.errors import DataError

_ROWS_TO_CHOOSE_BY = 100
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_TEMPLATE_NAMES = {
    columns.folded(name): name
    for name in ("tools", "documents", "tool_calls", "tool_call_id", "reasoning_content")
}


def clean(text: str) -> str:
    """One spelling of accents and line ends. JSON can also hold half a surrogate pair, which tokenizers refuse."""
    text = text.encode("utf-8", "replace").decode()
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")


def samples_of(
    rows: Iterable[Row], modality: Modality, asked: Sequence[str], what: str, folder: Path
) -> Iterator[Sample]:
    """Empty rows give none. The paths of pictures and sounds start at `folder`."""
    rows = iter(rows)
    head = list(itertools.islice(rows, _ROWS_TO_CHOOSE_BY))
    choice = None
    for place, row in itertools.chain(head, rows):
        where, cells = f"{place} of {what}", [row]
        if isinstance(row, dict) and row:
            first_rows = [other for _, other in head if isinstance(other, dict)] or [row]
            choice = choice or columns.choose(first_rows, modality, asked, what)
            cells = [_cell(row, name) for name in choice.columns]
        if all(cell is None or cell in ([], {}) or cell != cell or not str(cell).strip() for cell in cells):
            continue
        if modality != "text":
            yield _media(cells[0], Image if modality == "pictures" else Sound, where, folder)
        else:
            rest = (
                {k: v for k, v in row.items() if k not in choice.columns}
                if choice and isinstance(row, dict)
                else {}
            )
            yield _text(cells, rest, bool(choice and choice.is_exchange), where)


def _cell(row: dict[str, Any], name: str) -> Any:
    if name in row:
        return row[name]
    return next((value for key, value in row.items() if columns.folded(key) == columns.folded(name)), None)


def _text(cells: list[Any], rest: dict[str, Any], is_exchange: bool, where: str) -> Prose | Chat:
    cells = [_parsed(cell) for cell in cells]
    lists = [cell for cell in cells if isinstance(cell, list)]
    if len(lists) == len(cells) and all(map(is_message, messages := list(itertools.chain(*lists)))):
        return Chat(tuple(_message(message, where) for message in messages), _variables(rest))
    texts = [_string(cell, where) for cell in cells]
    if is_exchange and len(texts) > 1:
        question = "\n\n".join(filter(None, texts[:-1]))
        return Chat(
            ({"role": "user", "content": question}, {"role": "assistant", "content": texts[-1]}),
            _variables(rest),
        )
    return Prose("\n".join(filter(None, texts)), cells=tuple(texts) if len(texts) > 1 else ())


def _variables(row: dict[str, Any]) -> dict[str, Any]:
    """Tables fill in what a row lacks, and keep lists such as tools as JSON in a cell."""
    found = {}
    for name, value in row.items():
        if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(value)
        if value not in (None, "", [], {}) and value == value:
            found[_spelled(name)] = value
    return found


def _spelled(name: str) -> str:
    return _TEMPLATE_NAMES.get(columns.folded(name), name)


def _parsed(cell: Any) -> Any:
    """In CSV, a chat is JSON inside a cell."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            if (value := json.loads(cell)) and all(map(is_message, value)):
                return value
    return cell


def _string(cell: Any, where: str) -> str:
    if cell is None or isinstance(cell, (str, int, float)):
        return "" if cell is None else clean(str(cell)).strip()
    if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
        return clean("\n".join(cell)).strip()
    raise DataError(
        f"In {where}, {repr(cell)[:60]} is neither text nor a list of messages with a role and content. "
        "Pass --column to read another column; token ids go in a .npy file."
    )


def _message(message: dict[str, Any], where: str) -> dict[str, Any]:
    fields = {columns.folded(key): value for key, value in message.items()}
    role, content = str(fields.get("role", fields.get("from"))), fields.get("content", fields.get("value"))
    if isinstance(content, list):  # parts, of which only text can be read
        content = [part.get("text") or "" if isinstance(part, dict) else part for part in content]
    rest = {
        _spelled(key): value
        for key, value in message.items()
        if columns.folded(key) not in ("role", "from", "content", "value") and value not in (None, [])
    }
    role = re.sub(r"^\W+|\W+$", "", unicodedata.normalize("NFKC", role)).lower()
    return {
        "role": _ROLES.get(role, role),
        "content": content if isinstance(content, dict) else _string(content, where),
        **rest,
    }


def _media(cell: Any, kind: type[Image] | type[Sound], where: str, folder: Path) -> Image | Sound:
    content = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
    if isinstance(content, bytes):
        return kind(f"in {where}", content)
    if not isinstance(content, str):
        raise DataError(
            f"In {where}, {repr(cell)[:60]} is neither a file's name nor its bytes. Pass --column."
        )
    path = folder / content.strip().replace("\\", "/")
    return kind(f"{path}, named in {where}", path)
