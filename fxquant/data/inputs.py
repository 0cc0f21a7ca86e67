"""Items that hold a model's own inputs: telling them from raw samples, and making batches of rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from fxquant.compat.torch_api import tree_leaves
from fxquant.data import columns, media
from fxquant.data.batches import Batch
from fxquant.data.fitting import LABELS, fitted
from fxquant.data.objects import is_chat
from fxquant.data.samples import CHANNELS, Image, Modality, Sound, is_unscaled
from fxquant.data.traits import MAIN_INPUTS, Traits
from fxquant.errors import DataError
from fxquant.models.towers import has_media

# A row has the inputs for one sample, or has them as lists. A raw item needs a processor.
Form = Literal["batch", "row", "raw"]
_LAYERS = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def form_of(item: object, traits: Traits, modality: Modality | None, *, is_sample: bool) -> Form:
    """With `is_sample`, it comes from where single samples are usual, so even a plain module's may lack its axis."""
    if media.is_recording(item) and (modality == "sound" or "audio" in traits.media):
        return "raw"
    if modality is None and dataclasses.is_dataclass(item) and holds_arrays(item):
        return "batch"
    name, lead = _lead(item, traits, modality)
    # A plain module may take any value among its arguments, such as a string or a list of sizes.
    if modality is None and not media.is_array(lead) and isinstance(item, (Mapping, list, tuple)):
        has_texts = isinstance(lead, str) and isinstance(item, Sequence) and item[0] is not lead
        if holds_arrays(item) and not (has_texts or media.is_picture(lead)):
            return "batch"
    if not _is_numeric(lead):
        return "raw"
    if _is_ragged(lead):
        return "row"
    x = _tensor(lead) if isinstance(lead, list) else lead
    if name not in MAIN_INPUTS and _is_raw(x, traits, modality):
        return "raw"
    may_lack_axis = is_sample or traits.modality is not None
    return "row" if x is not lead or (may_lack_axis and _lacks_axis(name, x, traits)) else "batch"


def holds_arrays(item: object) -> bool:
    """torch's trees do not look into a tokenizer's result or a record."""
    if isinstance(item, (Mapping, list, tuple)):
        return any(map(holds_arrays, item.values() if isinstance(item, Mapping) else item))
    if dataclasses.is_dataclass(item) and not isinstance(item, (Image, Sound)):
        return holds_arrays(vars(item))
    return any(map(media.is_array, tree_leaves(item)))


def _lead(item: Any, traits: Traits, modality: Modality | None) -> tuple[str | None, Any]:
    """The value that shows what an item is, with its key."""
    if isinstance(item, Mapping) and item:
        usual = columns.usual_names(modality) if modality else ()
        keys = [key for key in item if not LABELS.fullmatch(str(key))]
        choices = (
            *(key for key in MAIN_INPUTS if key in item and item[key] is not None),
            *(key for key in keys if key in traits.parameters and _is_numeric(item[key])),
            *(key for key in keys if columns.folded(key) in usual or media.is_column(key, traits.media)),
            *(key for key in keys if _is_numeric(item[key]) and _rank(item[key])),
        )
        return (choices[0], item[choices[0]]) if choices else (None, None)
    if isinstance(item, (list, tuple)) and item and not _is_numeric(item) and not is_chat(item):
        return _lead(item[0], traits, modality)
    return None, item


def _rank(value: Any) -> int:
    return 1 if isinstance(value, list) else value.ndim


def _is_numeric(value: object) -> bool:
    """Whether it is an array, or numbers in lists."""
    if not isinstance(value, list):
        return media.is_array(value)
    while isinstance(value, list) and value and isinstance(value[0], list):
        value = value[0]
    return all(isinstance(number, (int, float)) for number in value)


def _is_ragged(value: object) -> bool:
    return isinstance(value, list) and len({len(row) for row in value if isinstance(row, list)}) > 1


def _tensor(value: object) -> Tensor:
    try:
        return torch.tensor(value) if isinstance(value, (list, np.ndarray)) else torch.as_tensor(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(
            f"{repr(value)[:60]} is no array of numbers. Pad its rows, or pass them apart."
        ) from error


def _is_raw(x: Tensor | np.ndarray, traits: Traits, modality: Modality | None) -> bool:
    """Pixels or a wave as files hold them, which the model itself would refuse or misread."""
    kind = str(x.dtype).removeprefix("torch.")
    if modality == "sound" or ("audio" in traits.media and "float" in kind and x.ndim == 1):
        takes_waves = traits.main_input != "input_features"
        return x.ndim == 1 or (x.ndim == 2 and (x.shape[1] <= 2 or (x.shape[0] <= 2 and not takes_waves)))
    if x.ndim not in (3, 4):
        return modality == "images" and x.ndim == 2
    if modality != "images" and "image" not in traits.media:
        return False
    has_channels_last = x.shape[-1] in CHANNELS and x.shape[-3] not in CHANNELS
    return kind == "uint8" or has_channels_last or (modality == "images" and x.ndim == 3 and is_unscaled([x]))


def _lacks_axis(name: str | None, x: Tensor | np.ndarray, traits: Traits) -> bool:
    """By the graph's signature, by transformers' names, or else by what the model's first layer takes."""
    model, name = traits.model, name if name in traits.parameters else traits.main_input
    if traits.graph is not None and not traits.is_causal_lm:
        ranks = {entry.name: len(entry.dims) for entry in traits.graph.signature.inputs}
        return x.ndim + 1 == ranks.get(name or "", next(iter(ranks.values())))
    if x.ndim <= 1:
        return True
    if traits.is_transformers and name != "pixel_values":
        return name == "input_features" and x.ndim == 2
    layer = next((module for module in model.modules() if isinstance(module, _LAYERS)), None)
    if isinstance(layer, nn.Linear):  # an image that the model flattens or cuts into patches
        is_flat = x.shape[-1] == layer.in_features
        return not is_flat and (x.ndim == 3 or np.prod(x.shape) == layer.in_features)
    if isinstance(layer, nn.Embedding) or layer is None or traits.modality == "text":
        return traits.modality == "images" and x.ndim == 3
    return x.ndim == len(layer.kernel_size) + 1


def batches_of_row(
    row: Any, traits: Traits, modality: Modality | None, length: int | None = None
) -> list[Batch]:
    """The batches of a row, or of what a user's function returned. Texts are cut to `length` tokens."""
    name, lead = _lead(row, traits, modality)
    if _is_ragged(lead) and isinstance(row, Mapping):  # texts that were tokenized together, and not padded
        texts = {key: cells for key, cells in row.items() if _is_ragged(cells)}
        rows = [dict(zip(texts, cells, strict=True)) for cells in zip(*texts.values(), strict=True)]
        return [batch for one in rows for batch in batches_of_row(one, traits, modality, length)]
    if not _is_numeric(lead):
        if holds_arrays(row):
            return [fitted(row, traits, announces=False)]
        raise DataError(
            f"{repr(row)[:60]} holds none of the model's inputs. Give tensors, or lists of numbers."
        )
    ids = _tensor(lead)
    if not ids.numel():
        return []
    lacks_axis = _lacks_axis(name, ids, traits)
    is_mixed = bool(traits.media) and has_media(row)

    def tensor(value: object) -> object:
        if not (_is_numeric(value) or (lacks_axis and type(value) in (int, float))) or _is_ragged(value):
            return value
        x = _tensor(value)
        if modality == "text" and x.shape == ids.shape and not is_mixed:
            x = x[..., :length]
        if lacks_axis and not (is_mixed and x.dim() % 2 == 0):  # a chat's pictures have an axis of their own
            x = x[None]
        if x.is_floating_point():
            return x.to(traits.float_dtype)
        return x.long() if modality == "text" and x.dtype is not torch.bool else x

    batch: Batch
    if isinstance(row, Mapping):
        keeps_labels = traits.is_seq2seq or not traits.is_transformers
        batch = {key: tensor(value) for key, value in row.items() if key != "labels" or keeps_labels}
    elif isinstance(row, Sequence) and row is not lead:
        if isinstance(row[0], Mapping) and not traits.takes_mapping:
            return batches_of_row(row[0], traits, modality, length)
        batch = tuple(map(tensor, row))
    else:
        batch = (tensor(row),)
    return [fitted(batch, traits, announces=False)]
