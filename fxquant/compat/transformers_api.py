"""All that fxquant uses of transformers' internals. Importing this does not import transformers."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

# Older versions, and models with code of their own, use the second name.
CACHE_NAMES = ("cache", "past_key_values")


@functools.cache
def cache_name() -> str:
    """What the installed version calls the KV cache, in outputs and in generate()."""
    from transformers.modeling_outputs import CausalLMOutputWithPast

    fields = {field.name for field in dataclasses.fields(CausalLMOutputWithPast)}
    return next(name for name in CACHE_NAMES if name in fields)


def cache_argument(model: Any) -> str | None:
    """The name under which this model's `forward` takes a KV cache, if it does."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in CACHE_NAMES if name in parameters), None)


def cache_in(output: Any) -> Any:
    """The KV cache in a model's output, or None."""
    return getattr(output, cache_name(), None)


class Destination(NamedTuple):
    """Where the loader puts a checkpoint's tensor."""

    name: str
    is_converted: bool  # it is stacked, split or permuted on the way


def destinations(model: Any, keys: Iterable[str]) -> dict[str, Destination]:
    """By the checkpoint's names. The tensors that the model's class does not load are left out."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    conversions = get_model_conversion_mapping(model)
    renamings = [entry for entry in conversions if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, loading.WeightConverter)]
    state, found = model.state_dict(), {}
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name in state:
            found[key] = Destination(name, pattern is not None)
        elif key in state:
            found[key] = Destination(key, False)
    return found


def ignores_on_load(model: Any, key: str) -> bool:
    """Whether the class expects checkpoints to hold this tensor, and has no use for it."""
    patterns = [
        *(model._keys_to_ignore_on_load_unexpected or ()),
        r"rotary_emb\.inv_freq",
        r"\bposition_ids$",
    ]
    return any(re.search(pattern, key) for pattern in patterns)


def find_file(source: str, name: str) -> Path | None:
    """A file of a folder, or of a hub repository, which is downloaded."""
    from transformers.utils import cached_file

    found = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
    return None if found is None else Path(found)


def from_config(cls: Any, config: Any, dtype: torch.dtype) -> Any:
    return cls._from_config(config, dtype=dtype)


def generation_config_in_model_config(source: str) -> Any:
    """The settings that older checkpoints keep in config.json."""
    from transformers import GenerationConfig

    return GenerationConfig.from_pretrained(source, config_file_name="config.json", _from_model_config=True)
