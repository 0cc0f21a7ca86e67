"""All that fxquant uses of transformers' internals. Importing this does not import transformers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from transformers import Cache, GenerationConfig, PreTrainedConfig, PreTrainedModel
    from transformers.utils import ModelOutput

# Older versions, and models with code of their own, use the second name.
CACHE_NAMES = ("cache", "past_key_values")
_STATE_SPACE_CACHE = "cache_params"  # in older versions, for a model with no attention


@functools.cache
def cache_name() -> str:
    """What the installed version calls the KV cache, in outputs and in generate()."""
    from transformers.modeling_outputs import CausalLMOutputWithPast

    fields = {field.name for field in dataclasses.fields(CausalLMOutputWithPast)}
    return next(name for name in CACHE_NAMES if name in fields)


def cache_argument(model: nn.Module) -> str | None:
    """The name under which this model's `forward` takes a KV cache, if it does."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in (*CACHE_NAMES, _STATE_SPACE_CACHE) if name in parameters), None)


def cache_in(output: ModelOutput) -> Cache | None:
    """The KV cache in a model's output, or None."""
    return getattr(output, cache_name(), None)


def config_from(cls: type[PreTrainedConfig], fields: dict[str, Any]) -> PreTrainedConfig:
    """`fields` are as config.json has them, with a tag for each infinity. The config gets a copy."""
    return cls.from_dict(cls._decode_special_floats(fields))


class Destination(NamedTuple):
    """Where the loader puts a checkpoint's tensor."""

    name: str
    is_converted: bool  # it is stacked, split or permuted on the way


def destinations(model: PreTrainedModel, keys: Iterable[str]) -> dict[str, Destination]:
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


def ignores_on_load(model: PreTrainedModel, key: str) -> bool:
    """Whether the class expects checkpoints to hold this tensor, and has no use for it."""
    patterns = [
        *(model._keys_to_ignore_on_load_unexpected or ()),
        r"rotary_emb\.inv_freq",
        r"\bposition_ids$",
    ]
    return any(re.search(pattern, key) for pattern in patterns)


def find_file(source: str, name: str, revision: str | None = None) -> Path | None:
    """A file of a folder, or of a hub repository, which is downloaded."""
    from transformers.utils import cached_file

    found = cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    return None if found is None else Path(found)


def from_config(cls: type[PreTrainedModel], config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    return cls._from_config(config, dtype=dtype)


def generation_config_in_model_config(source: str, revision: str | None = None) -> GenerationConfig:
    """The settings that older checkpoints keep in config.json."""
    from transformers import GenerationConfig

    return GenerationConfig.from_pretrained(
        source, revision=revision or "main", config_file_name="config.json", _from_model_config=True
    )


def checkpoint_names(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undoes what the loader does to a checkpoint: it renames some tensors, and stacks experts."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, tensors))


def read_weights(file: Path) -> dict[str, Tensor]:
    """Those of a PyTorch file, with no code run."""
    from transformers.modeling_utils import load_state_dict

    return load_state_dict(str(file))


def attention_kind(model: PreTrainedModel) -> str:
    return model.config._attn_implementation


def takes_dynamic_cache(model: PreTrainedModel) -> bool:
    return model._supports_default_dynamic_cache()


def is_callers_cache(cache: Cache) -> bool:
    return getattr(cache, "_is_user_defined", False)


def dropped_mask_length(config: GenerationConfig) -> int | None:
    """Some versions drop an attention mask that is all ones, and keep only its length."""
    return getattr(config, "_mask_length", None)


def pad_token(generation_config: GenerationConfig) -> int:
    """As generate() has settled it."""
    return int(generation_config._pad_token_tensor)


class GenerationHooks:
    """The private methods of `GenerationMixin` that fxquant overrides, under names of its own. List it first."""

    _is_stateful = False

    def prepare_cache(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, object], *, checks_drafts: bool
    ) -> None:
        """`checks_drafts` is set in assisted generation, which crops the cache after each wrong draft."""
        raise NotImplementedError

    def check_arguments(self, model_kwargs: dict[str, object]) -> None:
        raise NotImplementedError

    def with_encoder_outputs(self, inputs: Tensor, model_kwargs: dict[str, object]) -> dict[str, object]:
        raise NotImplementedError

    def decode_tokens(self, usual_loop: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        """Greedy or sampled decoding."""
        return usual_loop(*args, **kwargs)

    def _prepare_cache_for_generation(
        self, config: GenerationConfig, model_kwargs: dict[str, object], mode: str, *_: object
    ) -> None:
        cache: Cache | None = model_kwargs.get(cache_name())
        if cache is not None:
            cache._is_user_defined = True
        self.prepare_cache(config, model_kwargs, checks_drafts=mode == "assisted_generation")

    def _validate_model_kwargs(self, model_kwargs: dict[str, object]) -> None:
        self.check_arguments(model_kwargs)

    def _prepare_text_encoder_decoder_kwargs_for_generation(
        self, inputs_tensor: Tensor, model_kwargs: dict[str, object], *_: object, **__: object
    ) -> dict[str, object]:
        return self.with_encoder_outputs(inputs_tensor, model_kwargs)

    # Its name in older versions.
    _prepare_encoder_decoder_kwargs_for_generation = _prepare_text_encoder_decoder_kwargs_for_generation

    def _sample(self, *args: object, **kwargs: object) -> object:
        return self.decode_tokens(super()._sample, *args, **kwargs)  # type: ignore[misc]

    def _optimize_model_for_decode(self) -> contextlib.AbstractContextManager[None]:
        """Some versions swap a model's experts' code here."""
        return contextlib.nullcontext()
