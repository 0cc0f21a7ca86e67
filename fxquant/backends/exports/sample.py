"""The call on which an export of a transformers model is checked."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fxquant.backends.exports.flow import Exportable, SuggestsCall
from fxquant.compat.torch_api import tree_map_only
from fxquant.ir.signature import Input
from fxquant.models import trees
from fxquant.models.float_model import evaluating

SAMPLE_TEXT = (
    "The lighthouse keeper wrote down the weather every morning. On 14 March 1921, he noted that the wind "
    "had turned to the north, and that two ships were waiting outside the harbour for the fog to lift."
)
_MOST_TOKENS = 64


@dataclasses.dataclass(frozen=True)
class Sample:
    """The call on which both sides are run."""

    arguments: dict[str, object]

    @staticmethod
    def of(
        module: Exportable,
        rebuilt: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None,
        text: str = SAMPLE_TEXT,
        most_tokens: int = _MOST_TOKENS,
    ) -> Sample:
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor's
        arguments = _arguments(module, rebuilt, tokenizer, text, min(most_tokens, _MOST_TOKENS))
        return Sample(tree_map_only(Tensor, Tensor.cpu, arguments))

    def cast(self, old: torch.dtype, new: torch.dtype) -> Sample:
        return Sample(tree_map_only(Tensor, lambda x: x.to(new) if x.dtype is old else x, self.arguments))

    def run(self, model: Exportable | PreTrainedModel) -> list[Tensor]:
        """The model's float results."""
        assert isinstance(model, nn.Module)
        arguments = tree_map_only(Tensor, lambda x: x.to(model.device, copy=True), self.arguments)
        with torch.no_grad(), evaluating(model):
            output = model(**arguments)
        if isinstance(output, Tensor):
            return [output]
        values = output.values() if isinstance(output, Mapping) else output
        return [value for value in values if isinstance(value, Tensor) and value.is_floating_point()]


def _has_media(arguments: dict[str, object]) -> bool:
    """Whether a language model's call has images or sound, which run its towers."""
    values = (value for name, value in arguments.items() if "mask" not in name and "embeds" not in name)
    return any(isinstance(value, Tensor) and value.is_floating_point() for value in values)


def _arguments(
    module: Exportable,
    rebuilt: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    text: str,
    most_tokens: int,
) -> dict[str, object]:
    signature, generator = module.program.signature, torch.Generator().manual_seed(0)
    config = rebuilt.config.get_text_config()

    def tokens() -> Tensor:
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            # The last ids may stand for images.
            return torch.randint(-(-config.vocab_size // 2), (32,), generator=generator)
        return torch.tensor(tokenizer(text)["input_ids"]) % config.vocab_size

    if isinstance(module, SuggestsCall):
        example = dict(module.sample_call(rebuilt))
        if not signature.is_causal_lm or _has_media(example):
            return example
    if signature.is_causal_lm:
        most = getattr(config, "max_position_embeddings", None) or most_tokens
        return {"input_ids": tokens()[None, : min(most, most_tokens)]}

    def made_up(entry: Input, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if entry.marks_another:
            return torch.full(shape, entry.default[0] if entry.default else 1, dtype=dtype)
        if dtype.is_floating_point:
            return torch.randn(shape, generator=generator).to(dtype)
        ids = tokens() if entry.name.endswith("input_ids") else torch.zeros(1)  # zero is a valid index
        return ids[torch.arange(math.prod(shape)) % len(ids)].reshape(shape).to(dtype)

    types = zip(signature.inputs, signature.input_types(signature.probes[0]), strict=True)
    tensors = module.program.example or [made_up(entry, *kind) for entry, kind in types]
    return {name: trees.rebuild(tree, tensors) for name, tree in signature.arguments.items()}
