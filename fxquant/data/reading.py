"""Samples from files, folders, patterns and hub names."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from fxquant.data import columns, files, hub, records
from fxquant.data.files import Source
from fxquant.data.samples import Modality, Picture, Prose, Reading, Sample, Sound, spread
from fxquant.data.tables import Row, table_rows
from fxquant.errors import DataError

# Samples are picked from this many of a source's first rows. Rows with pictures or sound are far larger.
MOST_ROWS: dict[Modality, int] = {"text": 20_000, "pictures": 1_000, "sound": 500}
_MOST_TEXT_FILES = 2_000
_SUFFIXES: dict[Modality, frozenset[str]] = {
    "text": files.TEXTS | files.TABLES,
    "pictures": files.PICTURES,
    "sound": files.SOUNDS,
}


def read_samples(
    sources: Iterable[Source], modality: Modality, reading: Reading | None = None
) -> list[Sample]:
    """At least one sample from each source. Pictures and sounds are decoded only by their `load`."""
    samples: list[Sample] = []
    for source in sources:
        found = list(_read_source(source, modality, reading or Reading()))
        if not found:
            raise DataError(f"{source} holds no {modality}. Pass a file or folder that does.")
        samples += found
    return samples


def _read_source(source: Source, modality: Modality, reading: Reading) -> Iterator[Sample]:
    paths = [file for path in files.matches(source) for file in _files_of(path, modality)]
    if not paths:
        if not (isinstance(source, str) and hub.is_hub_name(source)):
            raise files.missing(source)
        yield from _from_rows(hub.hub_rows(source, reading), MOST_ROWS[modality], modality, reading, source)
        return
    paths = spread(paths, _MOST_TEXT_FILES) if modality == "text" else paths
    tables = sum(files.suffix_of(path) in files.TABLES for path in paths)
    for path in paths:
        yield from _read_file(path, -(-MOST_ROWS[modality] // max(tables, 1)), modality, reading)


def _files_of(path: Path, modality: Modality) -> list[Path]:
    if not path.is_dir():
        return [path]
    inside = files.files_in(path)
    chosen = files.choose(path, inside, _SUFFIXES[modality]) or files.choose(path, inside, files.TABLES)
    if not chosen:
        has = f"only files such as {inside[0].name}" if inside else "no files"
        raise DataError(
            f"This model takes {modality}, but {path} has {has}. "
            f"It should hold any of {', '.join(sorted(_SUFFIXES[modality]))}."
        )
    return chosen


def _read_file(path: Path, most_rows: int, modality: Modality, reading: Reading) -> Iterator[Sample]:
    suffix = files.suffix_of(path)
    if suffix in files.TABLES:
        names = set(map(columns.folded, reading.columns)) or columns.usual_names(modality)
        rows = table_rows(path, names, reading.encoding)
        yield from _from_rows(rows, most_rows, modality, reading, str(path), path.parent)
    elif suffix in files.ARRAYS:
        raise DataError(f"{path} holds arrays, which cannot be mixed with {modality}. Pass one or the other.")
    elif suffix in files.KNOWN - _SUFFIXES[modality]:
        raise DataError(f"This model takes {modality}, which {path} does not hold. Pass {modality} instead.")
    elif modality != "text":
        yield (Picture if modality == "pictures" else Sound)(str(path), path)
    elif (text := files.read_text(path, reading.encoding)).strip():
        yield Prose(records.clean(text).rstrip(), is_file=True)


def _from_rows(
    rows: Iterable[Row], most: int, modality: Modality, reading: Reading, what: str, folder: Path = Path()
) -> Iterator[Sample]:
    return itertools.islice(records.samples_of(rows, modality, reading.columns, what, folder), most)
