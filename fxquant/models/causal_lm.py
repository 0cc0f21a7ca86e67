"""A causal language model's program, with the interface of transformers: generate(), config and labels."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache, GenerationConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

from fxquant.compat.transformers_api import CACHE_NAMES, cache_name
from fxquant.compat.transformers_cache import length_of
from fxquant.config.fields import JsonObject
from fxquant.errors import InputError
from fxquant.ir import guards
from fxquant.ir.program import Program
from fxquant.ir.signature import DecoderInputs, Input, decoder_sizes
from fxquant.ir.types import dtype_of
from fxquant.models import calls, habits, hugging_face, padding
from fxquant.models.generating import GeneratingModule
from fxquant.models.positions import default_positions

_TOKENS = ("input_ids", "attention_mask", "position_ids")
_ARGUMENTS = (*_TOKENS, "cache", "labels", "use_cache", "logits_to_keep")
_MEDIA = re.compile(r"pixel|image|video|audio|input_features|mm_encoder")
_OUTPUT_OPTIONS = {**hugging_face.OUTPUT_OPTIONS, "output_router_logits": False}
_FORGETS = "_fxquant_forgets"  # marks a cache that the float model would cut, and whose layers ours replace
_HABITS_OF_VERSION_1: JsonObject = {"loss": "shifted"}


def _by_the_models_order(
    forward: Callable[..., CausalLMOutputWithPast],
) -> Callable[..., CausalLMOutputWithPast]:
    """Positional arguments mean what they mean to the float model. generate() reads the wrapped signature."""

    @functools.wraps(forward)
    def named(self: CausalLMModule, *args: object, **kwargs: object) -> CausalLMOutputWithPast:
        order = self.program.signature.positional or _ARGUMENTS
        return forward(self, **calls.name_arguments(order, args, kwargs))

    return named


class CausalLMModule(GeneratingModule):
    main_input_name = "input_ids"

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.dtype = dtype_of(program.results[0])

    @_by_the_models_order
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: DynamicCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        return_dict: bool | None = None,
        **extras: object,
    ) -> CausalLMOutputWithPast | tuple[object, ...]:
        cache = extras.pop("past_key_values", None) if cache is None else cache
        self._refuse_extras(extras)
        if use_cache is None:
            use_cache = getattr(self.config, "use_cache", True)
        may_be_packed = (
            position_ids is not None and attention_mask is None and cache is None and not use_cache
        )
        if cache is None and use_cache and self.program.signature.states:
            cache = self._cache_writer.new_cache()
        inputs = self.bind(input_ids, attention_mask, position_ids, cache, logits_to_keep)
        step = DecoderInputs.of(inputs)
        if may_be_packed and self._keeps_apart(step.position_ids):
            logits = self._run_apart(step.input_ids, step.position_ids)[:, step.logits_to_keep]
        else:
            logits, *present = self.run_graph(inputs)
            del inputs  # a lowered cache grows in place only if nobody holds its past
            if cache is not None:
                self.store_state(cache, present, step.attention_mask.shape[1])
        loss = None if labels is None else habits.loss_as_the_model(self._habits, logits, labels)
        output = CausalLMOutputWithPast(loss=loss, logits=logits, **{cache_name(): cache})
        return (
            output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()
        )

    @property
    def _habits(self) -> JsonObject:
        return self.program.metadata.habits or _HABITS_OF_VERSION_1

    def restarts_between(self, cached: int, total: int) -> bool:
        """Whether generate() drops its cache on the way, as a model may where its RoPE switches."""
        length = self._habits.get("restart_length")
        return isinstance(length, int) and 0 < cached <= length < total

    def forgotten_tokens(self, cached: int) -> int:
        """How many the float model's generate() has dropped from its cache, where no mask of its own hides them."""
        window = self._habits.get("cache_window")
        return max(cached - window + 1, 0) if isinstance(window, int) else 0

    def prepare_cache(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, object], *, checks_drafts: bool
    ) -> None:
        given = model_kwargs.get(cache_name())
        super().prepare_cache(generation_config, model_kwargs, checks_drafts=checks_drafts)
        cache = model_kwargs.get(cache_name())
        if (
            "cache_window" in self._habits
            and isinstance(cache, DynamicCache)
            and (given is None or any(cache.is_sliding))
        ):
            setattr(cache, _FORGETS, True)

    def prepare_inputs_for_generation(self, input_ids: Tensor, *args: object, **kwargs: Any) -> object:
        if self._habits.get("adds_tokens"):
            raise InputError(
                "The model's generate() adds tokens of its own to each step, which the graph's does not."
            )
        cache = kwargs.get(cache_name())
        if hasattr(cache, _FORGETS) and (count := self.forgotten_tokens(length_of(cache))):
            mask = (
                torch.ones_like(input_ids)
                if kwargs.get("attention_mask") is None
                else kwargs["attention_mask"]
            )
            kwargs["attention_mask"] = functional.pad(mask[:, count:], (count, 0))
        if isinstance(cache, DynamicCache) and self.restarts_between(length_of(cache), input_ids.shape[1]):
            kwargs |= {cache_name(): None, "next_sequence_length": None}
        return super().prepare_inputs_for_generation(input_ids, *args, **kwargs)

    def _refuse_extras(self, extras: dict[str, object]) -> None:
        if not extras:
            return
        if media := [name for name, value in extras.items() if value is not None and _MEDIA.search(name)]:
            raise InputError(
                f"The graph holds only the model's path for text, so it cannot take {media[0]!r}. To "
                "calibrate on pictures or sound, give fq.prepare an example with one, or the whole processor."
            )
        idle = self._habits.get("idle_zeros", ())
        asked = {n: x for n, x in extras.items() if not (n in idle and isinstance(x, Tensor) and not x.any())}
        way_out = "Leave it out, or use QuantizationMode.eager_mode."
        calls.refuse_extras(asked, _OUTPUT_OPTIONS, _ARGUMENTS, way_out)

    def check_arguments(self, model_kwargs: dict[str, object]) -> None:
        self._refuse_extras(
            {name: value for name, value in model_kwargs.items() if name not in (*_ARGUMENTS, *CACHE_NAMES)}
        )

    def _keeps_apart(self, positions: Tensor) -> bool:
        """Whether the positions start anew within a row, and the model then sees texts packed together."""
        if bool((positions.diff() == 1).all()):
            return False
        if (packing := self._habits.get("packing")) is None:
            raise InputError(
                "These position_ids pack several texts into a row, and it is not known what the model makes of "
                "that. Give each text its own row, or pass an attention_mask if they should see each other."
            )
        return bool(packing == "apart")

    def _run_apart(self, ids: Tensor, positions: Tensor) -> Tensor:
        rows = []
        for row, places in zip(ids.split(1), positions.split(1), strict=True):
            starts = ((places[0].diff() != 1).nonzero()[:, 0] + 1).tolist()
            texts = zip(row.tensor_split(starts, 1), places.tensor_split(starts, 1), strict=True)
            rows.append(torch.cat([self.run_graph(self.bind(text, None, at))[0] for text, at in texts], 1))
        return torch.cat(rows)

    def bind(
        self,
        ids: object,
        mask: object = None,
        positions: object = None,
        cache: DynamicCache | None = None,
        keep: int | Tensor = 0,
    ) -> list[Tensor]:
        """The graph's inputs for one step."""
        signature = self.program.signature
        entries = DecoderInputs.of(signature.inputs)
        if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.numel() == 0:
            raise InputError("input_ids must be a non-empty integer tensor of shape (batch, length).")
        ids = calls.checked(entries.input_ids, ids, signature)
        batch, length = ids.shape
        past, cached = self.load_state(cache, batch)
        total = cached + length
        mask = ids.new_ones(batch, total) if mask is None else _whole(mask, "attention_mask")
        if mask.shape != (batch, total):
            raise InputError(
                f"attention_mask has the shape {tuple(mask.shape)}, but the cached and new tokens need "
                f"{(batch, total)}. The graph takes only a two-dimensional mask."
            )
        if positions is None:
            metadata = self.program.metadata
            padding_id = (metadata.hf_config or {}).get("pad_token_id")  # users change that of `self.config`
            positions = default_positions(metadata.position_rule, ids, mask, padding_id)
        elif (positions := _whole(positions, "position_ids")).shape not in ((batch, length), (1, length)):
            raise InputError(f"position_ids has the shape {tuple(positions.shape)}, not {(batch, length)}.")
        if not isinstance(keep, Tensor):
            keep = torch.arange(length, device=ids.device)[-operator.index(keep) :]
        keep = calls.checked(entries.logits_to_keep, keep, signature)
        if signature.guards:
            guards.enforce(signature.guards, decoder_sizes(batch, length, cached, len(keep)))
        return [ids, mask, positions.expand(batch, length), keep, *past]

    def unpadded_inputs(self, args: Sequence[object], kwargs: dict[str, Any]) -> padding.Unpadded:
        named = calls.name_arguments(_TOKENS, args, kwargs)
        unused = {"labels", "use_cache", "token_type_ids", "logits_to_keep"}
        self._refuse_extras({name: value for name, value in named.items() if name not in {*_TOKENS, *unused}})
        ids, mask, positions = map(named.get, _TOKENS)
        tensors = DecoderInputs.of(self.bind(ids, mask, positions))._asdict()
        names = [name for name in _TOKENS if name != "position_ids" or positions is not None]
        entries = [Input(name, torch.int64, ("batch", "length")) for name in names]
        given = {name for name, value in named.items() if value is not None}
        unpadded = padding.remove_padding(self.program, entries, [tensors[name] for name in names], given)
        return unpadded._replace(inputs=[self.bind(*part) for part in unpadded.inputs])


def _whole(tensor: object, name: str) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(tensor).__name__}.")
    if tensor.is_floating_point() and tensor.dim() == 2 and not torch.equal(tensor.long().to(tensor), tensor):
        raise InputError(f"{name} must hold whole numbers.")
    return tensor.long()
