"""A model's batches, from texts, files, folders and hub data sets."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fxquant.data import files, text
from fxquant.data.arrays import Expected, array_batches, holds_arrays, named_batches
from fxquant.data.batches import Batch, peek
from fxquant.data.files import Source
from fxquant.data.preprocessing import Inputs, Preprocessor
from fxquant.data.reading import read_samples
from fxquant.data.samples import Image, Reading, Sample, Sound, check_count, spread, spread_over
from fxquant.errors import ConfigError, DataError, require, warn
from fxquant.libraries import library_of
from fxquant.models import hugging_face

if TYPE_CHECKING:
    import PIL.Image

Data = Source | Iterable[Source] | Iterable[text.Text] | Iterable[Batch]

# How many samples suit each kind of data: (to calibrate, to evaluate).
_COUNTS = {"windows": (32, 8), "text": (128, 64), "images": (32, 32), "sound": (16, 8), "arrays": (128, 64)}
_CHARACTERS_A_TOKEN = 16  # to read; real text has about four
_PIXELS, _CHANNELS, _LEAST_RAW_PEAK = "pixel_values", (1, 3, 4), 32


def usual_count(kind: str, *, held_out: bool) -> int:
    """`kind` is a modality, "windows" or "arrays"."""
    return _COUNTS[kind][held_out]


def as_batches(
    data: Data,
    preprocessor: Preprocessor,
    count: int | None = None,
    length: int | None = None,
    *,
    held_out: bool = False,
) -> Iterable[Batch]:
    """Ready batches as they are. Texts, chats and files give up to `count` samples of up to `length` tokens."""
    check_count("samples", count, 1)
    check_count("seq_len", length, 2)
    is_bare = isinstance(data, (str, os.PathLike))
    items: Iterable[Any] = [data] if isinstance(data, (str, os.PathLike)) else data
    first, items = (items[0], items) if isinstance(items, (list, tuple)) and items else peek(items)
    model = preprocessor.traits.model
    if (own := library_of(model).preprocess(model)) and (
        isinstance(first, str) or hasattr(first, "getpixel")
    ):
        return [batch for sample in spread(list(items), count) for batch in own(sample)]  # type: ignore[misc]
    if _is_source(first, may_be_text=preprocessor.traits.modality == "text" and not is_bare):
        if not preprocessor.traits.inputs:  # a plain module's have no names to fit arrays to
            return array_batches(items, samples=count or usual_count("arrays", held_out=held_out))
        return read_batches(list(items), preprocessor, count, length, Reading(held_out=held_out))
    if not text.is_text(first):
        if count is not None or length is not None:
            raise ConfigError("samples and seq_len are for texts and files. Ready batches are used whole.")
        return items
    if preprocessor.modality != "text":
        raise DataError(f"This model takes {preprocessor.modality}, not text. Pass their files, or batches.")
    batches = _processed(text.as_samples(items), preprocessor, count, length or text.LENGTH)
    return _counted(batches, preprocessor, count)


def _is_source(item: object, *, may_be_text: bool) -> bool:
    """Where one word may be a text, it takes a data file's suffix to make it a path."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    is_name = os.path.exists(item) or (item.isascii() and len(item.split()) == 1)
    return is_name and (not may_be_text or files.suffix_of(Path(item)) in files.KNOWN)


def read_batches(
    sources: Sequence[Source],
    preprocessor: Preprocessor,
    count: int | None = None,
    length: int | None = None,
    reading: Reading | None = None,
) -> list[Inputs]:
    """`count` samples of up to `length` tokens, from all over the sources. By default, as many as suit the model."""
    reading, length, is_arrays = reading or Reading(), length or text.LENGTH, holds_arrays(sources)
    if preprocessor.traits.is_causal_lm:
        kind = "windows"
    elif is_arrays:
        kind = "arrays"
    else:
        kind = preprocessor.modality
    most = count or usual_count(kind, held_out=reading.held_out)
    if is_arrays:
        return _from_arrays(sources, preprocessor, most, length)
    characters = _CHARACTERS_A_TOKEN * most * length if preprocessor.modality == "text" else 0
    reading = dataclasses.replace(reading, samples=most, characters=characters)
    samples = read_samples(sources, preprocessor.modality, reading)
    return _counted(_processed(samples, preprocessor, most, length), preprocessor, count)


def _counted(batches: list[Inputs], preprocessor: Preprocessor, asked: int | None) -> list[Inputs]:
    """A lack of windows has been reported already, with its cause."""
    if asked and len(batches) < asked and not preprocessor.traits.is_causal_lm:
        warn(f"The data has only {len(batches)} samples, not {asked}.")
    return batches


def tracing_example(preprocessor: Preprocessor, batches: Sequence[Inputs]) -> Inputs | None:
    """The first batch, or else noise. A language model needs none."""
    if preprocessor.traits.is_causal_lm:
        return None
    batch = batches[0] if batches else preprocessor.noise()
    return hugging_face.with_decoder_ids(preprocessor.traits.model, batch)


def _processed(
    samples: Sequence[Sample], preprocessor: Preprocessor, count: int | None, length: int
) -> list[Inputs]:
    """Images and sounds are decoded one at a time."""
    if preprocessor.modality == "images":
        images = [sample for sample in samples if isinstance(sample, Image)]
        return [preprocessor.image(image.load()) for image in spread(images, count)]
    if preprocessor.modality == "sound":
        return _clips([sample for sample in samples if isinstance(sample, Sound)], preprocessor, count)
    texts = [sample for sample in samples if not isinstance(sample, (Image, Sound))]
    if preprocessor.traits.is_causal_lm:
        windows = text.token_windows(
            texts, preprocessor.tokenizer, count, preprocessor.fitting_length(length)
        )
        return [{"input_ids": ids} for ids in windows]
    lines = text.lines_of(texts, count, as_pairs=preprocessor.traits.reads_pairs)
    return [preprocessor.text(line, length) for line in lines]


def _clips(sounds: Sequence[Sound], preprocessor: Preprocessor, count: int | None) -> list[Inputs]:
    """No sound counts for more than `count` clips, so that a very long one leaves room for the others."""
    sounds = spread(sounds, count)
    held = [preprocessor.clip_count(sound) for sound in sounds]
    offered = [min(clips, count or clips) for clips in held]
    return [
        preprocessor.clip(sounds[part], index * held[part] // offered[part])
        for part, index in spread_over(offered, count)
    ]


def _from_arrays(
    sources: Sequence[Source], preprocessor: Preprocessor, count: int, length: int
) -> list[Inputs]:
    traits = preprocessor.traits
    if traits.is_causal_lm:
        return named_batches(
            sources, traits.inputs, samples=count, length=preprocessor.fitting_length(length)
        )
    if traits.is_transformers and any(entry.name == _PIXELS for entry in traits.inputs):
        # Raw images have any size, and their channels first or last.
        loose = [Expected(_PIXELS, None, (None,) * 4) if e.name == _PIXELS else e for e in traits.inputs]
        batches = named_batches(sources, loose, samples=count)
        if all(_PIXELS in batch for batch in batches) and _are_raw([batch[_PIXELS] for batch in batches]):
            return [batch | preprocessor.image(_as_image(batch[_PIXELS][0])) for batch in batches]
    return named_batches(sources, traits.inputs, samples=count)


def _are_raw(images: list[Tensor]) -> bool:
    """Whether they run from 0 to 255, as a file's do. A processor's results stay within a few units of 0."""
    low, high = min(float(x.min()) for x in images), max(float(x.max()) for x in images)
    return images[0].dtype is torch.uint8 or (low >= 0 and _LEAST_RAW_PEAK <= high <= 255)


def _as_image(pixels: Tensor) -> PIL.Image.Image:
    pixels = pixels.movedim(0, -1) if len(pixels) in _CHANNELS and pixels.shape[-1] != 3 else pixels
    if pixels.shape[-1] not in _CHANNELS:
        raise DataError(
            f"The images in the arrays have the shape {tuple(pixels.shape)}. Save them with 1, 3 or 4 channels, "
            "as (images, height, width, channels)."
        )
    array = pixels.float().round().byte().squeeze(-1).contiguous().numpy()
    return require("PIL.Image", "vision", "Reading images").fromarray(array).convert("RGB")
