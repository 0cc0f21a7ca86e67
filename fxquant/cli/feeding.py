"""The options that choose data, and that data as a model's batches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import click
import numpy as np
import torch

import fxquant as fq
from fxquant import data
from fxquant.api.own_text import written_by_model
from fxquant.calibration.progress import progress
from fxquant.capture import hugging_face
from fxquant.cli import models, options, text
from fxquant.cli.models import Subject
from fxquant.cli.options import with_options
from fxquant.errors import first_line, require, warn

Batch = dict[str, Any]

SOURCES_HELP = "Text, a table, chats, pictures, sound, .npy/.npz, a folder of these, or a hub data set."
# How many samples are used unless --samples says: (to calibrate, to evaluate).
_COUNTS = {"windows": (32, 8), "text": (128, 64), "pictures": (32, 32), "sound": (16, 8), "arrays": (128, 64)}
_CLIP_SECONDS = 30
_SHORTEST_CLIP_SECONDS = 0.1
_OPTIONS = (
    click.option(
        "--samples",
        type=click.IntRange(1),
        help="How many windows, texts, pictures or clips to use.  [default: what suits the model]",
    ),
    click.option("--seq-len", default=512, type=click.IntRange(2), help="The most tokens in a sample."),
    click.option("--column", multiple=True, help="The table's column to read. Several are joined."),
    click.option("--split", help="The hub data set's split.  [default: train, or for eval validation]"),
    click.option("--encoding", help="Of text that is not Unicode, such as gbk."),
)


@dataclass(frozen=True)
class Feed:
    """What the data options said."""

    sources: tuple[str, ...] = ()
    samples: int | None = None
    seq_len: int = 512
    reading: data.Reading = field(default_factory=data.Reading)

    def count(self, of: str) -> int:
        return self.samples or _COUNTS[of][self.reading.held_out]


def feed_options(*flags: str, held_out: bool = False) -> Callable[[Any], Any]:
    """Adds the data options, with `flags` for the sources. The command gets them all as `feed`."""

    def decorate(command: Any) -> Any:
        @functools.wraps(command)
        def run(
            sources: tuple[str, ...],
            samples: int | None,
            seq_len: int,
            column: tuple[str, ...],
            split: str | None,
            encoding: str | None,
            **values: Any,
        ) -> None:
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
        count = feed.count("windows" if subject.is_causal_lm else "arrays")
        batches: list[Any] = data.array_batches(feed.sources, subject.inputs, samples=count)
        return (
            [_cut(batch, subject.fitting_length(feed.seq_len)) for batch in batches]
            if subject.is_causal_lm
            else batches
        )
    samples = data.read_samples(feed.sources, subject.modality, feed.reading)
    if subject.is_causal_lm:
        length = subject.fitting_length(feed.seq_len)
        return [
            {"input_ids": ids}
            for ids in text.windows_from(samples, subject.tokenizer, feed.count("windows"), length)
        ]
    count, items = feed.count(subject.modality), _items(subject, samples, feed.count(subject.modality))
    if feed.samples and len(items) < count:
        options.note(f"The data has only {len(items)} samples, not {count}.")
    return [process(subject, item, feed.seq_len) for item in items]


def _cut(batch: Batch, length: int) -> Batch:
    if batch["input_ids"].shape[1] > length:
        warn(f"Rows of {batch['input_ids'].shape[1]} tokens are cut to {length}; see --seq-len.")
    return {name: tensor[:, :length] for name, tensor in batch.items()}


def _items(subject: Subject, samples: Sequence[Any], count: int) -> list[Any]:
    if subject.modality == "text":
        return data.spread(text.lines_of(samples), count)
    chosen = data.spread(samples, count)
    if subject.modality == "pictures":
        return [picture.load() for picture in chosen]
    clips = [clip for sound in chosen for clip in data.spread(clips_of(subject, sound), count)]
    return data.spread(clips, count)


def extractor_of(subject: Subject) -> Any:
    return getattr(subject.processor, "feature_extractor", subject.processor)


def clips_of(subject: Subject, sound: data.Sound) -> list[np.ndarray]:
    """The sound in pieces that the model takes at once."""
    extractor = extractor_of(subject)
    wave, rate = sound.load(extractor.sampling_rate), extractor.sampling_rate
    size = getattr(extractor, "n_samples", None) or _CLIP_SECONDS * rate
    clips = [wave[start : start + size] for start in range(0, len(wave), size)]
    least = int(_SHORTEST_CLIP_SECONDS * rate)
    return [np.pad(clip, (0, max(least - len(clip), 0))) for clip in clips]


def process(subject: Subject, item: Any, seq_len: int = 512, **settings: Any) -> Batch:
    """One text, `PIL.Image` or wave as a batch."""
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
            return subject.accepted(processor(item, return_tensors="pt", **settings))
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


def own_text(original: Subject, feed: Feed, seed: int) -> list[Batch]:
    """Windows that a float language model writes itself."""
    count, length = feed.count("windows"), original.fitting_length(feed.seq_len)
    options.note(f"No data was given, so the float model writes {count} windows of {length} tokens.")
    windows = written_by_model(original.model, original.tokenizer, count, length, seed)
    return [{"input_ids": ids} for ids in windows]
