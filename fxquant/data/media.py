"""Pictures and recordings as cells, items and the parts of messages hold them."""

from __future__ import annotations

import base64
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

import numpy as np
from torch import Tensor

from fxquant.data.columns import folded
from fxquant.data.samples import ColumnError, Image, Part, Sound, Wave
from fxquant.errors import DataError, warn
from fxquant.models.towers import Medium

if TYPE_CHECKING:
    import PIL.Image

_COLUMNS: dict[Medium, tuple[str, ...]] = {
    "image": ("image", "images", "img", "picture", "pictures", "imagepath"),
    "audio": ("audio", "audios", "sound", "speech", "audiopath"),
}
_KINDS = ("image", "audio", "video")
_SOURCE_KEYS = (*_KINDS, "image_url", "audio_url", "input_image", "input_audio", "url", "path")
_LEAST_RATE = 4000  # a smaller number beside a wave is its label


@dataclass(frozen=True)
class Origin:
    """Where a sample was found, and what the model takes beside text."""

    where: str
    folder: Path = Path()  # at which its paths start
    media: tuple[Medium, ...] = ()


class Slot(NamedTuple):
    """A part of a message that is no text. With no source, it stands for the next one of its row."""

    kind: str
    source: object = None


def is_picture(value: object) -> TypeGuard[PIL.Image.Image]:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def is_array(value: object) -> TypeGuard[Tensor | np.ndarray]:
    return isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")


def is_recording(value: object) -> bool:
    return _with_rate(value) is not None


def _with_rate(value: object) -> tuple[object, int] | None:
    """As datasets, transformers' pipelines, soundfile, torchaudio and scipy give sound."""
    if isinstance(value, Mapping):
        values = value.get("array", value.get("raw"))
        return (
            (values, int(value["sampling_rate"])) if values is not None and "sampling_rate" in value else None
        )
    if isinstance(value, (tuple, list)) and len(value) > 1:
        for values, rate in (value[:2], value[1::-1]):
            if is_array(values) and isinstance(rate, int) and rate >= _LEAST_RATE:
                return values, rate
    return None


def image_of(cell: object, origin: Origin) -> Image:
    if is_picture(cell) or is_array(cell):
        return Image(f"in {origin.where}", cell)
    return Image(*_file(cell, origin))


def sound_of(cell: object, origin: Origin) -> Sound:
    values, rate = _with_rate(cell) or (cell, None)
    if is_array(values) or (isinstance(values, list) and values and isinstance(values[0], (float, list))):
        return Sound(f"in {origin.where}", Wave.of(values, rate, origin.where))
    return Sound(*_file(cell, origin))


def _file(cell: object, origin: Origin) -> tuple[str, Path | bytes]:
    where, content = origin.where, cell
    if isinstance(cell, Mapping):
        content = cell.get("bytes") or cell.get("path") or cell.get("url") or _inline(cell.get("data"))
    if isinstance(content, bytes):
        return f"in {where}", content
    if not isinstance(content, (str, os.PathLike)):
        raise ColumnError(
            f"In {where}, {repr(cell)[:60]} is neither a file's name nor its content. Name another column."
        )
    name = os.fspath(content).strip().removeprefix("file://")
    if name.startswith("data:"):
        try:
            return f"in {where}", base64.b64decode(name.partition(",")[2])
        except ValueError:
            raise DataError(f"In {where}, {name[:30]}... is no valid base64. Remove or replace it.") from None
    if re.match(r"\w\w+://", name):
        raise DataError(
            f"In {where}, {name[:80]} is a URL, and fxquant fetches none. Download it, and give its path."
        )
    path = origin.folder / os.path.expanduser(name.replace("\\", "/"))
    return f"{path}, named in {where}", path


def _inline(encoded: object) -> str | None:
    return f"data:,{str(encoded).rpartition(',')[2]}" if encoded else None


def slot_of(part: object) -> Slot | None:
    """None for text. It reads transformers' parts and OpenAI's."""
    if is_picture(part):
        return Slot("image", part)
    if not isinstance(part, Mapping):
        return None
    given = [key for key in _SOURCE_KEYS if part.get(key) is not None]
    kind = next((kind for kind in _KINDS if kind in str(part.get("type") or given[:1])), None)
    if kind is None:
        return None
    return Slot(kind, part[given[0]] if given else _inline(part.get("base64")))


def is_column(name: object, media: Sequence[Medium]) -> bool:
    return any(folded(name) in _COLUMNS[medium] for medium in media)


def in_row(row: Mapping[str, object], media: Sequence[Medium]) -> list[Slot]:
    slots = []
    for medium in media:
        for name, cell in row.items():
            if is_column(name, [medium]) and cell is not None and not (isinstance(cell, str) and not cell):
                is_several = isinstance(cell, list) and not any(isinstance(x, float) for x in cell[:1])
                slots += [
                    Slot(medium, x) for x in (cell if isinstance(cell, list) and is_several else [cell])
                ]
    return slots


def filled(
    contents: Sequence[Sequence[str | Slot]], spare: Sequence[Slot], first: int, origin: Origin
) -> list[list[Part]]:
    """Each message's parts, with the row's `spare` media where a slot or a mark such as <image> calls for them.

    Those that none calls for go before the text of the message `first`.
    """
    left = list(spare)

    def parts(content: Sequence[str | Slot]) -> Iterator[Part]:
        for part in content:
            if isinstance(part, str):
                yield part
            elif part.kind not in origin.media:
                warn(f"The chats' {part.kind} parts are left out, as they cannot be fed to this model.")
            elif part.source is not None:
                yield _loaded(part, origin)
            else:
                at = next((at for at, slot in enumerate(left) if slot.kind == part.kind), None)
                if at is None:
                    raise DataError(
                        f"In {origin.where}, the chat calls for more {part.kind} parts than its row has. Put them "
                        f"into the message, or into the column {_COLUMNS[part.kind][1]!r}."
                    )
                yield _loaded(left.pop(at), origin)

    kinds = {slot.kind for slot in spare}
    result = [list(parts([x for part in content for x in _at_marks(part, kinds)])) for content in contents]
    result[first][:0] = [_loaded(slot, origin) for slot in left]
    return result


def _at_marks(part: str | Slot, kinds: set[str]) -> list[str | Slot]:
    if not (isinstance(part, str) and kinds):
        return [part]
    pieces = re.split(rf"\s*<({'|'.join(kinds)})>\s*", part)
    return [Slot(piece) if index % 2 else piece for index, piece in enumerate(pieces) if piece]


def _loaded(slot: Slot, origin: Origin) -> Image | Sound:
    return (image_of if slot.kind == "image" else sound_of)(slot.source, origin)
