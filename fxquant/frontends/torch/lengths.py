"""`len(tensor)` while tracing. Python's must give a plain number, which would fix the batch's size."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn


def _length(x: Any) -> int:
    return x.shape[0] if isinstance(x, Tensor) and x.dim() else len(x)


@contextlib.contextmanager
def kept_symbolic(model: nn.Module) -> Iterator[None]:
    """In the files that define the model's classes, and only there."""
    kinds = {kind for own in set(map(type, model.modules())) for kind in own.__mro__}
    names = {kind.__module__ for kind in kinds if issubclass(kind, nn.Module)}
    names = {name for name in names if name.partition(".")[0] not in ("torch", "fxquant")}
    scopes = [vars(sys.modules[name]) for name in names if name in sys.modules]
    scopes = [scope for scope in scopes if "len" not in scope]
    for scope in scopes:
        scope["len"] = _length
    try:
        yield
    finally:
        for scope in scopes:
            scope.pop("len", None)
