"""Chooses an instruction set, and loads its kernels: a wheel's own, or ones compiled on first use."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import shlex
import sys
import tempfile
import threading
from pathlib import Path

import torch

from fxquant.errors import ConfigError, first_line, warn
from fxquant.kernels import library_cache
from fxquant.kernels.compiler import (
    INSTRUCTION_SETS,
    PREBUILT,
    BuildError,
    compile_library,
    find_compiler,
    library_name,
)
from fxquant.runs.limits import cpu_count


class Library:
    """The kernels for one instruction set."""

    def __init__(self, name: str, path: Path) -> None:
        handle = ctypes.CDLL(str(path))
        address, size = ctypes.c_void_p, ctypes.c_int64
        for function, arguments in {
            "fxq_is_usable": [],
            "fxq_panel_columns": [],
            "fxq_panel_bytes": [address],
            "fxq_pack": [address, size, address, address],
            "fxq_unpack": [address, size, address],
            "fxq_sum_squares": [address, address, address],
            "fxq_round_block": [address, address],
            "fxq_rounding_errors": [address, address],
            "fxq_scratch_bytes": [address, size],
            "fxq_run": [address, address, size, address, address, size, size, address],
        }.items():
            getattr(handle, function).argtypes = arguments
            getattr(handle, function).restype = size
        if not handle.fxq_is_usable():
            raise BuildError(f"the operating system does not let this process use {name}")
        self.name = name
        self.native = handle
        self.panel: int = handle.fxq_panel_columns()
        self.thread_pool = _torch_thread_pool()
        self.most_threads = cpu_count()

    def threads(self) -> int:
        """No more than may run at once, as the kernels' threads spin while they wait for each other."""
        return min(torch.get_num_threads(), self.most_threads)

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return load, (self.name,)


_lock = threading.RLock()
_loaded: dict[str, Library] = {}
_chosen: dict[tuple[str, str], Library | None] = {}


def _after_fork() -> None:
    """Only one thread survives a fork, and OpenMP would wait for ever for the rest of its pool."""
    global _lock
    _lock = threading.RLock()
    for found in _loaded.values():
        found.thread_pool = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def supported() -> list[str]:
    """The instruction sets that this CPU runs, fastest first."""
    features = torch.cpu.get_capabilities()
    return [name for name, needs in INSTRUCTION_SETS.items() if all(map(features.get, needs.features))]


def library() -> Library | None:
    """`chosen`, for a model that is being lowered."""
    if found := chosen():
        found.most_threads = cpu_count()  # the limits may have changed since it was loaded
    return found


def chosen() -> Library | None:
    """The best kernels that work here, or None. Anything less than the best is announced once."""
    key = (os.environ.get("FXQUANT_KERNELS", ""), os.environ.get("CC", ""))
    with _lock:
        if key not in _chosen:
            _chosen[key] = _choose(key[0])
        return _chosen[key]


def _choose(forced: str) -> Library | None:
    names = supported()
    if forced == "torch":
        return None
    if forced and forced not in names:
        raise ConfigError(
            f"FXQUANT_KERNELS is {forced!r}, which this CPU cannot run. Unset it, or choose from "
            f"{', '.join(names)} and torch."
        )
    problem = "" if forced or len(names) > 1 else "this CPU has neither AVX2 nor NEON dot products"
    for name in [forced] if forced else names:
        try:
            found = load(name)
        except BuildError as error:
            problem = str(error)
            continue
        if problem:
            warn(f"Using fxquant's slower {name} kernels: {problem}.")
        return found
    warn(
        f"fxquant's own kernels are unavailable: {problem}. Solvers and lowered models use PyTorch's kernels, "
        "which are slower. Install fxquant's wheel for this platform, or GCC or Clang, which CC may name."
    )
    return None


def load(name: str) -> Library:
    with _lock:
        if name not in _loaded:
            extra = shlex.split(os.environ.get("FXQUANT_CFLAGS", ""))
            _loaded[name] = _load(name, [*INSTRUCTION_SETS[name].flags, *extra])
        return _loaded[name]


def _load(name: str, flags: list[str]) -> Library:
    prebuilt = PREBUILT / library_name(name, flags, os.name == "nt")
    if prebuilt.exists():
        with contextlib.suppress(OSError):  # it may be for another C library
            return Library(name, prebuilt)
    file_name = library_name(
        name, flags, os.name == "nt", (sys.platform, platform.machine(), platform.libc_ver())
    )
    if cached := library_cache.find(file_name):
        with contextlib.suppress(OSError, AttributeError):  # another machine may have built it
            return Library(name, cached)
    try:
        with tempfile.TemporaryDirectory(prefix="fxquant-", ignore_cleanup_errors=True) as folder:
            built = Path(folder, file_name)
            compile_library(find_compiler(), flags, built, cpu_count())
            if cached := library_cache.keep(built):
                with contextlib.suppress(OSError, AttributeError):  # either folder may forbid running code
                    return Library(name, cached)
            return Library(name, built)
    except OSError as error:
        raise BuildError(f"the {name} kernels could not be loaded ({first_line(error)})") from error


def _torch_thread_pool() -> int | None:
    """The address of `torch_parallel_for`, from PyTorch's stable C interface.

    A second thread pool would fight PyTorch's for the cores, so the kernels have none of their own.
    """
    folder = Path(torch.__file__).parent / "lib"
    for name in ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll"):
        for candidate in (str(folder / name), name):
            try:
                return ctypes.cast(ctypes.CDLL(candidate).torch_parallel_for, ctypes.c_void_p).value
            except (OSError, AttributeError):
                continue
    warn("This PyTorch does not export its thread pool, so fxquant's kernels run on one thread.")
    return None
