"""What a source of data holds, before a model's processor has seen it."""

from __future__ import annotations

import bisect
import contextlib
import io
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Literal, TypeVar

import numpy as np

from fxquant.errors import ConfigError, DataError, first_line, require

if TYPE_CHECKING:
    import PIL.Image
    import soundfile

Modality = Literal["text", "images", "sound"]
Item = TypeVar("Item")


class ColumnError(DataError):
    """A table that `Reading.columns` would make readable."""


class EncodingError(DataError):
    """A text that `Reading.encoding` would make readable."""


@dataclass(frozen=True)
class Reading:
    """The answers to what a source may leave open."""

    columns: tuple[str, ...] = ()  # several are joined, or make a pair
    split: str | None = None  # of a hub data set
    encoding: str | None = None
    held_out: bool = False  # prefer a data set's validation or test split to its training split
    samples: int = 0  # how many will be used, and
    characters: int = 0  # how much text, where that may be more than is read anyway


@dataclass(frozen=True)
class Quota:
    """How much of a source to pick samples from: so many rows, or fewer if they reach `size` sooner."""

    rows: int
    size: int  # in characters or bytes
    least_rows: int = 0

    def is_met(self, rows: int, size: int) -> bool:
        return rows >= self.rows or (size >= self.size and rows >= self.least_rows)

    def share(self, parts: int) -> Quota:
        return Quota(*(-(-amount // max(parts, 1)) for amount in (self.rows, self.size, self.least_rows)))


@dataclass(frozen=True)
class Prose:
    text: str
    is_file: bool = False  # a whole text file, which has a sample on each line, or else one cell of a table
    cells: tuple[str, ...] = field(default=(), compare=False)  # those that were joined, if several


@dataclass(frozen=True)
class Chat:
    messages: tuple[dict[str, object], ...]  # each has a role and content
    variables: dict[str, object] = field(default_factory=dict)  # the rest of its row, such as tools


@dataclass(frozen=True)
class _Media:
    name: str
    content: Path | bytes

    def _open(self) -> BinaryIO:
        return io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content.open("rb")


class Image(_Media):
    def load(self) -> PIL.Image.Image:
        """Upright and in RGB. What is transparent becomes white."""
        pil, operations = (require(f"PIL.{m}", "vision", "Reading images") for m in ("Image", "ImageOps"))
        try:
            with self._open() as file:
                image = operations.exif_transpose(pil.open(file))
                if image.mode.startswith("I;16"):  # Pillow would clip these at 255
                    image = pil.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                if image.has_transparency_data:
                    white = pil.new("RGBA", image.size, "white")
                    image = pil.alpha_composite(white, image.convert("RGBA"))
                return image.convert("RGB")
        except Exception as error:
            cause = "its format is unknown" if "Unidentified" in type(error).__name__ else first_line(error)
            raise DataError(f"Cannot read the image {self.name} ({cause}). Remove or replace it.") from error


class Sound(_Media):
    def seconds(self) -> float:
        with self._opened() as sound:
            return float(sound.frames / sound.samplerate)

    def load(self, rate: int, start: float = 0.0, seconds: float | None = None) -> np.ndarray:
        """Mono float32 samples, `rate` a second. Only the piece that is asked for is read."""
        with self._opened() as sound:
            own_rate = sound.samplerate
            if start:
                sound.seek(min(round(start * own_rate), sound.frames - 1))
            channels = sound.read(
                -1 if seconds is None else round(seconds * own_rate), "float32", always_2d=True
            )
        if not len(channels) or not np.isfinite(channels).all():
            raise DataError(f"The sound {self.name} is empty, or holds NaN. Remove or replace it.")
        mono = channels.mean(axis=1)
        if own_rate == rate:
            return mono
        return require("soxr", "audio", "Resampling sound").resample(mono, own_rate, rate)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[soundfile.SoundFile]:
        library = require("soundfile", "audio", "Reading sound")
        try:
            with self._open() as file, library.SoundFile(file) as sound:
                yield sound
        except (OSError, RuntimeError, ValueError) as error:
            cause = getattr(error, "error_string", None) or first_line(error)
            raise DataError(
                f"Cannot read the sound {self.name} ({cause}). Save it as WAV or FLAC."
            ) from error


Sample = Prose | Chat | Image | Sound


def check_count(name: str, value: object, least: int) -> None:
    """None stands for the default."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < least):
        raise ConfigError(f"{name} is {value!r}; it must be a whole number of at least {least}.")


def spread(items: Sequence[Item], count: int | None) -> list[Item]:
    """Up to `count` items, evenly spaced, as files are often sorted by class or by topic. None takes all."""
    count = len(items) if count is None else min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def spread_over(counts: Sequence[int], count: int | None) -> list[tuple[int, int]]:
    """The same for parts that have so many items each: (part, item) pairs. No list of all the items is made."""
    ends = list(itertools.accumulate(counts))
    places = ((bisect.bisect_right(ends, index), index) for index in spread(range(sum(counts)), count))
    return [(part, index - ends[part] + counts[part]) for part, index in places]
