"""A model's batches, from whatever data the user has. Python and the command line both come this way."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from fxquant.compat.torch_api import tensors_in, tree_map_only
from fxquant.data import batching, containers, files, fitting, inputs, objects, records, text
from fxquant.data.amounts import MOST_CHARACTERS, Amount, Numbered, read_enough
from fxquant.data.arrays import Expected, array_batches, holds_arrays, named_batches
from fxquant.data.batches import Batch
from fxquant.data.files import Source
from fxquant.data.preprocessing import Inputs, Preprocessor
from fxquant.data.reading import read_samples
from fxquant.data.samples import Image, Modality, Prose, Reading, Sample, is_unscaled, size_of, spread
from fxquant.data.traits import Traits, within_context
from fxquant.errors import ConfigError, DataError
from fxquant.models import hugging_face
from fxquant.models.towers import has_media

# A text or a path, a data set or a DataLoader, or any iterable of samples, rows, paths or batches.
Data = Source | Iterable[object] | Dataset[object]

_LEAST_TEXTS_READ = 512
_PIXELS = "pixel_values"


def as_batches(data: Data, preprocessor: Preprocessor, amount: Amount) -> Iterable[Batch]:
    """The first item shows what the data is. Ready batches are passed on as they come, and all else gives a list."""
    traits, amount = (
        preprocessor.traits,
        dataclasses.replace(amount, is_data_set=containers.is_data_set(data)),
    )

    def form_of(item: object, is_sample: bool = False) -> inputs.Form:
        return inputs.form_of(item, traits, preprocessor.known_modality, is_sample=is_sample)

    first, items = containers.items_of(
        data,
        lambda batch: form_of(batch) == "batch",
        held_out=amount.held_out,
        decodes=bool(preprocessor.function),
    )
    if preprocessor.function and not traits.modality:
        preprocessor = dataclasses.replace(
            preprocessor, data_modality=_modality_of(first, is_bare=first is data)
        )
    form = form_of(first, isinstance(items, containers.DataSet))
    is_path = not amount.is_data_set and _is_path(first, items, preprocessor, is_bare=first is data)
    if _is_for_function(first, form, preprocessor, is_path=is_path):
        batches = _of_items(
            items, preprocessor, amount, lambda x: batching.applied(x, preprocessor, amount.length)
        )
    elif is_path:
        batches = _of_files(list(items), preprocessor, amount)
    elif form == "raw":  # one text stands for a file's content
        items = [Prose(records.clean(data).rstrip(), is_file=True)] if isinstance(data, str) else items
        batches = _of_samples(items, preprocessor, amount)
    elif form == "row":
        batches = _of_rows(items, preprocessor, amount)
    else:
        return _ready(first, items, traits, amount)
    return _checked(batches, traits)


def _ready(first: object, batches: Iterable[Any], traits: Traits, amount: Amount) -> Iterable[Batch]:
    if amount.count is not None or amount.length is not None:
        raise ConfigError("samples and seq_len are for texts and files. Ready batches are used whole.")
    if not isinstance(first, (Mapping, list, tuple)):
        return batches
    fitted = (fitting.fitted(batch, traits) for batch in batches)
    return list(fitted) if isinstance(batches, (list, tuple)) else fitted


def _modality_of(item: object, *, is_bare: bool) -> Modality | None:
    is_path = isinstance(item, os.PathLike) or (isinstance(item, str) and is_bare)
    if is_path and os.path.isdir(str(item)):
        return objects.modality_of(dict(enumerate(files.files_in(Path(str(item))))))
    return objects.modality_of(item)


def _is_path(item: object, items: Iterable[object], preprocessor: Preprocessor, *, is_bare: bool) -> bool:
    """A mistyped path must not pass for a text. Where one word may be a text, a path has a data file's suffix."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    is_name = os.path.exists(item) or (item.isascii() and len(item.split()) == 1)
    if preprocessor.known_modality != "text" or is_bare:
        return is_name or _has_data_suffix(item) or os.path.isdir(os.path.dirname(item))
    all_are_files = isinstance(items, (list, tuple)) and all(map(_has_data_suffix, items))
    return all_are_files or (is_name and _has_data_suffix(item))


def _has_data_suffix(item: object) -> bool:
    return isinstance(item, str) and "\n" not in item and files.suffix_of(Path(item)) in files.KNOWN


def _is_for_function(item: Any, form: inputs.Form, preprocessor: Preprocessor, *, is_path: bool) -> bool:
    """The user's function may be written for the data's items, such as rows, or for the text or picture in each."""
    if not preprocessor.function or (form != "raw" and preprocessor.traits.modality):
        return False
    if is_path and files.suffix_of(Path(item)) not in files.IMAGES | files.SOUNDS:
        return False
    try:
        batching.applied(item, preprocessor, None)
    except DataError:
        if form == "raw" and preprocessor.known_modality is None:  # there is no sample in it to try
            raise
        return False
    return True


def _of_items(
    items: Iterable[object],
    preprocessor: Preprocessor,
    amount: Amount,
    convert: Callable[[object], list[Batch]],
) -> Sequence[Batch]:
    """For items that each give their own batches."""
    held, count = amount.held(items, preprocessor.known_modality or "arrays", preprocessor.known_modality)

    def read(numbered: Numbered) -> list[Batch]:
        return [batch for _, item in numbered for batch in convert(item)]

    return amount.counted(
        spread(read_enough(held, count, read, lambda found: len(found) >= (count or 0)), count)
    )


def _of_rows(rows: Iterable[object], preprocessor: Preprocessor, amount: Amount) -> Sequence[Batch]:
    traits, modality, length = preprocessor.traits, preprocessor.known_modality, amount.length
    if traits.is_transformers:
        length = within_context(traits.config, length or sys.maxsize)
    return _of_items(
        rows, preprocessor, amount, lambda row: inputs.batches_of_row(row, traits, modality, length)
    )


def _of_samples(items: Iterable[object], preprocessor: Preprocessor, amount: Amount) -> Sequence[Batch]:
    traits, modality, kind = preprocessor.traits, preprocessor.modality, _kind(preprocessor)
    held, count = amount.held(items, kind, modality)

    def read(numbered: Numbered) -> list[Sample]:
        return objects.samples_in(numbered, modality, traits.media, reads_pairs=traits.reads_pairs)

    def is_enough(samples: list[Sample]) -> bool:
        texts = text.texts_among(samples)
        sizes = [size_of(x) / amount.characters if kind == "windows" else bool(size_of(x)) for x in texts]
        return len(samples) - len(texts) + sum(sizes) >= (count or 0)

    rows = count
    if modality == "text" and not (traits.media and isinstance(held, containers.DataSet)):
        # Few texts are all read, as a file's are, so that both give the same windows.
        rows = max(count, _LEAST_TEXTS_READ) if count and isinstance(held, containers.DataSet) else None
    samples = read_enough(held, rows, read, is_enough)
    if count is None and sum(map(size_of, text.texts_among(samples))) > MOST_CHARACTERS:
        count = amount.of_large(kind)
    return batching.batches_from(samples, preprocessor, count, amount)


def _of_files(sources: list[Any], preprocessor: Preprocessor, amount: Amount) -> Sequence[Batch]:
    reading = Reading(held_out=amount.held_out)
    if not holds_arrays(sources):
        samples = _read(sources, preprocessor, amount, reading)
        return batching.batches_from(samples, preprocessor, amount.of(_kind(preprocessor)), amount)
    if amount == Amount() and preprocessor.given is None:  # as ready batches
        return array_batches(sources)
    if not preprocessor.traits.inputs:  # a plain module's have no names to fit arrays to
        return array_batches(sources, samples=amount.of("arrays"))
    return read_batches(sources, preprocessor, amount.count, amount.length, reading)


def read_batches(
    sources: Sequence[Source],
    preprocessor: Preprocessor,
    count: int | None = None,
    length: int | None = None,
    reading: Reading | None = None,
) -> list[Inputs]:
    """For a transformers model: `count` samples of up to `length` tokens, from all over the sources."""
    reading = reading or Reading()
    amount = Amount(count, length, reading.held_out)
    if holds_arrays(sources):
        kind = "windows" if preprocessor.traits.is_causal_lm else "arrays"
        return _from_arrays(sources, preprocessor, amount.of(kind), amount.tokens)
    samples = _read(sources, preprocessor, amount, reading)
    return batching.processed(samples, preprocessor, amount.of(_kind(preprocessor)), amount)


def _read(
    sources: Sequence[Source], preprocessor: Preprocessor, amount: Amount, reading: Reading
) -> list[Sample]:
    count, modality = amount.of(_kind(preprocessor)), preprocessor.modality
    characters = count * amount.characters if modality == "text" else 0
    reading = dataclasses.replace(
        reading, samples=count, characters=characters, media=preprocessor.traits.media
    )
    return read_samples(sources, modality, reading)


def _kind(preprocessor: Preprocessor) -> str:
    return (
        "windows" if preprocessor.traits.is_causal_lm and not preprocessor.function else preprocessor.modality
    )


def _checked(batches: Sequence[Batch], traits: Traits) -> list[Batch]:
    """On the model's device."""
    if not batches:
        raise DataError("The data holds only empty samples. Pass some that have content.")
    if traits.is_transformers and traits.modality == "text":
        for batch in batches:
            if not has_media(batch):  # a picture's tokens may lie beyond the vocabulary
                _check_tokens(batch.get("input_ids") if isinstance(batch, Mapping) else batch[0], traits)
    device = hugging_face.device_of(traits.model)
    return tree_map_only(Tensor, lambda x: x if device.type == "meta" else x.to(device), list(batches))


def _check_tokens(ids: object, traits: Traits) -> None:
    size = getattr(traits.config.get_text_config(), "vocab_size", None)
    if size and isinstance(ids, Tensor) and ids.numel() and not 0 <= ids.min() <= ids.max() < size:
        raise DataError(
            f"The data has tokens from {int(ids.min())} to {int(ids.max())}, but the model has {size}. "
            "Use the model's own tokenizer."
        )


def media_example(batches: Sequence[Inputs]) -> Inputs | None:
    """Of the batches with pictures or sound, the smallest of those with the most inputs."""

    def rank(batch: Inputs) -> tuple[int, int]:
        return -len(batch), sum(x.numel() for x in tensors_in(dict(batch)))

    return min(filter(has_media, batches), key=rank, default=None)


def tracing_example(preprocessor: Preprocessor, batches: Sequence[Inputs]) -> Inputs | None:
    """The batch with the most inputs, or else noise. A language model needs one only for its pictures or sound."""
    if preprocessor.traits.is_causal_lm:
        return media_example(batches)
    batch = max(batches, key=len) if batches else preprocessor.noise()
    return hugging_face.with_decoder_ids(preprocessor.traits.model, batch)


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
        if all(_PIXELS in batch for batch in batches) and is_unscaled([batch[_PIXELS] for batch in batches]):
            return [
                batch | preprocessor.image(Image("in the arrays", batch[_PIXELS][0]).load())
                for batch in batches
            ]
    return named_batches(sources, traits.inputs, samples=count)
