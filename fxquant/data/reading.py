"""Samples from files, folders, patterns and hub names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

from fxquant.data import columns, files, hub, records
from fxquant.data.files import Source
from fxquant.data.media import Origin
from fxquant.data.samples import (
    Image,
    Medium,
    Modality,
    Prose,
    Quota,
    Reading,
    Sample,
    Sound,
    size_of,
    spread,
)
from fxquant.data.tables import Row, table_rows
from fxquant.errors import DataError

# Samples are picked from this much of a source, or from more if more is asked for.
_QUOTAS: dict[Modality, Quota] = {
    "text": Quota(20_000, 16 << 20),
    "images": Quota(1_000, 128 << 20),
    "sound": Quota(500, 128 << 20),
}
_MOST_TEXT_FILES = 2_000
_SUFFIXES: dict[Modality, frozenset[str]] = {
    "text": files.TEXTS | files.TABLES,
    "images": files.IMAGES,
    "sound": files.SOUNDS,
}
_MEDIA: dict[Medium, frozenset[str]] = {"image": files.IMAGES, "audio": files.SOUNDS}


def quota_for(modality: Modality, reading: Reading) -> Quota:
    usual = _QUOTAS[modality]
    return Quota(max(usual.rows, reading.samples), max(usual.size, reading.characters), reading.samples)


def read_samples(
    sources: Iterable[Source], modality: Modality, reading: Reading | None = None
) -> list[Sample]:
    """At least one sample from each source. Images and sounds are decoded only by their `load`."""
    samples: list[Sample] = []
    for source in sources:
        found = list(_read_source(source, modality, reading or Reading()))
        if not found:
            raise DataError(f"{source} holds no {modality}. Pass a file or folder that does.")
        samples += found
    return samples


def _read_source(source: Source, modality: Modality, reading: Reading) -> Iterator[Sample]:
    quota = quota_for(modality, reading)
    paths = [file for path in files.matches(source) for file in _files_of(path, modality, reading)]
    if not paths:
        if not (isinstance(source, str) and hub.is_hub_name(source)):
            raise files.missing(source)
        yield from _from_rows(hub.hub_rows(source, reading), quota, modality, reading, source)
        return
    paths = spread(paths, max(_MOST_TEXT_FILES, reading.samples)) if modality == "text" else paths
    tables = sum(files.suffix_of(path) in files.TABLES for path in paths)
    # Texts are thinned alike, so that a long one still counts for more than a short one.
    sizes = [path.stat().st_size if path.is_file() else 0 for path in paths]
    total = max(sum(sizes), 1)
    for path, size in zip(paths, sizes, strict=True):
        is_table = files.suffix_of(path) in files.TABLES
        own = Quota(0, max(quota.size * size // total, quota.size // len(paths)))
        yield from _read_file(path, quota.share(tables) if is_table else own, modality, reading)


def _files_of(path: Path, modality: Modality, reading: Reading) -> list[Path]:
    if not path.is_dir():
        return [path]
    inside = files.files_in(path)
    chosen = files.choose(path, inside, _SUFFIXES[modality]) or files.choose(path, inside, files.TABLES)
    chosen = chosen or files.choose(path, inside, {x for medium in reading.media for x in _MEDIA[medium]})
    if not chosen:
        has = f"only files such as {inside[0].name}" if inside else "no files"
        raise DataError(
            f"This model takes {modality}, but {path} has {has}. "
            f"It should hold any of {', '.join(sorted(_SUFFIXES[modality]))}."
        )
    return chosen


def _read_file(path: Path, quota: Quota, modality: Modality, reading: Reading) -> Iterator[Sample]:
    suffix = files.suffix_of(path)
    if suffix in files.TABLES:
        names = set(map(columns.folded, reading.columns)) or columns.usual_names(modality)
        rows = table_rows(path, names, reading.encoding, quota)
        yield from _from_rows(rows, quota, modality, reading, str(path), path.parent)
    elif suffix in files.ARRAYS:
        raise DataError(f"{path} holds arrays, which cannot be mixed with {modality}. Pass one or the other.")
    elif row := {str(medium): path for medium in reading.media if suffix in _MEDIA[medium]}:
        yield records.captioned("", row, Origin(str(path), media=reading.media))
    elif suffix in files.KNOWN - _SUFFIXES[modality]:
        raise DataError(f"This model takes {modality}, which {path} does not hold. Pass {modality} instead.")
    elif modality != "text":
        yield (Image if modality == "images" else Sound)(str(path), path)
    elif (text := files.spread_text(path, reading.encoding, quota.size)).strip():
        yield Prose(records.clean(text).rstrip(), is_file=True)


def _from_rows(
    rows: Iterable[Row], quota: Quota, modality: Modality, reading: Reading, what: str, folder: Path = Path()
) -> Iterator[Sample]:
    size, table = 0, Origin(what, folder, reading.media)
    for count, sample in enumerate(records.samples_of(rows, modality, reading.columns, table), 1):
        yield sample
        if quota.is_met(count, size := size + size_of(sample)):
            return
