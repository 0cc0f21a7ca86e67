"""All that fxquant uses of PyTorch's internals."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx


@contextlib.contextmanager
def _setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    earlier = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, earlier)


def as_if_compiling() -> contextlib.AbstractContextManager[None]:
    """Makes `torch.compiler.is_compiling()` true."""
    return _setting(torch.compiler, "_is_compiling_flag", True)


def without_stack_traces() -> contextlib.AbstractContextManager[None]:
    """Tracing is quicker without them. torch 2.11 always records them."""
    name = "do_not_emit_stack_traces"
    return _setting(fx.config, name, True) if hasattr(fx.config, name) else contextlib.nullcontext()
