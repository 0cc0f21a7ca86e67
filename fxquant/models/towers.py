"""A language model's towers: the encoders and projectors through which it sees and hears."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

from torch import nn

from fxquant.models import hugging_face

Medium = Literal["image", "audio"]  # beside text, as the parts of a chat name it
_MARKS: dict[Medium, str] = {"image": "pixel_values|image|vision", "audio": "input_features|audio"}


def media_in(names: Iterable[object]) -> tuple[Medium, ...]:
    """What these names of arguments or of configs speak of."""
    text = " ".join(map(str, names))
    return tuple(medium for medium, marks in _MARKS.items() if re.search(marks, text))


def has_media(batch: object) -> bool:
    """Whether a batch of text holds pictures or sound too."""
    return isinstance(batch, Mapping) and bool(media_in(batch))


def towers_of(model: nn.Module) -> tuple[str, ...]:
    """The paths of the largest modules with weights that are no part of its text model. It reads no values."""
    if not (hugging_face.is_pretrained_model(model) and hugging_face.is_causal_lm(model)):
        return ()
    config = model.config
    if not media_in([*config.sub_configs, *inspect.signature(model.forward).parameters]):
        return ()
    configs = {
        m: type(m.config) for m in model.modules() if hugging_face.is_pretrained_model(m) and m is not model
    }
    text = type(config.get_text_config())
    if text is not type(config) and text in configs.values():
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        language = [*(m for m, kind in configs.items() if kind is text), *filter(None, ends)]
        own = {id(weight) for module in language for weight in module.parameters()}
        foreign = set(map(id, model.parameters())) - own
    else:  # its towers lie inside the text model, and have a config of their own
        kinds = {type(getattr(config, name, None)) for name in config.sub_configs if media_in([name])}
        encoders = (m for m in model.modules() if type(vars(m).get("config")) in kinds - {type(None)})
        foreign = {id(weight) for module in encoders for weight in module.parameters()}
    return tuple(_largest(model, "", foreign))


def _largest(module: nn.Module, prefix: str, foreign: set[int]) -> Iterator[str]:
    for name, child in module.named_children():
        if not foreign.issuperset(map(id, child.parameters())):
            yield from _largest(child, f"{prefix}{name}.", foreign)
        elif any(weight.dim() > 1 for weight in child.parameters()):
            yield prefix + name
