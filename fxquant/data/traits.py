"""What a model takes and gives, whether it is float or quantized."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import torch
from torch import nn

from fxquant.data.arrays import Expected
from fxquant.data.samples import Modality
from fxquant.errors import InputError
from fxquant.libraries import library_of
from fxquant.models import calls, hugging_face
from fxquant.models.module import ProgramModule

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_MODALITIES: dict[str, Modality] = {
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
    def is_transformers(self) -> bool:
        """Whether it is a transformers model, or stands in for one."""
        return hasattr(getattr(self.model, "config", None), "get_text_config")

    @property
    def config(self) -> PreTrainedConfig:
        if not self.is_transformers:
            raise InputError(f"{self.name} is no transformers model. Use it from Python, with tensors.")
        return self.model.config

    @property
    def class_name(self) -> str:
        """The float model's."""
        if isinstance(self.model, ProgramModule):
            return self.model.program.metadata.hf_class or ""
        return type(self.model).__name__

    @property
    def is_causal_lm(self) -> bool:
        can_generate = getattr(self.model, "can_generate", None)
        if can_generate is None or not can_generate() or self.is_seq2seq:
            return False
        return getattr(self.model, "main_input_name", None) == "input_ids"

    @property
    def is_seq2seq(self) -> bool:
        return hugging_face.is_encoder_decoder_lm(self.model)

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
    def reads_pairs(self) -> bool:
        """Whether it tells two texts in one sample apart."""
        return self.class_name.endswith(_PAIR_READERS)

    @property
    def inputs(self) -> list[Expected]:
        """The main input comes first. Nothing is known of a module that is neither transformers' nor traced."""
        if self.is_causal_lm:
            return [Expected(name, torch.int64, (None, None), name != "input_ids") for name in _TEXT_INPUTS]
        if isinstance(self.model, ProgramModule):
            return [
                Expected(e.name, e.dtype, e.dims, e.default is not None or is_for_decoder(e.name))
                for e in self.model.program.signature.inputs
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

    @property
    def positional(self) -> tuple[str, ...]:
        """The names that positional arguments take."""
        if isinstance(self.model, ProgramModule):
            return self.model.program.signature.positional or tuple(entry.name for entry in self.inputs)
        return calls.positional_names(self.model, 0)

    @property
    def modality(self) -> Modality | None:
        """What its processor takes. None where no processor makes its inputs."""
        if own := library_of(self.model).modality(self.model):
            return cast(Modality, own)
        if not self.is_transformers:
            return None
        needed = (entry.name for entry in self.inputs if not entry.is_optional)
        return next((_MODALITIES[name] for name in needed if name in _MODALITIES), None)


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
