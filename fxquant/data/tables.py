"""The rows of JSON, JSON Lines, CSV, TSV and Parquet files."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from pathlib import Path

from fxquant.config.decoding import unfenced
from fxquant.data.columns import folded
from fxquant.data.delimited import delimited_rows
from fxquant.data.files import BLOCK, suffix_of, text_blocks
from fxquant.data.json_reader import JsonReader
from fxquant.data.samples import ColumnError, Quota
from fxquant.errors import DataError, first_line, require

Row = tuple[str, object]  # its place, such as "line 3", and its value
_ROWS_AT_ONCE = 16  # a row may hold an image
_MESSAGE_KEYS = ({"role", "content"}, {"role", "toolcalls"}, {"from", "value"})


def table_rows(path: Path, names: Collection[str], encoding: str | None, quota: Quota) -> Iterator[Row]:
    """`names` are the folded names that the wanted column may have. Rows far beyond `quota` are never read."""
    suffix = suffix_of(path)
    if suffix == ".parquet":
        return _parquet_rows(path)
    blocks = text_blocks(path, encoding)
    start = list(itertools.islice(blocks, 2))
    whole = itertools.chain([unfenced(start[0])] if len(start) == 1 else start, blocks)
    if suffix in (".csv", ".tsv", ".tab"):
        return delimited_rows(whole, str(path), names, quota)
    return _json_rows(whole, path, names, quota)


def is_message(value: object) -> bool:
    return isinstance(value, dict) and any(set(map(folded, value)) >= keys for keys in _MESSAGE_KEYS)


def _parquet_rows(path: Path) -> Iterator[Row]:
    parquet = require("pyarrow.parquet", "data", "Reading Parquet")
    try:
        with parquet.ParquetFile(path, buffer_size=BLOCK, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(batch_size=_ROWS_AT_ONCE) for row in batch.to_pylist())
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (OSError, ValueError, NotImplementedError) as error:
        raise DataError(f"{path} is no Parquet file, or is damaged ({first_line(error)}).") from error


def _json_rows(blocks: Iterator[str], path: Path, names: Collection[str], quota: Quota) -> Iterator[Row]:
    """One document or many, whatever the suffix says: people mix up .json and .jsonl."""
    documents = JsonReader(blocks, str(path), quota).documents()
    first, second = next(documents, None), next(documents, None)
    if first is not None and second is not None:
        yield from (first, second)
        yield from documents
    elif first is not None:
        rows = _unwrapped(first[1], path, names)
        yield from ((f"item {number}", row) for number, row in enumerate(rows, 1))


def _unwrapped(document: object, path: Path, names: Collection[str]) -> list[object]:
    """The rows of a list, of {"data": [...]}, of a table stored by column, or of a single record."""
    if isinstance(document, list):
        return [document] if document and all(map(is_message, document)) else document
    if not isinstance(document, dict):
        return [document]
    for name, value in document.items():
        if folded(name) in names:
            cells = list(value.values()) if isinstance(value, dict) and "path" not in value else value
            if isinstance(cells, list) and not any(map(is_message, cells)):
                return [{name: cell} for cell in cells]
            return [document]
    # pandas' "split".
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        header = list(map(str, document["columns"]))
        return [dict(zip(header, row, strict=False)) for row in document["data"] if isinstance(row, list)]
    lists = [name for name, value in document.items() if isinstance(value, list) and value]
    if len(lists) > 1:
        raise ColumnError(
            f"{path} has several lists: {', '.join(map(repr, lists[:20]))}. Name the column to read."
        )
    if lists:
        return _unwrapped(document[lists[0]], path, names)
    return list(document.values()) if all(isinstance(row, dict) for row in document.values()) else [document]
