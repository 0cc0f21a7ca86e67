"""The options that choose data, and that data as a model's batches."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import click
import numpy as np
import torch

import fxquant as fq
from fxquant import data
from fxquant.api import workflow
from fxquant.cli import models, options, text
from fxquant.cli.models import Subject
from fxquant.cli.options import with_options
from fxquant.data.own_text import WINDOWS, window_length, written_by_model
from fxquant.errors import first_line, require
from fxquant.models import hugging_face
from fxquant.runs.progress import progress

Batch = dict[str, Any]

SOURCES_HELP = "Text, a table, chats, pictures, sound, .npy/.npz, a folder of these, or a hub data set."
# How many samples are used unless --samples says: (to calibrate, to evaluate).
_COUNTS = {"windows": (32, 8), "text": (128, 64), "pictures": (32, 32), "sound": (16, 8), "arrays": (128, 64)}
_LENGTH = 512
_MOST_SAMPLES, _LONGEST, _MOST_TOKENS = 100_000, 1 << 20, 100_000_000
_CHARACTERS_A_TOKEN = 16  # to read; real text has about four
_PAIR_READERS = ("ForSequenceClassification", "ForQuestionAnswering", "ForNextSentencePrediction")
_PIXELS, _CHANNELS, _LEAST_RAW_PEAK = "pixel_values", (1, 3, 4), 32
_CLIP_SECONDS = 30
_SHORTEST_CLIP_SECONDS = 0.1
_OPTIONS = (
    click.option(
        "--samples",
        type=click.IntRange(1, _MOST_SAMPLES),
        help="How many windows, texts, pictures or clips to use.  [default: what suits the model]",
    ),
    click.option(
        "--seq-len",
        type=click.IntRange(2, _LONGEST),
        help=f"The most tokens in a sample.  [default: {_LENGTH}]",
    ),
    click.option(
        "--column",
        multiple=True,
        help="The table's column to read. Several are joined, or are a classifier's pair.",
    ),
    click.option("--split", help="The hub data set's split.  [default: train, or for eval validation]"),
    click.option("--encoding", help="Of text that is not Unicode, such as gbk."),
)


@dataclass(frozen=True)
class Feed:
    """What the data options said."""

    sources: tuple[str, ...] = ()
    samples: int | None = None
    seq_len: int | None = None
    reading: data.Reading = field(default_factory=data.Reading)

    def count(self, of: str) -> int:
        return self.samples or _COUNTS[of][self.reading.held_out]

    @property
    def length(self) -> int:
        return self.seq_len or _LENGTH


def feed_options(*flags: str, held_out: bool = False) -> Callable[[Any], Any]:
    """Adds the data options, with `flags` for the sources. The command gets them all as `feed`."""

    def decorate(command: Any) -> Any:
        @functools.wraps(command)
        def run(
            sources: tuple[str, ...],
            samples: int | None,
            seq_len: int | None,
            column: tuple[str, ...],
            split: str | None,
            encoding: str | None,
            **values: Any,
        ) -> None:
            if (tokens := (samples or 1) * (seq_len or _LENGTH)) > _MOST_TOKENS:
                raise click.UsageError(
                    f"--samples times --seq-len is {tokens:,} tokens, and the limit is {_MOST_TOKENS:,}. "
                    "A few hundred thousand are plenty."
                )
            reading = data.Reading(column, split, encoding, held_out)
            command(feed=Feed(sources, samples, seq_len, reading), **values)

        first = click.option(*flags, "sources", multiple=True, metavar="SOURCE", help=SOURCES_HELP)
        return with_options(run, (first, *_OPTIONS))

    return decorate


def read_batches(subject: Subject, feed: Feed) -> list[Batch]:
    """The feed's sources, through the model's processor. It needs no weights, and gives none for no sources."""
    if not feed.sources:
        return []
    if data.holds_arrays(feed.sources):
        return _array_batches(subject, feed)
    is_text, count = (
        subject.modality == "text",
        feed.count("windows" if subject.is_causal_lm else subject.modality),
    )
    characters = _CHARACTERS_A_TOKEN * count * feed.length * is_text
    reading = dataclasses.replace(feed.reading, samples=count, characters=characters)
    samples = data.read_samples(feed.sources, subject.modality, reading)
    if subject.is_causal_lm:
        windows = text.windows_from(samples, subject.tokenizer, count, subject.fitting_length(feed.length))
        return [{"input_ids": ids} for ids in windows]
    batches = [process(subject, item, feed.length) for item in _items(subject, samples, count)]
    if feed.samples and len(batches) < count:
        options.note(f"The data has only {len(batches)} samples, not {count}.")
    return batches


def _array_batches(subject: Subject, feed: Feed) -> list[Any]:
    if subject.is_causal_lm:
        length = subject.fitting_length(feed.length)
        return data.array_batches(feed.sources, subject.inputs, samples=feed.count("windows"), length=length)
    count = feed.count("arrays")
    if hasattr(subject.outline, "config") and any(entry.name == _PIXELS for entry in subject.inputs):
        # Raw pictures have any size, and their channels first or last.
        loose = [
            data.Expected(_PIXELS, None, (None,) * 4) if e.name == _PIXELS else e for e in subject.inputs
        ]
        batches: list[Any] = data.array_batches(feed.sources, loose, samples=count)
        if _are_raw([batch[_PIXELS] for batch in batches]):
            return [batch | process(subject, _as_image(batch[_PIXELS][0])) for batch in batches]
    return data.array_batches(feed.sources, subject.inputs, samples=count)


def _are_raw(pictures: list[torch.Tensor]) -> bool:
    """Whether they run from 0 to 255, as a file's do. A processor's results stay within a few units of 0."""
    low, high = min(float(x.min()) for x in pictures), max(float(x.max()) for x in pictures)
    return pictures[0].dtype is torch.uint8 or (low >= 0 and _LEAST_RAW_PEAK <= high <= 255)


def _as_image(pixels: torch.Tensor) -> Any:
    pixels = pixels.movedim(0, -1) if len(pixels) in _CHANNELS and pixels.shape[-1] != 3 else pixels
    if pixels.shape[-1] not in _CHANNELS:
        raise fq.DataError(
            f"The pictures in the arrays have the shape {tuple(pixels.shape)}. Save them with 1, 3 or 4 channels, "
            "as (pictures, height, width, channels)."
        )
    array = pixels.float().round().byte().squeeze(-1).contiguous().numpy()
    return require("PIL.Image", "vision", "Reading pictures").fromarray(array).convert("RGB")


def _items(subject: Subject, samples: Sequence[Any], count: int) -> Iterator[Any]:
    """Pictures and sounds are decoded one at a time."""
    if subject.modality == "text":
        return iter(text.lines_of(samples, count, as_pairs=subject.class_name.endswith(_PAIR_READERS)))
    chosen = data.spread(samples, count)
    if subject.modality == "pictures":
        return (picture.load() for picture in chosen)
    counts = [min(_clip_count(subject, sound), count) for sound in chosen]
    return (
        _clip(subject, chosen[part], index * _clip_count(subject, chosen[part]) // counts[part])
        for part, index in data.spread_over(counts, count)
    )


def extractor_of(subject: Subject) -> Any:
    return getattr(subject.processor, "feature_extractor", subject.processor)


def clips_of(subject: Subject, sound: data.Sound) -> Iterator[np.ndarray]:
    """The sound in pieces that the model takes at once."""
    return (_clip(subject, sound, index) for index in range(_clip_count(subject, sound)))


def _clip_seconds(subject: Subject) -> float:
    extractor = extractor_of(subject)
    return float((getattr(extractor, "n_samples", None) or 0) / extractor.sampling_rate or _CLIP_SECONDS)


def _clip_count(subject: Subject, sound: data.Sound) -> int:
    return max(math.ceil(sound.seconds() / _clip_seconds(subject)), 1)


def _clip(subject: Subject, sound: data.Sound, index: int) -> np.ndarray:
    rate, seconds = extractor_of(subject).sampling_rate, _clip_seconds(subject)
    clip = sound.load(rate, index * seconds, seconds)[: round(seconds * rate)]
    return np.pad(clip, (0, max(int(_SHORTEST_CLIP_SECONDS * rate) - len(clip), 0)))


def process(subject: Subject, item: Any, seq_len: int = _LENGTH, **settings: Any) -> Batch:
    """One text, pair of texts, `PIL.Image` or wave as a batch."""
    processor = subject.processor
    if subject.modality == "text":
        settings = {"truncation": True, "max_length": subject.fitting_length(seq_len), **settings}
    elif subject.modality == "pictures":
        processor = getattr(processor, "image_processor", processor)
    else:
        processor = extractor_of(subject)
        settings = {"sampling_rate": processor.sampling_rate, **settings}
    try:
        with models.quietly():
            return subject.accepted(
                processor(*item if isinstance(item, tuple) else [item], return_tensors="pt", **settings)
            )
    except (ValueError, TypeError) as error:
        raise fq.DataError(f"The model's processor refuses a sample ({first_line(error)}).") from error


def example_for(subject: Subject, batches: Sequence[Batch] = ()) -> Batch | None:
    """A batch to trace with: the first one, or else noise. A language model needs none."""
    if subject.is_causal_lm:
        return None
    return hugging_face.with_decoder_ids(subject.outline, batches[0] if batches else noise_for(subject))


def noise_for(subject: Subject) -> Batch:
    generator = np.random.default_rng(0)
    if subject.modality == "text":
        return {"input_ids": hugging_face.sample_tokens(subject.outline, 1, 8, "cpu")}
    if subject.modality == "pictures":
        pixels = generator.integers(0, 256, (240, 320, 3), dtype=np.uint8)
        return process(subject, require("PIL.Image", "vision", "A picture model").fromarray(pixels))
    return process(
        subject, generator.normal(0, 0.1, 2 * extractor_of(subject).sampling_rate).astype(np.float32)
    )


def completed(original: Subject, batches: Sequence[Batch]) -> list[Batch]:
    """For an encoder-decoder model, the batches with what the float model answers as the decoder's input."""
    if original.is_causal_lm or not original.generates:
        return list(batches)
    return [
        batch
        if "decoder_input_ids" in batch
        else {**batch, "decoder_input_ids": _before_end(original, batch)}
        for batch in progress(batches, "Answering")
    ]


def _before_end(original: Subject, batch: Batch) -> torch.Tensor:
    return models.answer(original.model, batch)[:, :-1]  # the last token is never fed back


def calibrate_on_own_text(prepared: Any, subject: Subject, feed: Feed, device: str | None) -> None:
    """What `fq.convert` would do with no data, to the amounts that the options ask for."""
    if not workflow.writes_own_text(prepared):
        return
    count, length = feed.samples or WINDOWS, window_length(subject.config, feed.seq_len)
    options.note(f"No data was given, so the float model writes {count} windows of {length} tokens.")
    workflow.calibrate_on_own_text(prepared, count, length, device=device)


def own_text(original: Subject, feed: Feed, seed: int) -> list[Batch]:
    """Windows that a float language model writes itself."""
    count, length = feed.count("windows"), original.fitting_length(feed.length)
    options.note(f"No data was given, so the float model writes {count} windows of {length} tokens.")
    windows = written_by_model(original.model, original.tokenizer, count, length, seed)
    return [{"input_ids": ids} for ids in windows]
