"""Weights on their way from host memory or disk to a GPU, which meanwhile computes."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from fxquant.runs import memory

_PINNED_BYTES = 32 << 20  # of one piece
_Key = tuple[int, int, torch.Size, torch.dtype, torch.device]


class _Upload:
    """It holds its source, so no other tensor can come to lie at that address."""

    def __init__(self, source: Tensor, device: torch.device) -> None:
        self.source = source.detach()
        with torch.inference_mode(False):  # as in the thread that fills it
            copy = torch.empty(source.shape, dtype=source.dtype, device=device)
        # Kernels that are still queued may use the memory that the copy was given.
        is_free = torch.cuda.current_stream(device).record_event() if copy.is_cuda else None
        self.done = _worker().submit(_fill, copy, self.source, is_free)


_uploads: weakref.WeakValueDictionary[_Key, _Upload] = weakref.WeakValueDictionary()


@functools.cache
def _worker() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "fxquant-uploads")


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _fill(copy: Tensor, source: Tensor, is_free: torch.cuda.Event | None) -> Tensor:
    if is_free is None:
        return copy.copy_(source)
    is_free.synchronize()
    with torch.cuda.stream(stream := _side_stream(copy.device)):
        pieces = (x.view(-1).split(_PINNED_BYTES // x.itemsize) for x in (copy, source))
        for place, piece in zip(*pieces, strict=True):
            place.copy_(piece.pin_memory(), non_blocking=True)
    stream.synchronize()
    return copy


def _key(tensor: Tensor, device: torch.device) -> _Key | None:
    """None for what is not uploaded ahead."""
    is_plain = tensor.is_cpu and memory.is_gpu(device) and tensor.is_contiguous() and tensor.numel()
    if not is_plain:
        return None
    version = 0 if tensor.is_inference() else tensor._version  # a user's pass may write to a weight
    return tensor.data_ptr(), version, tensor.shape, tensor.dtype, device


def on_device(weight: Tensor, device: torch.device) -> Tensor:
    """`weight.to(device)`, or the copy that is on a shelf. Neither may be written to."""
    key = None if weight.requires_grad and torch.is_grad_enabled() else _key(weight, device)
    upload = None if key is None else _uploads.get(key)
    return weight.to(device) if upload is None else upload.done.result()


class Shelf:
    """Copies of weights on a GPU, made in the background, up to `room` bytes. Shelves share their copies."""

    def __init__(self, device: torch.device, room: int) -> None:
        self.device, self.room, self._used = device, room, 0
        self._held: dict[_Key, _Upload] = {}
        memory.holders.add(self)

    def add(self, weight: Tensor) -> bool:
        """Whether it is there now, or on its way."""
        key = _key(weight, self.device)
        if key is not None and key not in self._held and self._used + weight.nbytes <= self.room:
            with contextlib.suppress(torch.OutOfMemoryError):  # another process may have taken the room
                self._held[key] = _uploads[key] = _uploads.get(key) or _Upload(weight, self.device)
                self._used += weight.nbytes
        return key in self._held

    def hold_first(self, weights: Iterable[Tensor]) -> None:
        """As many of them as fit, in place of what it held."""
        wanted, size = {}, 0
        for weight in weights:
            if (key := _key(weight, self.device)) is not None and key not in wanted:
                if (size := size + weight.nbytes) > self.room:
                    break
                wanted[key] = weight
        self._held = {key: upload for key, upload in self._held.items() if key in wanted}
        self._used = sum(upload.source.nbytes for upload in self._held.values())
        for weight in wanted.values():
            self.add(weight)

    def release(self) -> None:
        """It stays empty. A copy that is being made is freed only once that ends."""
        self.room = 0
        while self._held:
            self._held.popitem()[1].done.exception()


@contextlib.contextmanager
def all_on(device: torch.device, weights: Collection[Tensor]) -> Iterator[None]:
    """Meanwhile they stay on the GPU, if all fit and leave most of it free. Otherwise each comes when it is needed."""
    shelf = Shelf(device, memory.room_on(device) // 2)
    try:
        if sum(weight.nbytes for weight in weights) <= shelf.room:
            shelf.hold_first(weights)
        yield
    finally:
        shelf.release()
