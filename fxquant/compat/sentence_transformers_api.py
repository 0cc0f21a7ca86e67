"""All that fxquant uses of sentence-transformers' internals."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sentence_transformers.base.modules import Transformer
    from transformers import PreTrainedModel


def transformer_around(
    model: PreTrainedModel, cls: type[Transformer], folder: str, options: Mapping[str, object]
) -> Transformer:
    """The module for a model that exists already. Its constructor would read one, and now reads only a tokenizer."""
    module = object.__new__(cls)
    loaders = {"_load_config": lambda *_: (model.config, False), "_load_model": lambda *_, **__: model}
    vars(module).update(loaders)
    cls.__init__(module, folder, **options)
    for name in loaders:
        del vars(module)[name]
    return module
