"""What a source of data holds, before a model's processor has seen it."""

from __future__ import annotations

import bisect
import contextlib
import io
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from fxquant.errors import ConfigError, DataError, first_line, require
from fxquant.models.towers import Medium

if TYPE_CHECKING:
    import PIL.Image
    import soundfile

Modality = Literal["text", "images", "sound"]
Item = TypeVar("Item")
CHANNELS = (1, 3, 4)
_LEAST_UNSCALED_PEAK = 32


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
    media: tuple[Medium, ...] = ()  # what the model takes beside text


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
    is_pair: bool = False  # its two cells stay apart, even for a model that is no classifier


@dataclass(frozen=True)
class Chat:
    # Each has a role and content: a string, or in a chat with media a list of `Part`s.
    messages: tuple[dict[str, Any], ...]
    variables: dict[str, object] = field(default_factory=dict)  # the rest of its row, such as tools

    @classmethod
    def asking(cls, parts: Sequence[Part]) -> Chat:
        """One message of a user's, with pictures or sound."""
        return cls(({"role": "user", "content": list(parts)},))

    @property
    def has_media(self) -> bool:
        return isinstance(self.messages[0]["content"], list)


def _open(content: Path | bytes) -> BinaryIO:
    return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")


def _numpy(values: object) -> np.ndarray:
    if not isinstance(values, Tensor):
        return np.asarray(values)
    return (values.float() if values.is_floating_point() else values).numpy(force=True)


def is_unscaled(images: Sequence[Tensor | np.ndarray]) -> bool:
    """Whether they run from 0 to 255, as a file's do. A processor's results stay within a few units of 0."""
    low, high = min(float(x.min()) for x in images), max(float(x.max()) for x in images)
    return str(images[0].dtype).endswith("uint8") or (low >= 0 and _LEAST_UNSCALED_PEAK <= high <= 255)


@dataclass(frozen=True)
class Image:
    name: str
    content: Path | bytes | PIL.Image.Image | np.ndarray | Tensor

    def load(self) -> PIL.Image.Image:
        """Upright and in RGB. What is transparent becomes white."""
        pil, operations = (require(f"PIL.{m}", "vision", "Reading images") for m in ("Image", "ImageOps"))
        try:
            with contextlib.ExitStack() as stack:
                image = self.content
                if isinstance(image, (Path, bytes)):
                    image = pil.open(stack.enter_context(_open(image)))
                elif isinstance(image, (np.ndarray, Tensor)):
                    image = pil.fromarray(_as_bytes(_numpy(image)))
                upright = operations.exif_transpose(image)
                if upright.mode.startswith("I;16"):  # Pillow would clip these at 255
                    upright = pil.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
                if upright.has_transparency_data:
                    white = pil.new("RGBA", upright.size, "white")
                    upright = pil.alpha_composite(white, upright.convert("RGBA"))
                return upright.convert("RGB")
        except Exception as error:
            cause = "its format is unknown" if "Unidentified" in type(error).__name__ else first_line(error)
            raise DataError(f"Cannot read the image {self.name} ({cause}). Remove or replace it.") from error


def _as_bytes(pixels: np.ndarray) -> np.ndarray:
    """With the channels last, from values that run from 0 to 1, or to 255."""
    shape = pixels.shape
    if pixels.ndim == 3 and len(pixels) in CHANNELS and shape[-1] != 3:
        pixels = np.moveaxis(pixels, 0, -1)
    if pixels.ndim != 2 and (pixels.ndim != 3 or pixels.shape[-1] not in CHANNELS):
        raise ValueError(f"it has the shape {shape}, not (height, width) with 1, 3 or 4 channels")
    if not (pixels.min() >= 0 and pixels.max() <= 255):
        raise ValueError("its values run neither from 0 to 1 nor from 0 to 255")
    scale = 255 if pixels.dtype.kind in "bf" and pixels.max() <= 1 else 1
    array = np.ascontiguousarray(np.round(pixels * scale), np.uint8)
    return array[..., 0] if array.shape[2:] == (1,) else array


class Wave(NamedTuple):
    channels: np.ndarray  # float32, as (frames, channels)
    rate: int | None  # None where it is taken to be the model's

    @classmethod
    def of(cls, values: object, rate: int | None, where: str) -> Wave:
        """From floats, or from the integers of a WAV file, with the channels first or last."""
        array = _numpy(values)
        array = array[:, None] if array.ndim == 1 else array
        is_pcm = array.dtype in (np.int16, np.int32)
        if array.ndim != 2 or not (array.dtype.kind == "f" or is_pcm) or (rate is not None and rate < 1):
            raise DataError(
                f"In {where}, the sound holds {array.dtype} values of the shape {array.shape} at the rate {rate}. "
                "Pass floats from -1 to 1, as (frames,) or (frames, channels)."
            )
        scaled = array.astype(np.float32) / np.float32(np.iinfo(array.dtype).max + 1 if is_pcm else 1)
        return cls(scaled.T if 0 < len(scaled) < scaled.shape[1] else scaled, rate)


@dataclass(frozen=True)
class Sound:
    name: str
    content: Path | bytes | Wave

    def seconds(self, rate: int) -> float:
        """`rate` is that of a wave that has none."""
        if isinstance(self.content, Wave):
            return len(self.content.channels) / (self.content.rate or rate)
        with self._opened(self.content) as sound:
            return float(sound.frames / sound.samplerate)

    def load(self, rate: int | None, start: float = 0.0, seconds: float | None = None) -> np.ndarray:
        """Mono float32 samples, `rate` a second, or as they are. Only the piece that is asked for is read."""
        if isinstance(self.content, Wave):
            channels, own_rate = self.content.channels, self.content.rate or rate or 0
            channels = channels[round(start * own_rate) :][: round(seconds * own_rate) if seconds else None]
        else:
            with self._opened(self.content) as sound:
                own_rate = sound.samplerate
                if start:
                    sound.seek(min(round(start * own_rate), sound.frames - 1))
                frames = -1 if seconds is None else round(seconds * own_rate)
                channels = sound.read(frames, "float32", always_2d=True)
        if not len(channels) or not np.isfinite(channels).all():
            raise DataError(f"The sound {self.name} is empty, or holds NaN. Remove or replace it.")
        mono = channels.mean(axis=1)
        if rate in (own_rate, None):
            return mono
        return require("soxr", "audio", "Resampling sound").resample(mono, own_rate, rate)

    @contextlib.contextmanager
    def _opened(self, content: Path | bytes) -> Iterator[soundfile.SoundFile]:
        library = require("soundfile", "audio", "Reading sound")
        try:
            with _open(content) as file, library.SoundFile(file) as sound:
                yield sound
        except (OSError, RuntimeError, ValueError) as error:
            cause = getattr(error, "error_string", None) or first_line(error)
            raise DataError(
                f"Cannot read the sound {self.name} ({cause}). Save it as WAV or FLAC."
            ) from error


Part = str | Image | Sound
Sample = Prose | Chat | Image | Sound


def size_of(sample: Sample) -> int:
    """About the characters or bytes that reading it has brought into memory."""
    if isinstance(sample, (Image, Sound)):
        return len(sample.content) if isinstance(sample.content, bytes) else 0
    if isinstance(sample, Chat) and sample.has_media:
        parts = (part for message in sample.messages for part in message["content"])
        return sum(len(part) if isinstance(part, str) else size_of(part) for part in parts)
    return len(sample.text if isinstance(sample, Prose) else str(sample))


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
