"""Data sets on the Hugging Face hub, streamed so that only their first rows are fetched."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from fxquant.data.files import KNOWN, suffix_of
from fxquant.data.samples import Reading
from fxquant.data.tables import Row
from fxquant.errors import DataError, first_line, require, warn

_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?", re.ASCII)
_HELD_OUT = ("validation", "val", "dev", "test")


def is_hub_name(source: str) -> bool:
    """OWNER/NAME or OWNER/NAME:SUBSET, unless it looks more like a mistyped path."""
    found = _NAME.fullmatch(source)
    return bool(found and suffix_of(Path(found[1])) not in KNOWN and not Path(found[1]).parent.is_dir())


def hub_rows(source: str, reading: Reading) -> Iterator[Row]:
    name, _, subset = source.partition(":")
    datasets = require("datasets", "hub", f"{source} is no file or folder. Reading it from the hub")
    try:
        splits = datasets.load_dataset(name, subset or None, streaming=True)
        # Images and sounds stay bytes, for our own readers.
        rows = splits[choose_split(list(splits), reading, source)].decode(False)
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except DataError:
        raise
    except Exception as error:
        subsets = re.search(r"available configs: (\[.*?\])", str(error))
        if subsets:
            raise DataError(
                f"{name} has the subsets {subsets[1][:300]}. Name one, as {name}:SUBSET."
            ) from error
        raise DataError(
            f"{source} is no file or folder, and cannot be read from the hub ({first_line(error)}). Check the name."
        ) from error


def choose_split(splits: list[str], reading: Reading, source: str) -> str:
    if reading.split is not None and reading.split not in splits:
        raise DataError(f"{source} has no split {reading.split!r}; it has {', '.join(splits)}.")
    usual = _HELD_OUT if reading.held_out else ("train",)
    liked = (reading.split,) if reading.split else usual
    chosen = next((split for start in liked for split in sorted(splits) if split.startswith(start)), None)
    if chosen is None:
        warn(f"{source} has no {liked[0]} split, so its {splits[0]} split is read. Name another if need be.")
    return chosen or splits[0]
