"""The rows of JSON, JSON Lines, CSV, TSV and Parquet files."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from fxquant.config.decoding import unfenced
from fxquant.data.columns import folded
from fxquant.data.delimited import delimited_rows
from fxquant.data.files import read_text, suffix_of
from fxquant.errors import DataError, first_line, require

Row = tuple[str, Any]  # its place, such as "line 3", and its value
_GAP = re.compile(r"[\s\ufeff]*")
_MESSAGE_KEYS = ({"role", "content"}, {"from", "value"})


def table_rows(path: Path, names: Collection[str], encoding: str | None) -> Iterator[Row]:
    """`names` are the folded names that the wanted column may have."""
    suffix = suffix_of(path)
    if suffix == ".parquet":
        return _parquet_rows(path)
    text = unfenced(read_text(path, encoding))
    if suffix in (".csv", ".tsv", ".tab"):
        return delimited_rows(text, str(path), names)
    return _json_rows(text, path, names)


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(set(map(folded, value)) >= keys for keys in _MESSAGE_KEYS)


def _parquet_rows(path: Path) -> Iterator[Row]:
    parquet = require("pyarrow.parquet", "data", "Reading Parquet")
    try:
        with parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(batch_size=256) for row in batch.to_pylist())
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (OSError, ValueError, NotImplementedError) as error:
        raise DataError(f"{path} is no Parquet file, or is damaged ({first_line(error)}).") from error


def _json_rows(text: str, path: Path, names: Collection[str]) -> Iterator[Row]:
    """One document or many, whatever the suffix says: people mix up .json and .jsonl."""
    documents = _documents(text, path)
    first, second = next(documents, None), next(documents, None)
    if first is not None and second is not None:
        yield from (first, second)
        yield from documents
    elif first is not None:
        rows = _unwrapped(first[1], path, names)
        yield from ((f"item {number}", row) for number, row in enumerate(rows, 1))


def _documents(text: str, path: Path) -> Iterator[Row]:
    decoder, end, line = json.JSONDecoder(strict=False), 0, 1
    counted = 0
    while (start := _GAP.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply, or has a huge number")
            where = getattr(error, "lineno", line)
            raise DataError(
                f"Line {where} of {path} is not valid JSON ({cause}). Mend or remove it."
            ) from None
        yield f"line {line}", value


def _unwrapped(document: Any, path: Path, names: Collection[str]) -> list[Any]:
    """The rows of a list, of {"data": [...]}, of a table stored by column, or of a single record."""
    if isinstance(document, list):
        return [document] if document and all(map(is_message, document)) else document
    if not isinstance(document, dict):
        return [document]
    for name, value in document.items():
        if folded(name) in names:
            cells = list(value.values()) if isinstance(value, dict) and "path" not in value else value
            is_column = isinstance(cells, list) and not any(map(is_message, cells))
            return [{name: cell} for cell in cells] if is_column else [document]
    # pandas' "split".
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        header = list(map(str, document["columns"]))
        return [dict(zip(header, row, strict=False)) for row in document["data"] if isinstance(row, list)]
    lists = [name for name, value in document.items() if isinstance(value, list) and value]
    if len(lists) > 1:
        raise DataError(f"{path} has several lists: {', '.join(map(repr, lists[:20]))}. Pass --column.")
    if lists:
        return _unwrapped(document[lists[0]], path, names)
    return list(document.values()) if all(isinstance(row, dict) for row in document.values()) else [document]
