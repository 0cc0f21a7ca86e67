"""Memory for packed weights and for the kernels' temporary values."""

from __future__ import annotations

import contextlib
import mmap
import threading

import torch
from torch import Tensor

ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
# A larger workspace is given back after each call.
_MOST_KEPT_WORKSPACE = 64 << 20
_local = threading.local()


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def allocate(size: int) -> Tensor:
    """Uninitialized bytes. Large blocks ask for huge pages, or streaming them is bound by the TLB."""
    if size < 2 * _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    block = torch.frombuffer(pages, dtype=torch.uint8)
    start = -block.data_ptr() % _HUGE_PAGE
    with contextlib.suppress(OSError):  # a kernel without huge pages is only slower
        pages.madvise(mmap.MADV_HUGEPAGE, start, size // _HUGE_PAGE * _HUGE_PAGE)
    return block[start : start + size]


def workspace(size: int) -> Tensor:
    """At least `size` bytes that only the calling thread uses, and only until its next call."""
    kept: Tensor | None = getattr(_local, "workspace", None)
    if kept is not None and kept.shape[0] >= size:
        return kept
    block = allocate(size)
    if size <= _MOST_KEPT_WORKSPACE:
        _local.workspace = block
    return block
