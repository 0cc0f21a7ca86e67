"""What an encoder-decoder model writes for a batch, which is its decoder's input where the data has none."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fxquant.data.preprocessing import Inputs
from fxquant.data.traits import is_for_decoder
from fxquant.models import hugging_face, padding
from fxquant.models.pretrained import quietly

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_NEW_TOKENS = 64


@torch.no_grad()
def answer(model: PreTrainedModel, batch: Inputs, **options: object) -> Tensor:
    """The greedy answer, from the decoder's first token on. `options` are `generate`'s."""
    limit = getattr(model.config, "max_target_positions", None) or 2 * _NEW_TOKENS
    settings = {"max_new_tokens": min(_NEW_TOKENS, limit // 2), "do_sample": False, "num_beams": 1, **options}
    if hugging_face.accepts_in_generate(model, "force_unique_generate_call"):
        settings["force_unique_generate_call"] = True  # else it may join several attempts
    inputs = {name: value for name, value in batch.items() if not is_for_decoder(name)}
    with quietly():
        return model.generate(**inputs, return_dict_in_generate=True, **settings).sequences


def with_answer(model: PreTrainedModel, batch: Inputs) -> Inputs:
    """The batch with the model's answer as its decoder's input, unless it has one."""
    if "decoder_input_ids" in batch:
        return batch
    ids = answer(model, batch)[:, :-1]  # the last token is never fed back
    mask = padding.answer_mask(ids, model.generation_config.eos_token_id)
    if len(ids) == 1 or mask.all():
        return {**batch, "decoder_input_ids": ids}
    return {**batch, "decoder_input_ids": ids, "decoder_attention_mask": mask}
