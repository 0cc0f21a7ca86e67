"""What transformers' generate() needs of a model, and the cache that a graph's steps pass on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, GenerationMixin
from transformers.cache_utils import DynamicLayer

from fxquant.compat.transformers_api import GenerationHooks, cache_name
from fxquant.errors import InputError
from fxquant.ir.program import Program
from fxquant.ir.signature import Input
from fxquant.models.module import ProgramModule

# These are for generate()'s own loop, which hands them on to the model all the same.
LOOP_ARGUMENTS = frozenset({"tokenizer", "assistant_tokenizer"})
_OWN_CACHE = "The graph keeps its own kind of cache. Leave cache_implementation unset."


class GeneratingModule(ProgramModule, GenerationHooks, GenerationMixin):
    input_modalities = "text"
    base_model_prefix = ""
    hf_quantizer = None

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.generation_config = GenerationConfig.from_dict(dict(program.metadata.generation_config or {}))
        self.generation_config.cache_implementation = None

    @property
    def cache_inputs(self) -> Sequence[Input]:
        """The past keys and values of each layer in turn, as [batch, heads, tokens, size]."""
        raise NotImplementedError

    @classmethod
    def can_generate(cls) -> bool:
        return True

    @classmethod
    def is_remote_code(cls) -> bool:
        return False

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        if (
            kwargs.get("cache_implementation") == "paged"
        ):  # which the library acts on before it asks for a cache
            raise InputError(_OWN_CACHE)
        return super().generate(*args, **kwargs)

    def prepare_inputs_for_generation(self, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        kept = {name: value for name, value in kwargs.items() if name not in LOOP_ARGUMENTS}
        return super().prepare_inputs_for_generation(input_ids, *args, **kept)

    def new_cache(self) -> Any:
        """Plain layers only: the graph applies any sliding window itself, through the mask."""
        return DynamicCache()

    def prepare_cache(self, generation_config: Any, model_kwargs: dict[str, Any]) -> None:
        if generation_config.cache_implementation not in (None, "dynamic"):
            raise InputError(_OWN_CACHE)
        if not self.cache_inputs:
            generation_config.use_cache = False
        if model_kwargs.get(cache_name()) is None and generation_config.use_cache is not False:
            model_kwargs[cache_name()] = self.new_cache()

    def load_cache(self, cache: Any, batch: int) -> list[Tensor]:
        if cache is not None and not (isinstance(cache, DynamicCache) and self.cache_inputs):
            raise InputError(
                f"The graph cannot use a {type(cache).__name__}. Pass none, or one that it returned."
            )
        if cache is None or cache.get_seq_length() == 0:
            return [self._empty(entry, batch) for entry in self.cache_inputs]
        past = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
        expected = [(batch, e.dims[1], cache.get_seq_length(), e.dims[3], e.dtype) for e in self.cache_inputs]
        if [(*tensor.shape, tensor.dtype) for tensor in past] != expected:
            raise InputError(
                "This cache was filled by another model or batch. Pass one that this model returned."
            )
        return past

    def store_cache(self, cache: Any, present: Sequence[Tensor]) -> None:
        if len(cache.layers) * 2 != len(present) or any(
            type(layer) is not DynamicLayer for layer in cache.layers
        ):
            cache.layers = [DynamicLayer() for _ in present[::2]]
        for layer, keys, values in zip(cache.layers, present[::2], present[1::2], strict=True):
            if not layer.is_initialized:
                layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values

    def _empty(self, entry: Input, batch: int) -> Tensor:
        return torch.empty((batch, entry.dims[1], 0, entry.dims[3]), dtype=entry.dtype, device=self.device)  # type: ignore[arg-type]
