"""Tensors that live in files, and take memory only while they are read.

To the passes they are ordinary CPU tensors. Their pages are clean, so the system can take them back at any time.
On Linux a thread also hands them back as they pile up, which keeps the resident size to what is in use.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import sys
import tempfile
import threading
import time
import warnings
import weakref
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from fxquant.errors import DiskError
from fxquant.runs.folders import make_private

SMALLEST_PAGED = 1 << 16  # bytes; a file for anything smaller costs more than it saves
_MOST_RESIDENT = 96 << 20
_CHECK_SECONDS = 0.01
_WRITTEN_AT_ONCE = 1 << 24
_MAP_NORESERVE = 0x4000
_IS_LINUX = sys.platform == "linux"

# Every mapped storage, by its address. Only what is listed here is ever dropped from memory.
_mapped: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
_borrowed: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
_lock = threading.Lock()
_trimmer: threading.Thread | None = None


def default_folder() -> Path:
    """The usual folder for temporary files is often held in memory, which would defeat the purpose."""
    is_chosen = any(os.environ.get(name) for name in ("TMPDIR", "TEMP", "TMP"))
    return Path("/var/tmp" if not is_chosen and os.access("/var/tmp", os.W_OK) else tempfile.gettempdir())


def is_paged(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.untyped_storage().data_ptr() in _mapped


def is_borrowed(tensor: Tensor) -> bool:
    """Whether it is mapped from a file that others can change."""
    return tensor.is_cpu and tensor.untyped_storage().data_ptr() in _borrowed


class MappedFile:
    """A file whose tensors are read when they are used. It is never written to."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            if _IS_LINUX:  # without the flag, a file larger than memory cannot be mapped
                self._map = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
            else:
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def tensor(self, start: int, stop: int, dtype: torch.dtype, shape: list[int]) -> Tensor:
        if start == stop:
            return torch.empty(shape, dtype=dtype)
        with warnings.catch_warnings(action="ignore"):  # that the buffer is read-only
            data = torch.frombuffer(self._map, dtype=torch.uint8, count=stop - start, offset=start)
        if data.nbytes < SMALLEST_PAGED or start % dtype.itemsize:
            return data.clone().view(dtype).view(shape)
        _borrowed[data.data_ptr()] = data.untyped_storage()
        return _register(data).view(dtype).view(shape)


class Scratch:
    """Moves tensors into files, each of which lasts as long as its tensor."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or default_folder()

    def keep(self, tensor: Tensor, *, copy: bool = False) -> Tensor:
        """The same values on disk, unless they are few or there already. `copy` never returns `tensor` itself."""
        if tensor.is_meta or tensor.nbytes < SMALLEST_PAGED:
            return tensor.to("meta" if tensor.is_meta else "cpu", copy=copy)
        if is_paged(tensor) and not copy:
            return tensor
        return self.joined([torch.atleast_1d(tensor)]).view(tensor.shape)

    def joined(self, pieces: Iterable[Tensor]) -> Tensor:
        """`torch.cat(pieces)` on disk, with only one piece in memory at a time. There must be some values."""
        name, size = None, 0
        try:
            make_private(self.folder)
            handle, name = tempfile.mkstemp(prefix="fxquant-", dir=self.folder)
            # Written before it is mapped: a full disk is then an error, not a signal.
            with os.fdopen(handle, "wb") as file:
                for piece in pieces:
                    data = piece.detach().contiguous().view(-1).view(torch.uint8)
                    size += sum(file.write(part.cpu().numpy().data) for part in data.split(_WRITTEN_AT_ONCE))
            mapped = torch.from_file(name, shared=True, size=size, dtype=torch.uint8)
        except (OSError, RuntimeError) as error:
            if name is not None:
                _remove(name)
            raise DiskError(
                f"Cannot keep weights in {self.folder}: {error}. Free some disk space, or choose another folder "
                "with --work-dir (in Python, work_dir=)."
            ) from error
        if not _remove(name):  # a file with no name cannot outlive a killed process; Windows allows none
            weakref.finalize(mapped.untyped_storage(), _remove, name)
        return _register(mapped).view(piece.dtype).view(-1, *piece.shape[1:])


def _remove(name: str) -> bool:
    try:
        os.unlink(name)
    except OSError:
        return False
    return True


def _register(data: Tensor) -> Tensor:
    global _trimmer
    with _lock:
        _mapped[data.untyped_storage().data_ptr()] = data.untyped_storage()
        if _IS_LINUX and (_trimmer is None or not _trimmer.is_alive()):
            _trimmer = threading.Thread(target=_trim_while_mapped, name="fxquant-paging", daemon=True)
            _trimmer.start()
    return data


def _trim_while_mapped() -> None:
    """Of the file pages and of the heap, each is trimmed whenever it has grown enough above its lowest."""
    global _trimmer
    floors = _resident_bytes()
    while True:
        time.sleep(_CHECK_SECONDS)
        with _lock:
            if not _mapped:
                _trimmer = None
                return
        for kind, (size, trim) in enumerate(zip(_resident_bytes(), (_drop_pages, trim_heap), strict=True)):
            if size > floors[kind] + _MOST_RESIDENT:
                trim()
                floors[kind] = _resident_bytes()[kind]
            else:
                floors[kind] = min(floors[kind], size)


def _resident_bytes() -> list[int]:
    """[of files, of all else]"""
    try:
        total, files = map(int, Path("/proc/self/statm").read_bytes().split()[1:3])
    except OSError:
        return [0, 0]
    return [files * mmap.PAGESIZE, (total - files) * mmap.PAGESIZE]


def trim_heap() -> None:
    """glibc keeps the gaps that freed tensors leave, and they come to hundreds of megabytes."""
    with contextlib.suppress(OSError, AttributeError):  # another C library
        ctypes.CDLL("libc.so.6").malloc_trim(ctypes.c_size_t(0))


def _drop_pages() -> None:
    """They stay in the system's file cache while there is room, so reading them again is cheap."""
    with _lock:
        storages = list(_mapped.items())  # holding them keeps their addresses from being reused
    # PyDLL keeps the interpreter's lock, which would otherwise have to be won back after each of many calls.
    advise = ctypes.PyDLL(None).madvise
    advise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    for address, storage in storages:
        if storage.data_ptr() == address:  # share_memory_() moves a storage
            lead = address % mmap.PAGESIZE
            advise(address - lead, storage.nbytes() + lead, mmap.MADV_DONTNEED)
