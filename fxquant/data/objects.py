"""From the objects that a Python program holds its data in to samples."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fxquant.data import columns, files, media, records
from fxquant.data.media import Origin
from fxquant.data.samples import Chat, ColumnError, Image, Modality, Prose, Sample, Sound
from fxquant.data.tables import is_message
from fxquant.errors import DataError
from fxquant.models.towers import Medium


def is_chat(item: object) -> bool:
    return isinstance(item, (list, tuple)) and bool(item) and all(map(is_message, item))


def modality_of(item: object) -> Modality | None:
    """What an item or a file's name looks like, for a model and a processor that do not say what they take."""
    if media.is_recording(item) or isinstance(item, Sound):
        return "sound"
    if media.is_picture(item) or isinstance(item, Image):
        return "images"
    if isinstance(item, Mapping):
        if _is_undecoded(item):
            return modality_of(item["path"]) or "images"
        found = set(map(modality_of, item.values()))
        return next((kind for kind in ("images", "sound", "text") if kind in found), None)
    if isinstance(item, (list, tuple)):
        return modality_of(item[0]) if item else None
    if isinstance(item, (str, os.PathLike)):
        suffix = files.suffix_of(Path(item))
        return "images" if suffix in files.IMAGES else "sound" if suffix in files.SOUNDS else "text"
    return "text" if isinstance(item, (Prose, Chat)) else None


def samples_in(
    items: Iterable[tuple[int, object]],
    modality: Modality,
    takes: tuple[Medium, ...] = (),
    *,
    reads_pairs: bool = False,
) -> list[Sample]:
    """`items` have their places in the data. `takes` are the media that the model takes beside text."""
    samples: list[Sample] = []
    # Neighbours with the same keys are a table, so one list may hold rows of several kinds.
    for names, run in itertools.groupby(items, lambda pair: _columns(pair[1])):
        if names is None:
            for number, item in run:
                samples += _of_item(item, modality, Origin(f"sample {number}", media=takes), reads_pairs)
            continue
        rows = (
            (f"row {number}", _with_pictures(row, takes))
            for number, item in run
            if isinstance(item, Mapping)
            for row in _rows_in(item, modality)
        )
        try:
            samples += records.samples_of(rows, modality, (), Origin("the data", media=takes))
        except ColumnError as error:
            error.add_note("In Python, pass that column alone, as in data['text'].")
            raise
    return samples


def _columns(item: object) -> frozenset[object] | None:
    if not isinstance(item, Mapping) or media.is_recording(item) or _is_undecoded(item):
        return None
    return frozenset(name for name, cell in item.items() if cell is not None)


def _rows_in(item: Mapping[str, Any], modality: Modality) -> list[dict[str, object]]:
    """A batch of a data set has a list in each column. A list of single words is one text."""

    def is_sample(cell: object) -> bool:
        return " " in cell if isinstance(cell, str) else media.is_picture(cell) or media.is_recording(cell)

    sizes = {len(x) if isinstance(x, list) or (media.is_array(x) and x.ndim) else None for x in item.values()}
    usual = (cells for name, cells in item.items() if columns.folded(name) in columns.usual_names(modality))
    if len(sizes) == 1 and None not in sizes and any(is_sample(cell) for cells in usual for cell in cells):
        return columns.rows_of(item)
    return [dict(item)]


def _with_pictures(row: dict[str, object], takes: tuple[Medium, ...]) -> dict[str, object]:
    """If no column is named for them, a picture counts in any."""
    if "image" not in takes or media.in_row(row, ["image"]):
        return row
    names = [name for name, x in row.items() if _is_picture(x)]
    rest = {name: cell for name, cell in row.items() if name not in names}
    return rest | {"images": [row[name] for name in names]} if names else row


def _is_picture(cell: object) -> bool:
    return media.is_picture(cell) or (_is_undecoded(cell) and modality_of(cell) == "images")


def _is_undecoded(item: object) -> bool:
    """As a data set holds a file."""
    return isinstance(item, Mapping) and item.keys() == {"bytes", "path"}


def _of_item(item: object, modality: Modality, origin: Origin, reads_pairs: bool) -> Iterator[Sample]:
    if isinstance(item, (Prose, Chat, Image, Sound)):
        if (found := modality_of(item)) != modality:
            raise DataError(f"This model takes {modality}, not {found}.")
        yield item
    elif item is None or (isinstance(item, float) and item != item):  # a table's empty cell
        return
    elif modality == "text":
        yield from _texts(item, origin, reads_pairs)
    elif is_chat(item) or (isinstance(item, str) and modality_of(item) == "text" and " " in item):
        raise DataError(f"This model takes {modality}, not text. Pass {modality}, their files, or batches.")
    elif isinstance(item, (list, tuple)) and not media.is_recording(item) and not _is_wave(item):
        for part in _without_labels(item):
            yield from _of_item(part, modality, origin, reads_pairs)
    elif modality == "sound":
        if media.is_picture(item):
            raise DataError("This model takes sound, not images.")
        yield media.sound_of(item, origin)
    elif media.is_array(item) and item.ndim == 4:
        yield from (media.image_of(one, origin) for one in item)
    else:
        yield media.image_of(item, origin)


def _is_wave(values: Sequence[object]) -> bool:
    return bool(values) and isinstance(values[0], float)


def _without_labels(item: Sequence[object]) -> list[object]:
    """Several samples may have labels after them. The second of a tuple of two may be a target of the same kind."""
    if isinstance(item, tuple) and len(item) == 2 and not isinstance(item[0], str):
        return [item[0]]
    kinds = [(modality_of(part), np.ndim(part) if media.is_array(part) else None) for part in item]
    return [part for part, kind in zip(item, kinds, strict=True) if kind == kinds[0]]


def _texts(item: object, origin: Origin, reads_pairs: bool) -> Iterator[Prose | Chat]:
    if isinstance(item, str):
        yield Prose(records.clean(item).rstrip())
    elif isinstance(item, (list, tuple)) and is_chat(item):
        yield records.chat_of(item, {}, origin)
    elif isinstance(item, (list, tuple)) and not media.is_recording(item) and item:
        words = [records.clean(part).strip() for part in item if isinstance(part, str)]
        chats, row = list(filter(is_chat, item)), _media_row(item) if origin.media else {}
        if row and len(chats) == 1:
            yield records.chat_of(chats[0], row, origin)
        elif row and words:  # a picture and its caption
            yield records.captioned("\n".join(words), row, origin)
        elif len(words) == 2 and (reads_pairs or isinstance(item, tuple)):
            yield Prose("\n".join(words), cells=tuple(words), is_pair=True)
        else:
            for part in _without_labels(item):
                yield from _texts(part, origin, reads_pairs)
    elif (row := _media_row([item])) and row.keys() <= set(origin.media):
        yield records.captioned("", row, origin)
    else:
        kind = modality_of(item)
        raise DataError(
            f"This model takes text, and {origin.where} is {kind or f'of the type {type(item).__name__}'}. "
            "Pass strings, lists of messages, or batches."
        )


def _media_row(parts: Sequence[object]) -> dict[str, object]:
    def medium(part: object) -> str | None:
        rank = np.ndim(part) if media.is_array(part) else 0
        if media.is_picture(part) or rank == 3:
            return "image"
        return "audio" if media.is_recording(part) or rank == 1 else None

    parts = [x for part in parts for x in (part if isinstance(part, list) else [part])]
    kinds = [medium(part) for part in parts]
    return {kind: [x for x, own in zip(parts, kinds, strict=True) if own == kind] for kind in kinds if kind}
