"""RoPE whose frequencies follow the length, in transformers. Importing this does not import transformers."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import nn

from fxquant.compat import kv_layers
from fxquant.compat.transformers_api import cache_argument

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def switching_ropes(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if _switches(vars(module).get("rope_type"))]


def _switches(kind: object) -> bool:
    if isinstance(kind, dict):  # one for each type of layer
        return any(map(_switches, kind.values()))
    return isinstance(kind, str) and (kind == "longrope" or "dynamic" in kind)


def restart_length(model: PreTrainedModel) -> int | None:
    """The length past which the model's generate() drops its cache once, to turn all keys by the long frequencies."""
    length = getattr(model.config, "original_max_position_embeddings", None)
    if not (isinstance(length, int) and switching_ropes(model) and (name := cache_argument(model))):
        return None
    cache, keys = kv_layers.new_cache(), torch.zeros(1, 1, length, 1)
    kv_layers.write(cache, 0, keys, keys)
    ids = torch.zeros(1, length + 1, dtype=torch.int64)
    return length if model.prepare_inputs_for_generation(ids, **{name: cache}).get(name) is None else None
