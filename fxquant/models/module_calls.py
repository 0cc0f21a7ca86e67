"""Batches for a module that has no graph, and so no signature to bind them to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fxquant.compat.indices import checked_indices
from fxquant.compat.torch_api import tensors_in, tree_leaves
from fxquant.models import hugging_face, padding_trial
from fxquant.models.calls import name_arguments, positional_names
from fxquant.models.float_model import evaluating
from fxquant.models.padding import Padding, config_pad_id

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def unpadded_calls(
    model: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[list[Arguments], str | None]:
    """Calls that hold the batch's real tokens and no labels, and a notice if the padding had to be guessed."""
    positional = positional_names(model, len(args))[: len(args)]
    named, config = name_arguments(positional, args, kwargs), {}
    if is_transformers := hugging_face.is_pretrained_model(model):
        own: Any = model.config
        named, config = hugging_face.without_labels(named, own), own.to_dict()
    holder = _holder_of_tokens(named)
    if holder:
        is_transformers = any(map(hugging_face.is_pretrained_model, model.modules()))
    inputs = dict(named[holder]) if holder else named
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}

    def as_call(values: list[Tensor]) -> Arguments:
        part = inputs | dict(zip(tensors, values, strict=True))
        part = named | {holder: part} if holder else part
        return tuple(part.pop(name) for name in positional), part

    def run(values: list[Tensor]) -> list[object]:
        args, kwargs = as_call([value.to(hugging_face.device_of(model)) for value in values])
        with evaluating(model), checked_indices(model.parameters()):
            return tree_leaves(model(*args, **kwargs))

    marks = [name for name, x in tensors.items() if x.dim() == 2 and not name.startswith("decoder_")]
    for name in [*(name for name in marks if name.endswith("mask")), *{"input_ids"}.intersection(marks)]:
        dims = [_dims(other, x, tensors[name]) for other, x in tensors.items()]
        padding = Padding(model, padding_trial.PaddedBatch(list(tensors.values()), dims, run))
        index = list(tensors).index(name)
        if name == "input_ids":
            padding.infer(index, name, *config_pad_id(config), is_causal=hugging_face.is_causal_lm(model))
        else:
            padding.add_mask(index, name, is_transformers=is_transformers)
        if padding.masks or padding.notice:
            return [as_call(part) for part in padding.parts()], padding.notice
    return [as_call(list(tensors.values()))], None


def _holder_of_tokens(named: Mapping[str, object]) -> str | None:
    """The argument that holds all of a tokenizer's result, as a SentenceTransformer's does."""
    holders = [name for name, value in named.items() if isinstance(value, Mapping) and "input_ids" in value]
    others = [value for name, value in named.items() if name not in holders[:1]]
    return holders[0] if holders and not tensors_in(others) else None


def _dims(name: str, x: Tensor, mask: Tensor) -> padding_trial.Dims:
    """A tensor that starts with the mask's shape is cut like it."""
    if x.shape[:1] != mask.shape[:1]:
        return ()
    has_tokens = x.shape[:2] == mask.shape and not name.startswith("decoder_")
    return ("batch", "length") if has_tokens else ("batch",)
