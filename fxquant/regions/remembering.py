"""Calibration runs a model many times on each batch. Its towers, which cost the most, need to run only once."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Hashable

import torch
from torch import Tensor, nn

from fxquant.calibration.storage import Held, Store
from fxquant.errors import CaptureError
from fxquant.models import trees


class Results:
    """What some modules have returned, by their arguments' values. Past the memory budget it lies on disk."""

    def __init__(self) -> None:
        self._store, self._known = Store.beside(None), dict[Hashable, tuple[trees.Tree, Held]]()

    def attach(self, module: nn.Module, version: Hashable) -> None:
        """It replaces the module's `forward`. Whenever the `version` is the same, so must the module's function be."""
        vars(module)["forward"] = functools.partial(self._answer, module.forward, (module, version))

    def _answer(
        self, forward: Callable[..., object], key: Hashable, /, *args: object, **kwargs: object
    ) -> object:
        inputs: list[Tensor] = []
        try:
            key = key, repr(trees.flatten((args, kwargs), inputs, "")), *map(_digest, inputs)
        except CaptureError:
            return forward(*args, **kwargs)
        if key in self._known:
            tree, held = self._known[key]
            return trees.rebuild(tree, [x.clone() for x in held.get()])
        result, outputs = forward(*args, **kwargs), list[Tensor]()
        self._known[key] = trees.flatten(result, outputs, ""), self._store.hold([x.clone() for x in outputs])
        return result


def _digest(x: Tensor) -> Hashable:
    data = x.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    return x.shape, x.dtype, hashlib.sha256(data).digest()
