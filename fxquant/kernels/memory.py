"""All the memory that native code is given: blocks of our own, and the tensors of one call.

Python can move or free a tensor's storage at any time (`share_memory_`, `resize_`, `set_`, `.data =`). So an address
that outlives a call is always a `Block`'s, and a tensor's address is read, and checked, on each call.
"""

from __future__ import annotations

import contextlib
import mmap
import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fxquant.compat import torch_api
from fxquant.errors import InputError
from fxquant.numerics.strides import extent

ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
# A larger workspace is given back after each call.
_MOST_KEPT_WORKSPACE = 64 << 20
_local = threading.local()


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Block:
    """Bytes that no tensor owns, and that stay where they are while this object lives."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.address, self.size = array, array.ctypes.data, len(array)

    @staticmethod
    def of(x: Tensor) -> Block:
        """A dense copy."""
        return _copied(x.detach().contiguous().flatten().view(torch.uint8).numpy())

    def __reduce__(self) -> tuple[Callable[[np.ndarray], Block], tuple[np.ndarray]]:
        return _copied, (self.array,)  # a copy has another address

    def part(self, start: int, size: int) -> Block:
        return Block(self.array[start : start + size])

    def tensor(self, dtype: torch.dtype) -> Tensor:
        """A flat view. Whatever happens to its storage, the block stays."""
        return (
            torch.from_numpy(self.array).view(dtype)
            if self.size
            else torch.empty(0, dtype=dtype, device="cpu")
        )


def _copied(array: np.ndarray) -> Block:
    block = allocate(len(array))
    block.array[:] = array
    return block


def allocate(size: int) -> Block:
    """Uninitialized bytes. Large blocks ask for huge pages, or streaming them is bound by the TLB."""
    if size < 2 * _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        room = Block(np.empty(size + ALIGNMENT, dtype=np.uint8))
        return room.part(-room.address % ALIGNMENT, size)
    pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    room = Block(np.frombuffer(pages, dtype=np.uint8))
    start = -room.address % _HUGE_PAGE
    with contextlib.suppress(OSError):  # a kernel without huge pages is only slower
        pages.madvise(mmap.MADV_HUGEPAGE, start, size // _HUGE_PAGE * _HUGE_PAGE)
    return room.part(start, size)


def workspace(size: int) -> Block:
    """At least `size` bytes that only the calling thread uses, and only until its next call."""
    kept: Block | None = getattr(_local, "workspace", None)
    if kept is not None and kept.size >= size:
        return kept
    block = allocate(size)
    if size <= _MOST_KEPT_WORKSPACE:
        _local.workspace = block
    return block


def _no_values(what: str) -> InputError:
    return InputError(
        f"A lowered model's kernels read and write real CPU memory, so they cannot run {what}. Trace, export or "
        "transform the converted model instead."
    )


def refuse_tracing(arguments: Sequence[object]) -> None:
    """A tracer would miss the native call, and record its outputs as uninitialized memory."""
    # make_fx always has a function mode on, which is far cheaper to ask about.
    if torch.jit.is_tracing() or (
        torch.overrides.has_torch_function(arguments) and torch_api.is_under_make_fx()
    ):
        raise _no_values("under a tracer")


def plain(x: Tensor) -> Tensor:
    """The same values as a strided CPU tensor whose memory means what it says."""
    if type(x) is not Tensor and type(x) is not nn.Parameter:
        if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise _no_values(f"on a {type(x).__name__}")
        x = Tensor.as_subclass(x, Tensor)
    if not x.is_cpu:
        raise InputError(
            f"This model was lowered for the CPU, but got a tensor on {x.device}. Move the inputs, or lower "
            "the model on their device."
        )
    if x.layout is not torch.strided:
        x = x.to_dense()
    return x.resolve_neg() if x.is_neg() else x


def address_of(x: Tensor, held: list[torch.UntypedStorage]) -> int:
    """Where a `plain` tensor starts. Its storage is added to `held`, which must outlive the native call."""
    try:
        storage = x.untyped_storage()
        start = storage.data_ptr()
    except RuntimeError as error:
        raise _no_values("under vmap or another transform of torch.func") from error
    offset = int(x.storage_offset()) * x.itemsize
    size = x.nbytes if x.is_contiguous() else extent(x.shape, x.stride()) * x.itemsize
    if size and (not start or offset + size > storage.nbytes()):
        raise InputError(
            f"A tensor of shape {tuple(x.shape)} has no memory for its values: its storage was freed or shrunk, "
            "or it only stands for a tensor. Pass one that holds them."
        )
    held.append(storage)
    return start + offset
