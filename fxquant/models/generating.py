"""What transformers' generate() needs of a model, and the cache that a graph's steps pass on."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import Tensor
from transformers import DynamicCache, GenerationConfig, GenerationMixin
from transformers.utils import ModelOutput

from fxquant.compat import transformers_cache
from fxquant.compat.transformers_api import GenerationHooks, cache_name
from fxquant.errors import InputError
from fxquant.ir.program import Program
from fxquant.ir.signature import KV_AXIS, Signature, State, TensorType
from fxquant.models.module import ProgramModule

# These are for generate()'s own loop, which hands them on to the model all the same.
LOOP_ARGUMENTS = frozenset({"tokenizer", "assistant_tokenizer"})
_OWN_CACHE = "The graph keeps its own kind of cache. Leave cache_implementation unset."
_NO_HIDDEN_STATES = (
    "Draft layers read hidden states, which the graph does not return. So use_mtp takes a converted model of the "
    "float model's class, whose files had draft layers that transformers can run."
)
_NO_ROLLBACK = (
    "Assisted generation takes tokens back out of the cache, and this model's graph replaces part of its state at "
    "each step. Generate without an assistant or prompt lookup, or use QuantizationMode.eager_mode."
)


class GeneratingModule(ProgramModule, GenerationHooks, GenerationMixin):
    input_modalities = "text"
    base_model_prefix = ""
    hf_quantizer = None

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.generation_config = GenerationConfig.from_dict(dict(program.metadata.generation_config or {}))
        self.generation_config.cache_implementation = None

    @property
    def step_signature(self) -> Signature:
        """That of the graph which takes and returns the state."""
        return self.program.signature

    @functools.cached_property
    def _cache_writer(self) -> transformers_cache.CacheWriter:
        return transformers_cache.CacheWriter(self.step_signature.states)

    @property
    def takes_windows(self) -> bool:
        """Whether the graph takes a past that was cut to its window. Otherwise zeros stand for the dropped tokens."""
        return False

    @functools.cached_property
    def _replaces_state(self) -> bool:
        return any(state.axis is None for state in self.step_signature.states)

    @classmethod
    def can_generate(cls) -> bool:
        return True

    @classmethod
    def is_remote_code(cls) -> bool:
        return False

    def generate(self, *args: object, **kwargs: object) -> Tensor | ModelOutput:
        # The library acts on this one before it asks for a cache.
        if kwargs.get("cache_implementation") == "paged":
            raise InputError(_OWN_CACHE)
        return super().generate(*args, **kwargs)

    def prepare_inputs_for_generation(self, input_ids: Tensor, *args: object, **kwargs: object) -> object:
        kept = {name: value for name, value in kwargs.items() if name not in LOOP_ARGUMENTS}
        return super().prepare_inputs_for_generation(input_ids, *args, **kept)

    def prepare_cache(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, object], *, checks_drafts: bool
    ) -> None:
        if generation_config.cache_implementation not in (None, "dynamic"):
            raise InputError(_OWN_CACHE)
        if getattr(generation_config, "use_mtp", False):
            raise InputError(_NO_HIDDEN_STATES)
        if self._replaces_state and (checks_drafts or generation_config.is_assistant):
            raise InputError(_NO_ROLLBACK)
        if not self.step_signature.states:
            generation_config.use_cache = False
        if model_kwargs.get(cache_name()) is None and generation_config.use_cache is not False:
            is_recording = bool(generation_config.is_assistant)
            model_kwargs[cache_name()] = self._cache_writer.new_cache(is_recording=is_recording)

    def load_state(self, cache: DynamicCache | None, batch: int) -> tuple[list[Tensor], int]:
        """The step's past, and how many tokens it covers."""
        signature = self.step_signature
        if cache is not None and not (isinstance(cache, DynamicCache) and signature.states):
            raise InputError(
                f"The graph cannot use a {type(cache).__name__}. Pass none, or one that it returned."
            )
        if cache is not None and self._replaces_state and transformers_cache.is_recording(cache):
            raise InputError(_NO_ROLLBACK)
        if cache is None or not (length := transformers_cache.length_of(cache)):
            return signature.initial_state(batch, self.device), 0
        held, types = transformers_cache.contents(cache), signature.state_types(batch, length)
        past = [x for _, x in held]
        if [place for place, _ in held] != self._cache_writer.places or not all(
            map(_fits, past, signature.states, types)
        ):
            raise InputError(
                "This cache was filled by another model or batch. Pass one that this model returned."
            )
        return past if self.takes_windows else list(map(_padded, past, types)), length

    def store_state(self, cache: DynamicCache, present: Sequence[Tensor], length: int) -> None:
        """`present` covers `length` tokens."""
        self._cache_writer.write(cache, present, length)


def _fits(tensor: Tensor, state: State, whole: TensorType) -> bool:
    shape = list(whole.shape)
    if state.window and state.window - 1 <= tensor.shape[KV_AXIS] < shape[KV_AXIS]:
        shape[KV_AXIS] = tensor.shape[KV_AXIS]
    return list(tensor.shape) == shape and tensor.dtype is whole.dtype


def _padded(tensor: Tensor, whole: TensorType) -> Tensor:
    if tensor.shape == whole.shape:
        return tensor
    padded = tensor.new_zeros(whole.shape)
    padded[:, :, -tensor.shape[KV_AXIS] :] = tensor
    return padded
