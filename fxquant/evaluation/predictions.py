"""What a model makes of one prompt, image or sound, in words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fxquant.data import text
from fxquant.data.preprocessing import Inputs, Preprocessor
from fxquant.data.samples import Chat, Image, Sound
from fxquant.errors import InputError, warn
from fxquant.evaluation.outputs import main_output
from fxquant.models.pretrained import quietly

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_LABELS_SHOWN = 5
# Room for the tokens with which a decoder starts, such as a language and a task.
_START_TOKENS = 4


class Predictor:
    """`settings` are `generate`'s. With `as_chat`, a prompt goes through the chat template, if there is one."""

    def __init__(
        self,
        model: PreTrainedModel,
        preprocessor: Preprocessor,
        max_new_tokens: int,
        settings: Mapping[str, object],
        *,
        as_chat: bool = True,
    ) -> None:
        self.model, self.preprocessor, self.traits = model, preprocessor, preprocessor.traits
        self.max_new_tokens, self.settings, self.as_chat = max_new_tokens, settings, as_chat
        self.was_cut = False  # whether the last continuation stopped at its limit, and not by itself

    def __call__(self, sample: str | Chat | Image | Sound) -> str:
        """The text that the model writes or hears, or a classifier's likeliest labels."""
        preprocessor = self.preprocessor
        with quietly():
            if isinstance(sample, Image):
                return self._result(preprocessor.image(sample.load()))
            if isinstance(sample, Sound):
                clips = (preprocessor.clip(sample, index) for index in range(preprocessor.clip_count(sample)))
                return " ".join(map(self._result, clips))
            if isinstance(sample, Chat):
                batch = preprocessor.chat(sample, text.LENGTH, as_prompt=True, templated=self.as_chat)
                return self._continuation(batch).strip() if self.traits.is_causal_lm else self._result(batch)
            if self.traits.is_causal_lm:
                is_chat = self.as_chat and preprocessor.tokenizer.chat_template is not None
                ids = text.prompt_ids(sample, preprocessor.tokenizer, as_chat=is_chat)
                batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
                return self._continuation(batch, with_prompt=not is_chat)
            length = len(preprocessor.tokenizer(sample, verbose=False)["input_ids"])
            if (fitting := preprocessor.fitting_length(length)) < length:
                warn(f"The text has {length} tokens, of which the model reads {fitting}.")
            return self._result(preprocessor.text(sample, length))

    def _continuation(self, prompt: Inputs, *, with_prompt: bool = False) -> str:
        tokenizer, length = self.preprocessor.tokenizer, prompt["input_ids"].shape[1]
        room = self.preprocessor.fitting_length(length + self.max_new_tokens) - length
        if room < 1:
            raise InputError(f"The prompt has {length} tokens, which fills the model's context. Shorten it.")
        pad = tokenizer.pad_token_id if tokenizer.pad_token_id is not None else tokenizer.eos_token_id
        output = self.model.generate(**prompt, pad_token_id=pad, max_new_tokens=room, **self.settings)
        ends = self.model.generation_config.eos_token_id
        ends = ends if isinstance(ends, list) else [ends]
        self.was_cut = output.shape[1] == length + room and output[0, -1].item() not in ends
        return tokenizer.decode(output[0, 0 if with_prompt else length :], skip_special_tokens=True)

    def _result(self, batch: Inputs) -> str:
        traits = self.traits
        if traits.is_seq2seq:
            limit = getattr(traits.config, "max_target_positions", None)
            most = min(self.max_new_tokens, limit - _START_TOKENS) if limit else self.max_new_tokens
            tokens = self.model.generate(**batch, max_new_tokens=most, **self.settings)
            return self.preprocessor.tokenizer.decode(tokens[0], skip_special_tokens=True).strip()
        logits = main_output(self.model, **batch).values
        if traits.is_ctc:
            return self.preprocessor.tokenizer.decode(logits[0].argmax(-1))
        if not traits.class_name.endswith("Classification") or logits.dim() != 2:
            raise InputError(
                f"{traits.name} is a {traits.class_name}, which gives neither text nor a label. "
                "Evaluate it, or call it from Python for its tensors."
            )
        return _likeliest_labels(logits[0], traits.config)


def _likeliest_labels(logits: Tensor, config: PreTrainedConfig) -> str:
    if config.problem_type == "regression" or len(logits) == 1:
        scores = logits
    elif config.problem_type in (None, "single_label_classification"):
        scores = logits.softmax(-1)
    else:
        scores = logits.sigmoid()
    best = scores.topk(min(_LABELS_SHOWN, len(scores)))
    pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return "; ".join(f"{config.id2label[index]} {score:.3f}" for index, score in pairs)
