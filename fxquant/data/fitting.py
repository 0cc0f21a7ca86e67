"""Ready batches, without what the model has no argument for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from fxquant.data import media
from fxquant.data.batches import Batch
from fxquant.data.traits import MAIN_INPUTS, Traits
from fxquant.errors import warn

LABELS = re.compile(r"labels?(_ids)?|targets?|y")
# What tokenizers and trainers write beside a model's inputs.
_BY_PRODUCTS = re.compile(r"(special_tokens|assistant|completion|loss)_masks?|offset_mapping")


def fitted(batch: Batch, traits: Traits, *, announces: bool = True) -> Batch:
    """Without the labels and other extras that the model has no argument for. What it could take stays as it is."""
    if isinstance(batch, Mapping):
        return _keywords(batch, traits, announces)
    if not isinstance(batch, (list, tuple)) or not batch:
        return batch
    first, required = batch[0], set(traits.required)
    if isinstance(first, Mapping) and (
        traits.is_transformers or (batch[1:] and required and required <= {*first})
    ):
        return _keywords(first, traits, announces)
    count = len(batch) if traits.takes_any_count else min(len(batch), len(traits.positional))
    if (
        traits.modality
        and count > max(len(required), 1)
        and _is_label(batch[count - 1], traits.positional[count - 1])
    ):
        count -= 1
    return batch if count == len(batch) else tuple(batch[:count])


def _is_label(value: Any, parameter: str) -> bool:
    """A model of text, images or sound takes no optional argument that has one value a sample, nor such a mask."""
    if not media.is_array(value):
        return isinstance(value, (str, list, tuple)) or (type(value) is int and parameter.endswith("mask"))
    is_binary = parameter.endswith("mask") and value.ndim == 2 and "float" not in str(value.dtype)
    is_per_sample = value.ndim <= 1 and "position" not in parameter
    return bool(is_per_sample or (is_binary and ((value < 0) | (value > 1)).any()))


def _keywords(batch: Mapping[str, Any], traits: Traits, announces: bool) -> Batch:
    named = batch.keys() & traits.parameters
    if traits.is_transformers:  # any other array may be read from its **kwargs, or is refused by its name
        kept = {
            key: value
            for key, value in batch.items()
            if key in {*named, "labels"} or not _is_extra(key, value)
        }
        if "input_ids" in kept or named or len(kept) != 1:
            return batch if len(kept) == len(batch) else kept
    elif len(traits.required) != 1 or named:
        if traits.takes_any_name or not named >= set(traits.required):
            return batch
        return _only(batch, named, announces)
    arrays = [key for key, value in batch.items() if not _is_extra(key, value) and media.is_array(value)]
    key = next((key for key in MAIN_INPUTS if key in batch), arrays[0] if len(arrays) == 1 else None)
    if traits.takes_mapping or (key is None and not traits.is_transformers):
        return (dict(batch),)
    if key is None or (traits.is_transformers and key.endswith(("_ids", "_values", "_features", "_embeds"))):
        return batch
    return tuple(_only(batch, {key}, announces).values())


def _is_extra(key: str, value: object) -> bool:
    if value is None or isinstance(value, bool):
        return False
    is_aside = LABELS.fullmatch(str(key)) or _BY_PRODUCTS.fullmatch(str(key))
    return bool(is_aside) or not media.is_array(value) or np.ndim(value) <= 1


def _only(batch: Mapping[str, Any], keys: set[str], announces: bool) -> Mapping[str, object]:
    unused = [
        key for key, x in batch.items() if key not in keys and media.is_array(x) and not _is_extra(key, x)
    ]
    if unused and announces:
        warn(f"The model has no input named {', '.join(map(repr, unused))}, so that is left out.")
    return batch if len(keys) == len(batch) else {key: value for key, value in batch.items() if key in keys}
