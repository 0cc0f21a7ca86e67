"""From samples to batches: through a processor of transformers, a library's own way, or the user's function."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fxquant.data import fitting, inputs, text
from fxquant.data.amounts import Amount
from fxquant.data.batches import Batch
from fxquant.data.preprocessing import Inputs, Preprocessor
from fxquant.data.samples import Chat, Image, Sample, Sound, spread, spread_over
from fxquant.errors import DataError, first_line


def batches_from(
    samples: Sequence[Sample], preprocessor: Preprocessor, count: int | None, amount: Amount
) -> Sequence[Batch]:
    """`count` of them, or all. Images and sounds are decoded one at a time."""
    traits, own = preprocessor.traits, preprocessor.library_function
    if not (own or preprocessor.function):
        batches = processed(samples, preprocessor, count, amount)
        return (
            batches
            if traits.is_transformers
            else [fitting.fitted(x, traits, announces=False) for x in batches]
        )
    chosen: list[object] = [*spread(samples, count)]
    if preprocessor.modality == "text":
        chosen = [*text.lines_of(text.texts_among(samples), count, as_pairs=traits.reads_pairs)]
    made: list[Batch] = []
    for sample in map(_loaded, amount.counted(chosen)):
        made += own(sample) if own else applied(sample, preprocessor, amount.length)  # type: ignore[arg-type]
    return made


def _loaded(sample: object) -> object:
    if isinstance(sample, Sound):
        return sample.load(None)
    return sample.load() if isinstance(sample, Image) else sample


def applied(item: object, preprocessor: Preprocessor, length: int | None) -> list[Batch]:
    """The batches that the user's function makes of it."""
    assert preprocessor.function is not None
    try:
        result = preprocessor.function(item)
    except Exception as error:
        raise DataError(
            f"The processor fails on a {type(item).__name__} ({type(error).__name__}: {first_line(error)})."
        ) from error
    return inputs.batches_of_row(result, preprocessor.traits, preprocessor.known_modality, length)


def processed(
    samples: Sequence[Sample], preprocessor: Preprocessor, count: int | None, amount: Amount
) -> list[Inputs]:
    """Through a processor of transformers."""
    if preprocessor.modality == "images":
        images = [sample for sample in samples if isinstance(sample, Image)]
        return amount.counted([preprocessor.image(image.load()) for image in spread(images, count)])
    if preprocessor.modality == "sound":
        return amount.counted(_clips([x for x in samples if isinstance(x, Sound)], preprocessor, count))
    texts, chats = text.texts_among(samples), [x for x in samples if isinstance(x, Chat) and x.has_media]
    if chats and texts and count:  # each kind gets its share, and at least one
        chats = spread(chats, max(min(math.ceil(count * len(chats) / len(samples)), count - 1), 1))
    batches = [preprocessor.chat(chat, amount.tokens) for chat in spread(chats, count)]
    count = count and count - len(batches)
    if not texts or count == 0:
        return amount.counted(batches)
    if preprocessor.traits.is_causal_lm:  # a lack of windows is reported with its cause
        length = preprocessor.fitting_length(amount.tokens)
        return batches + [
            {"input_ids": x} for x in text.token_windows(texts, preprocessor.tokenizer, count, length)
        ]
    lines = text.lines_of(texts, count, as_pairs=preprocessor.traits.reads_pairs)
    return amount.counted(batches + [preprocessor.text(line, amount.tokens) for line in lines])


def _clips(sounds: Sequence[Sound], preprocessor: Preprocessor, count: int | None) -> list[Inputs]:
    """No sound counts for more than `count` clips, so that a very long one leaves room for the others."""
    sounds = spread(sounds, count)
    held = [preprocessor.clip_count(sound) for sound in sounds]
    offered = [min(clips, count or clips) for clips in held]
    return [
        preprocessor.clip(sounds[part], index * held[part] // offered[part])
        for part, index in spread_over(offered, count)
    ]
