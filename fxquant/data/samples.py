"""What a source of data holds, before a model's processor has seen it."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from fxquant.errors import DataError, first_line, require

Modality = Literal["text", "pictures", "sound"]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Reading:
    """The answers to what a source may leave open."""

    columns: tuple[str, ...] = ()  # several are joined
    split: str | None = None  # of a hub data set
    encoding: str | None = None
    held_out: bool = False  # prefer a data set's validation or test split to its training split


@dataclass(frozen=True)
class Prose:
    text: str
    is_file: bool = False  # a whole text file, which has a sample on each line, or else one cell of a table


@dataclass(frozen=True)
class Chat:
    messages: tuple[dict[str, Any], ...]  # each has a role and its text as content


@dataclass(frozen=True)
class _Media:
    name: str
    content: Path | bytes

    def _open(self) -> Any:
        return io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content.open("rb")


class Picture(_Media):
    def load(self) -> Any:
        """An upright RGB `PIL.Image`. What is transparent becomes white."""
        image, operations = (require(f"PIL.{m}", "vision", "Reading pictures") for m in ("Image", "ImageOps"))
        try:
            with self._open() as file:
                picture = operations.exif_transpose(image.open(file))
                if picture.mode.startswith("I;16"):  # Pillow would clip these at 255
                    picture = image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
                if picture.has_transparency_data:
                    white = image.new("RGBA", picture.size, "white")
                    picture = image.alpha_composite(white, picture.convert("RGBA"))
                return picture.convert("RGB")
        except Exception as error:
            cause = "its format is unknown" if "Unidentified" in type(error).__name__ else first_line(error)
            raise DataError(
                f"Cannot read the picture {self.name} ({cause}). Remove or replace it."
            ) from error


class Sound(_Media):
    def load(self, rate: int) -> np.ndarray:
        """Mono float32 samples, `rate` a second."""
        soundfile = require("soundfile", "audio", "Reading sound")
        try:
            with self._open() as file:
                channels, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
        except (OSError, RuntimeError, ValueError) as error:
            cause = getattr(error, "error_string", None) or first_line(error)
            raise DataError(
                f"Cannot read the sound {self.name} ({cause}). Save it as WAV or FLAC."
            ) from error
        if not len(channels) or not np.isfinite(channels).all():
            raise DataError(f"The sound {self.name} is empty, or holds NaN. Remove or replace it.")
        mono = channels.mean(axis=1)
        if own_rate == rate:
            return mono
        return require("soxr", "audio", "Resampling sound").resample(mono, own_rate, rate)


Sample = Prose | Chat | Picture | Sound


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """Up to `count` items, evenly spaced, as files are often sorted by class or by topic."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
