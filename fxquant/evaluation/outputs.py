"""Running any model on a batch, for the one output that it is scored by."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from fxquant.compat.torch_api import tree_leaves, tree_map_only
from fxquant.errors import InputError
from fxquant.models import dispatched, hugging_face

Value = TypeVar("Value")
_MAIN_NAMES: tuple[str | None, ...] = ("logits", "scores", "sentence_embedding")


class Output(NamedTuple):
    name: str | None  # None where the model's results have no names
    values: Tensor

    @property
    def is_logits(self) -> bool:
        """An unnamed matrix is taken for a classifier's."""
        has_classes = self.values.dim() >= 2 and self.values.shape[1 if self.values.dim() == 4 else -1] > 1
        return has_classes and (self.values.dim() == 2 if self.name is None else self.name.endswith("logits"))


def on_device_of(model: nn.Module, value: Value) -> Value:
    """`value` with copies of its tensors, since a model may write to its inputs."""
    find = dispatched.execution_device if dispatched.is_dispatched(model) else hugging_face.device_of
    device = find(model)
    if device.type == "meta":
        raise InputError("A model on the meta device has no values to score. Load its weights.")
    return tree_map_only(Tensor, lambda x: x.to(device, copy=True), value)


@torch.no_grad()
def main_output(model: nn.Module, /, *args: object, **kwargs: object) -> Output:
    """The logits, the scores or the embedding, or else the first float result."""
    args, kwargs = on_device_of(model, (args, kwargs))
    results = model(*args, **kwargs)
    named: Mapping[str | None, object] = results if isinstance(results, Mapping) else {None: results}
    named = {name: named[name] for name in _MAIN_NAMES if name in named} | dict(named)
    for name, result in named.items():
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor) and leaf.is_floating_point():
                return Output(None if name is None else str(name), leaf.float())
    raise InputError("The model returns no float tensor to compare. Return its scores as well.")
