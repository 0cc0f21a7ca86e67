"""An encoder-decoder model's program, with the interface of transformers: generate(), config and labels."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import re
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, fx, nn
from transformers import DynamicCache, GenerationMixin
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput
from transformers.utils import ModelOutput

from fxquant.compat.transformers_api import CACHE_NAMES, cache_name
from fxquant.errors import InputError, warn
from fxquant.ir import guards
from fxquant.ir.program import Program
from fxquant.ir.signature import Signature
from fxquant.ir.types import SAMPLES, dtype_of
from fxquant.models import calls, habits, padding
from fxquant.models.generating import GeneratingModule
from fxquant.models.module import ProgramModule
from fxquant.models.stages import IDS, MASK, Stages, split

_MIXIN = re.compile(r"(transformers\.models\.\w+\.generation_\w+)\.(\w+)", re.ASCII)
_STEP_ARGUMENTS = ("encoder_outputs", *CACHE_NAMES, "use_cache", "labels", "return_dict")
# How many tokens the decoder writes for a calibration batch that brings none.
_CALIBRATION_TOKENS = 32


class StagedModel(nn.Module):
    """Runs the stages of a program. Called, it gives the whole program's outputs."""

    def __init__(self, stages: Stages, signature: Signature) -> None:
        super().__init__()
        self.encoder, self.step = ProgramModule(stages.encoder), ProgramModule(stages.step)
        self.results, self.memory_size = stages.results, stages.memory_size
        self.why_no_cache, self.signature = stages.why_no_cache, signature

    def enforce(self, sizes: dict[str, int]) -> None:
        """The guards on those dimensions that are known by now."""
        known = (g for g in self.signature.guards if sizes.keys() >= set(guards.dimensions(g.condition)))
        guards.enforce(known, sizes)

    def encode(self, named: Mapping[str, object]) -> tuple[Sequence[Tensor], dict[str, int]]:
        """The memory, then the model's other results; and the sizes of the inputs."""
        signature, inputs = self.encoder.program.signature, []
        for entry in signature.inputs:
            value = named.get(entry.name)
            if value is None and entry.default and isinstance(like := named.get(entry.default[1]), Tensor):
                value = torch.full_like(like, entry.default[0], dtype=entry.dtype)
            if not isinstance(value, Tensor):
                raise InputError(
                    f"The argument {entry.name!r} is missing, or no tensor. The encoder needs it."
                )
            inputs.append(calls.checked(entry, value, signature))
        inputs, sizes = calls.sized(signature.inputs, inputs)
        self.enforce(sizes)
        return self.encoder.run_graph(inputs), sizes

    def forward(self, *inputs: Tensor) -> dict[int, Tensor]:
        named = {entry.name: tensor for entry, tensor in zip(self.signature.inputs, inputs, strict=True)}
        encoded, ids = self.encode(named)[0], named[IDS]
        past = self.step.program.signature.initial_state(len(ids), ids.device)
        mask = named.get(MASK, torch.ones_like(ids))
        logits = self.step.run_graph([ids.long(), mask, *encoded[: self.memory_size], *past])[0]
        others = dict(zip(self.results, encoded[self.memory_size :], strict=True))
        return {self.signature.output["fields"]["logits"]["leaf"]: logits, **others}


def staged_program(frozen: Program, change: Callable[[Program], Program]) -> Program:
    """A program that is called like `frozen`, and runs its two stages as `change` leaves them."""
    stages = split(frozen.copy())
    stages = dataclasses.replace(stages, encoder=change(stages.encoder), step=change(stages.step))
    graph = fx.Graph()
    results = graph.call_module("stages", tuple(graph.placeholder(n.name) for n in frozen.placeholders))
    outputs = [graph.call_method("get", (results, index)) for index in range(len(frozen.outputs))]
    for new, old in zip(outputs, frozen.outputs, strict=True):
        if isinstance(old, fx.Node) and SAMPLES.has(old):
            SAMPLES.set(new, SAMPLES.of(old))
    graph.output(outputs)
    return dataclasses.replace(
        frozen,
        graph=graph,
        weights={},
        origins={},
        modules={"stages": StagedModel(stages, frozen.signature)},
        metadata=dataclasses.replace(frozen.metadata, is_lowered=stages.step.metadata.is_lowered),
        events=[*frozen.events, *dict.fromkeys([*stages.encoder.events, *stages.step.events])],
        example=None,
    )


class EncoderDecoderModule(GeneratingModule):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        signature = program.signature
        self.main_input_name = next(name for name in signature.positional if name in signature.arguments)
        self.dtype = dtype_of(program.outputs[signature.output["fields"]["logits"]["leaf"]])
        if type(self) is not EncoderDecoderModule:
            _show_strides(self, program.metadata.strides)

    @functools.cached_property
    def stages(self) -> StagedModel:
        """Cut on first use. Being no child module, it adds nothing to the state dict."""
        if "stages" in self.program.modules:
            return self.program.modules["stages"]  # type: ignore[return-value]
        return StagedModel(split(self.program), self.program.signature)

    @property
    def device(self) -> torch.device:
        return self.stages.step.device if "stages" in self.program.modules else self.program.device

    @property
    def step_signature(self) -> Signature:
        return self.stages.step.program.signature

    def _apply(self, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.__dict__.pop("stages", None)
        return super()._apply(change, recurse)

    def forward(self, *args: object, **kwargs: object) -> ModelOutput | tuple[object, ...]:
        signature = self.program.signature
        named = calls.name_arguments(signature.positional, args, kwargs)
        options = {name: named.pop(name, None) for name in _STEP_ARGUMENTS}
        labels, cache = options["labels"], options["cache"]
        cache = options["past_key_values"] if cache is None else cache
        # Format version 1 has no habits.
        known = self.program.metadata.habits or {"loss": "aligned", "shifts_labels": True}
        if labels is not None and named.get(IDS) is None:
            if not known.get("shifts_labels"):
                raise InputError(f"This model has its own way to make {IDS} from labels. Pass both.")
            named[IDS] = habits.decoder_ids(labels, self.config)
        named = self._without_idle_mask(named)
        if options["encoder_outputs"] is None and cache is None and not options["use_cache"]:
            output = calls.call(signature, self.run_graph, (), named)
        else:
            wants_cache = cache is None and options["use_cache"] and self.step_signature.states
            output = self._step(named, options["encoder_outputs"], DynamicCache() if wants_cache else cache)
        if labels is not None:
            output = type(output)(
                **{**output, "loss": habits.loss_as_the_model(known, output.logits, labels)}
            )
        return output.to_tuple() if options["return_dict"] is False else output

    def _without_idle_mask(self, named: dict[str, object]) -> dict[str, object]:
        """A model whose input is always padded to one length, as some speech is, has no use for a mask."""
        signature, mask = self.program.signature, named.get("attention_mask")
        if not isinstance(mask, Tensor) or "attention_mask" in signature.arguments:
            return named
        main = next(entry for entry in signature.inputs if entry.name == self.main_input_name)
        is_idle = all(isinstance(dim, int) for dim in main.dims[1:]) or bool(mask.all())
        return {**named, "attention_mask": None} if is_idle else named

    def _refuse_extras(self, named: dict[str, object]) -> None:
        signature = self.program.signature
        known = [*signature.arguments, MASK, *_STEP_ARGUMENTS]
        extras = {name: value for name, value in self._without_idle_mask(named).items() if name not in known}
        calls.refuse_extras(extras, signature.defaults, list(signature.arguments))

    def encode(self, *args: object, **kwargs: object) -> BaseModelOutput:
        """The `encoder_outputs` for later calls. They hold cross-attention's keys and values too."""
        named = calls.name_arguments((self.main_input_name,), args, kwargs)
        self._refuse_extras(named)
        (encoded, sizes), size = self.stages.encode(named), self.stages.memory_size
        output = BaseModelOutput(last_hidden_state=encoded[size] if encoded[size:] else encoded[0])
        for index, tensor in enumerate(encoded[:size]):
            output[f"memory_{index}"] = tensor
        output.sizes = sizes  # for the guards that bind the decoder's length to the encoder's
        return output

    def get_encoder(self) -> Callable[..., BaseModelOutput]:
        return self.encode

    def _step(
        self, named: dict[str, Any], encoded: BaseModelOutput | None, cache: DynamicCache | None
    ) -> Seq2SeqLMOutput:
        self._refuse_extras(named)
        stages, ids, mask = self.stages, named.get(IDS), named.get(MASK)
        if not isinstance(ids, Tensor) or ids.dim() != 2 or ids.is_floating_point() or not ids.numel():
            raise InputError(f"{IDS} must be a non-empty integer tensor of shape (batch, length).")
        encoded = self.encode(**named) if encoded is None else encoded
        memory = [getattr(encoded, f"memory_{index}", None) for index in range(stages.memory_size)]
        if any(tensor is None or len(tensor) != len(ids) for tensor in memory):
            raise InputError(
                "encoder_outputs must be what this model's get_encoder() returned for this batch."
            )
        past, cached = self.load_state(cache, len(ids))
        shape = (len(ids), cached + ids.shape[1])
        mask = ids.new_ones(shape) if mask is None else mask
        if mask.shape != shape or not (MASK in self.program.signature.arguments or bool(mask.all())):
            raise InputError(
                f"{MASK} must have the shape {shape}, and can mask tokens only if the model takes it."
            )
        if stages.signature.guards:
            dims = next(entry.dims for entry in stages.signature.inputs if entry.name == IDS)
            stages.enforce(getattr(encoded, "sizes", {}) | dict(zip(map(str, dims), shape, strict=True)))
        mask = mask.to(next(entry.dtype for entry in self.step_signature.inputs if entry.name == MASK))
        logits, *present = stages.step.run_graph([ids.long(), mask, *memory, *past])  # type: ignore[list-item]
        if cache is not None:
            self.store_state(cache, present, shape[1])
        return Seq2SeqLMOutput(
            logits=logits, encoder_last_hidden_state=encoded.last_hidden_state, **{cache_name(): cache}
        )

    def generate(self, *args: object, **kwargs: object) -> Tensor | ModelOutput:
        if self.stages.why_no_cache:
            warn(f"generate() recomputes the decoder for each token, as {self.stages.why_no_cache}.")
        output = super().generate(*args, **kwargs)
        if isinstance(output, Tensor):
            return output
        # The cache lacks cross-attention's half, which a model's own generate() would look for.
        return type(output)(**{name: value for name, value in output.items() if name != cache_name()})

    def check_arguments(self, model_kwargs: dict[str, object]) -> None:
        self._refuse_extras({name: value for name, value in model_kwargs.items() if name != "input_ids"})

    def with_encoder_outputs(self, inputs: Tensor, model_kwargs: dict[str, object]) -> dict[str, object]:
        names = [
            name for name in (*self.program.signature.arguments, "attention_mask") if name not in (IDS, MASK)
        ]
        given = {name: model_kwargs.pop(name) for name in names if name in model_kwargs}
        encoded = self.encode(**{**given, self.main_input_name: inputs})
        return {**model_kwargs, "encoder_outputs": encoded}

    def unpadded_inputs(self, args: Sequence[object], kwargs: dict[str, Any]) -> padding.Unpadded:
        """A batch with no decoder tokens gets those that the model writes for it."""
        named = self._without_idle_mask(calls.name_arguments(self.program.signature.positional, args, kwargs))
        if named.get(IDS) is None and named.get("labels") is None:
            named |= self._own_answer(named)
        return super().unpadded_inputs((), named)

    def _own_answer(self, named: dict[str, object]) -> dict[str, Tensor]:
        config = self.generation_config
        limit = getattr(self.config, "max_target_positions", None) or _CALIBRATION_TOKENS
        settings = {"max_length": min(limit, _CALIBRATION_TOKENS), "do_sample": False, "num_beams": 1}
        given = {name: value for name, value in named.items() if value is not None}
        output: ModelOutput = self.generate(**given, **settings, return_dict_in_generate=True)
        ids = output.sequences[:, :-1]
        mask = padding.answer_mask(ids, config.eos_token_id)
        return {IDS: ids, MASK: mask} if MASK in self.program.signature.arguments else {IDS: ids}


def _show_strides(module: nn.Module, strides: dict[str, list[int]]) -> None:
    """Puts each convolution's stride where the original model had it, as in `model.encoder.conv1.stride`."""
    root = SimpleNamespace()
    for path, stride in strides.items():
        place = root
        for name in path.split("."):
            place = vars(place).setdefault(name, SimpleNamespace(config=SimpleNamespace()))
        place.stride = tuple(stride)
    vars(module).update({name: place for name, place in vars(root).items() if not hasattr(module, name)})


@functools.cache
def _with_mixin(module_name: str, class_name: str) -> type | None:
    try:
        mixin = getattr(importlib.import_module(module_name), class_name, None)
    except ImportError:
        return None
    if not isinstance(mixin, type) or not issubclass(mixin, GenerationMixin) or issubclass(mixin, nn.Module):
        return None
    return type(EncoderDecoderModule.__name__, (mixin, EncoderDecoderModule), {"__module__": __name__})


def module_for(program: Program) -> EncoderDecoderModule:
    """Where transformers gave the model's class a generate() of its own, the module inherits that one."""
    matches = map(_MIXIN.fullmatch, program.module_classes.get("", ()))
    classes = (_with_mixin(*match.groups()) for match in matches if match)
    return next(filter(None, classes), EncoderDecoderModule)(program)
