"""The libraries count a model's size in its `parameters()`, which here are packed, or inside kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator

from torch import nn

from fxquant.hosts.inside import PLACE, place_of
from fxquant.models import module_state


def num_parameters(model: nn.Module, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    """As many as the float model has."""
    if only_trainable:
        return sum(x.numel() for x in model.parameters() if x.requires_grad)
    tables = [module for module in model.modules() if exclude_embeddings and isinstance(module, nn.Embedding)]
    left_out = {key for table in tables for key, _ in _counts(table)}
    counts = dict(item for module in model.modules() for item in _counts(module))
    return sum(count for key, count in counts.items() if key not in left_out)


def _counts(module: nn.Module) -> Iterator[tuple[object, int]]:
    if PLACE not in vars(module):
        return ((id(x), x.numel()) for x in module.parameters(recurse=False))
    slots = place_of(module).slots.values()
    return ((slot.first_name, math.prod(slot.shape)) for slot in slots if slot.is_parameter)


def get_memory_footprint(model: nn.Module, return_buffers: bool = True) -> int:
    """The bytes of the graph's tensors from before lowering, and of any modules that were added."""
    added = (x for module in model.modules() if PLACE not in vars(module) for x in module.parameters(False))
    tensors = {*module_state.entries(place_of(model).inside.run.outline).values(), *added}
    return sum(x.nbytes for x in tensors)
