"""Products in the full precision of their types, under both of PyTorch's APIs for allowing less."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch

# Each inherits from the one before it that covers it, unless it is set itself.
_PARENTS = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")]
_OPERATORS = [(backend, name) for backend in ("cuda", "mkldnn") for name in ("matmul", "conv", "rnn")]

_lock, _holders, _undo = threading.Lock(), 0, contextlib.ExitStack()


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """No TF32 or bfloat16 inside float32 products, and no sums in 16 bits. It is a decorator too.

    The settings are the whole process's, so they come back when the last thread leaves.
    """
    global _holders
    with _lock:
        if not _holders:
            _without_tf32(_undo)
            _without_short_sums(_undo)
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _undo.close()


def _without_tf32(undo: contextlib.ExitStack) -> None:
    """The old API's flags are set too: reading one raises where the two differ, and torch.export reads them."""
    get, put = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    for setting in (*_PARENTS, *_OPERATORS):  # with its parents cleared, each shows its own value
        undo.callback(put, *setting, get(*setting))
        put(*setting, "none")
    undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    try:
        allowed = torch._C._get_cudnn_allow_tf32()
    except RuntimeError:  # it differs from the new API, which now allows nothing
        allowed = True
    undo.callback(torch._C._set_cudnn_allow_tf32, allowed)
    torch.set_float32_matmul_precision("highest")
    torch._C._set_cudnn_allow_tf32(False)


def _without_short_sums(undo: contextlib.ExitStack) -> None:
    matmul = torch.backends.cuda.matmul
    for name in ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction"):
        splits = getattr(matmul, f"{name}_split_k")
        undo.callback(setattr, matmul, name, (getattr(matmul, name), splits))
        setattr(matmul, name, (False, splits))
    undo.callback(setattr, matmul, "allow_fp16_accumulation", matmul.allow_fp16_accumulation)
    matmul.allow_fp16_accumulation = False
