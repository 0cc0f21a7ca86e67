"""What a model takes and gives, whether it is float or quantized."""

from __future__ import annotations

import functools
import inspect
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import torch
from torch import nn

from fxquant.data.arrays import Expected
from fxquant.data.samples import Modality
from fxquant.errors import InputError
from fxquant.ir.program import Program
from fxquant.libraries import library_of
from fxquant.models import calls, hugging_face
from fxquant.models.module import RUN, ProgramModule
from fxquant.models.towers import Medium, media_in

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

MAIN_INPUTS: dict[str, Modality] = {
    "input_ids": "text",
    "pixel_values": "images",
    "input_features": "sound",
    "input_values": "sound",
}
_TEXT_INPUTS = ("input_ids", "attention_mask", "position_ids")
_PAIR_READERS = ("ForSequenceClassification", "ForQuestionAnswering", "ForNextSentencePrediction")


@dataclass(frozen=True)
class Traits:
    """It reads no weights, so the model may be on the meta device."""

    model: nn.Module
    name: str = "The model"  # as messages start

    @property
    def graph(self) -> Program | None:
        """The program that it runs, if it is one graph."""
        run = vars(self.model).get(RUN, self.model)
        return run.program if isinstance(run, ProgramModule) else None

    @functools.cached_property
    def is_transformers(self) -> bool:
        """Whether it is a transformers model, or stands in for one."""
        has_config = hasattr(getattr(self.model, "config", None), "get_text_config")
        is_model = self.graph is not None or hasattr(
            self.model, "main_input_name"
        )  # its blocks have the config too
        return has_config and is_model and not library_of(self.model).modality(self.model)

    @property
    def config(self) -> PreTrainedConfig:
        if not self.is_transformers:
            raise InputError(f"{self.name} is no transformers model. Use it from Python, with tensors.")
        return self.model.config

    @property
    def class_name(self) -> str:
        """The float model's."""
        if self.graph is not None:
            return self.graph.metadata.hf_class or ""
        return type(self.model).__name__

    @property
    def is_causal_lm(self) -> bool:
        can_generate = getattr(self.model, "can_generate", None)
        if not self.is_transformers or can_generate is None or not can_generate() or self.is_seq2seq:
            return False
        return getattr(self.model, "main_input_name", None) == "input_ids"

    @property
    def is_seq2seq(self) -> bool:
        return self.is_transformers and hugging_face.is_encoder_decoder_lm(self.model)

    @property
    def generates(self) -> bool:
        return self.is_causal_lm or self.is_seq2seq

    @property
    def is_ctc(self) -> bool:
        """Whether it hears a character in each frame of sound."""
        return self.class_name.endswith("ForCTC")

    @property
    def answers_in_words(self) -> bool:
        """Whether each input has one answer, such as a translation or a transcript."""
        return self.is_seq2seq or self.is_ctc

    @property
    def tags_tokens(self) -> bool:
        return self.is_transformers and self.class_name.endswith("ForTokenClassification")

    @property
    def reads_pairs(self) -> bool:
        """Whether it tells two texts in one sample apart."""
        names = (self.class_name, *(type(module).__name__ for module in self.model.modules()))
        return any(name.endswith(_PAIR_READERS) for name in names)

    @functools.cached_property
    def inputs(self) -> list[Expected]:
        """The main input comes first. Nothing is known of a module that is neither transformers' nor traced."""
        if self.is_causal_lm:
            return [Expected(name, torch.int64, (None, None), name != "input_ids") for name in _TEXT_INPUTS]
        if self.graph is not None:
            return [
                Expected(e.name, e.dtype, e.dims, e.default is not None or is_for_decoder(e.name))
                for e in self.graph.signature.inputs
            ]
        if not self.is_transformers:
            return []
        main = str(self.model.main_input_name)
        parameters = inspect.signature(self.model.forward).parameters.values()
        others = [
            p.name for p in parameters if p.kind is not p.VAR_KEYWORD and p.name not in (main, "labels")
        ]
        dtype = getattr(self.model, "dtype", None)
        return [_by_convention(name, dtype, is_optional=name != main) for name in (main, *others)]

    @functools.cached_property
    def positional(self) -> tuple[str, ...]:
        """The names that positional arguments take."""
        if self.graph is not None:
            return self.graph.signature.positional or tuple(entry.name for entry in self.inputs)
        return calls.positional_names(self.model, 0)

    @functools.cached_property
    def _declared(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.model.forward).parameters.values())

    @functools.cached_property
    def parameters(self) -> frozenset[str]:
        """The names of the arguments that it declares."""
        if self.graph is not None:
            signature = self.graph.signature
            return frozenset([*self.positional, *signature.arguments, *signature.defaults])
        return frozenset(p.name for p in self._declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))

    @functools.cached_property
    def required(self) -> tuple[str, ...]:
        """Those that a call cannot do without."""
        if self.is_transformers:
            return (self.main_input,) if self.main_input else ()
        if self.graph is not None:
            signature = self.graph.signature
            return tuple(name for name in signature.arguments if name not in signature.defaults)
        return tuple(p.name for p in self._declared if p.name in self.parameters and p.default is p.empty)

    @property
    def main_input(self) -> str | None:
        return next((entry.name for entry in self.inputs), None) if self.is_transformers else None

    @property
    def takes_any_count(self) -> bool:
        """Of positional arguments."""
        if self.graph is not None:
            return self.graph.signature.is_file
        return any(p.kind is p.VAR_POSITIONAL for p in self._declared)

    @property
    def takes_any_name(self) -> bool:
        """Or refuses a wrong one itself, as an ONNX model does."""
        if self.graph is not None:
            return self.graph.signature.is_file
        return not self.parameters or any(p.kind is p.VAR_KEYWORD for p in self._declared)

    @property
    def takes_mapping(self) -> bool:
        """Whether its first argument is a dictionary of tensors."""
        if self.graph is not None:
            return any("leaf" not in self.graph.signature.arguments[name] for name in self.required[:1])
        return any(re.search("dict|mapping", str(p.annotation), re.IGNORECASE) for p in self._declared[:1])

    @functools.cached_property
    def float_dtype(self) -> torch.dtype:
        if self.graph is not None:
            dtypes: list[object] = [entry.dtype for entry in self.graph.signature.inputs]
        else:
            dtypes = [getattr(self.model, "dtype", None), *(x.dtype for x in self.model.parameters())]
        return next((x for x in dtypes if isinstance(x, torch.dtype) and x.is_floating_point), torch.float32)

    @functools.cached_property
    def media(self) -> tuple[Medium, ...]:
        """What a model of text takes beside it."""
        if not self.is_transformers or self.modality != "text":
            return ()
        return media_in([*self.parameters, *getattr(self.config, "sub_configs", ())])

    @functools.cached_property
    def modality(self) -> Modality | None:
        """What its processor takes. None where no processor makes its inputs."""
        if own := library_of(self.model).modality(self.model):
            return cast(Modality, own)
        if not self.is_transformers:
            return None
        needed = (entry.name for entry in self.inputs if not entry.is_optional)
        return next((MAIN_INPUTS[name] for name in needed if name in MAIN_INPUTS), None)


def is_for_decoder(name: str) -> bool:
    return name.startswith("decoder_")


def _by_convention(name: str, dtype: torch.dtype | None, *, is_optional: bool) -> Expected:
    """transformers names its inputs by their types and ranks."""
    if name.endswith(("_ids", "attention_mask")):
        return Expected(name, torch.int64, (None, None), is_optional)
    is_float = name.endswith(("_values", "_features", "_embeds"))
    return Expected(name, dtype if is_float else None, None, is_optional)


def within_context(config: PreTrainedConfig, length: int) -> int:
    """`length`, or fewer if the model has no positions for so many tokens."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return min(length, limit) if isinstance(limit, int) and limit > 0 else length
