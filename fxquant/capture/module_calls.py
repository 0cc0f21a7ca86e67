"""Batches for a module that has no graph, and so no signature to bind them to."""

from __future__ import annotations

from typing import Any

from torch import nn

from fxquant.capture import hugging_face
from fxquant.capture.calls import name_arguments
from fxquant.capture.general import positional_names
from fxquant.capture.padding import remove_named_padding

Call = tuple[tuple[Any, ...], dict[str, Any]]


def unpadded_calls(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Call], str | None]:
    """Calls that hold the batch's real tokens and no labels, and a notice if the padding had to be guessed."""
    names = positional_names(model, len(args))[: len(args)]
    named, fields = name_arguments(names, args, kwargs), {}
    if hugging_face.is_pretrained_model(model):
        config: Any = model.config
        named, fields = hugging_face.without_labels(named, config), config.to_dict()
    parts, notice = remove_named_padding(named, fields)
    return [(tuple(part.pop(name) for name in names), part) for part in parts], notice
