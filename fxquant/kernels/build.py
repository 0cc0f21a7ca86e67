"""Chooses an instruction set, compiles the kernels for it on first use, and loads them."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from fxquant.errors import ConfigError, first_line, warn
from fxquant.kernels import library_cache
from fxquant.runs.limits import cpu_count

SOURCES = Path(__file__).parent / "csrc"
COMMON_FLAGS = ("-O2", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden")
_AVX2_FLAGS = ("-mavx2", "-mfma", "-mf16c")
_AVX2_FEATURES = ("avx2", "fma3", "f16c")
_AVX512_FLAGS = (*_AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
_AVX512_FEATURES = (*_AVX2_FEATURES, "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")


class InstructionSet(NamedTuple):
    features: tuple[str, ...]  # keys of torch.cpu.get_capabilities()
    flags: tuple[str, ...]


# The fastest comes first.
INSTRUCTION_SETS = {
    "avx512": InstructionSet(
        (*_AVX512_FEATURES, "avx512_vnni"), ("-DFXQ_AVX512", *_AVX512_FLAGS, "-mavx512vnni")
    ),
    "avx_vnni": InstructionSet((*_AVX2_FEATURES, "avx_vnni"), ("-DFXQ_AVX_VNNI", *_AVX2_FLAGS, "-mavxvnni")),
    "avx512_bw": InstructionSet(_AVX512_FEATURES, ("-DFXQ_AVX512_BW", *_AVX512_FLAGS)),
    "avx2": InstructionSet(_AVX2_FEATURES, ("-DFXQ_AVX2", *_AVX2_FLAGS)),
    "neon": InstructionSet(("neon", "dot"), ("-DFXQ_NEON", "-march=armv8.2-a+dotprod")),
    "portable": InstructionSet((), ()),
}


class BuildError(Exception):
    """The kernels cannot be compiled or loaded here."""


class Library:
    """The kernels for one instruction set."""

    def __init__(self, name: str, path: Path) -> None:
        handle = ctypes.CDLL(str(path))
        address, size = ctypes.c_void_p, ctypes.c_int64
        for function, arguments in {
            "fxq_panel_columns": [],
            "fxq_panel_bytes": [address],
            "fxq_pack": [address, size, address, address],
            "fxq_unpack": [address, size, address],
            "fxq_sum_squares": [address, address, address],
            "fxq_scratch_bytes": [address, size],
            "fxq_run": [address, address, size, address, address, size, size, address],
        }.items():
            getattr(handle, function).argtypes = arguments
            getattr(handle, function).restype = size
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
    """The best kernels that work here, or None. Anything less than the best is announced once."""
    key = (os.environ.get("FXQUANT_KERNELS", ""), os.environ.get("CC", ""))
    with _lock:
        if key not in _chosen:
            _chosen[key] = _choose(key[0])
        if found := _chosen[key]:
            found.most_threads = cpu_count()  # the limits may have changed since it was loaded
        return found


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
        f"fxquant's own kernels are unavailable: {problem}. Lowered models use PyTorch's kernels, which are "
        "slower. Install GCC or Clang, or name one in the CC environment variable."
    )
    return None


def load(name: str) -> Library:
    with _lock:
        if name not in _loaded:
            extra = shlex.split(os.environ.get("FXQUANT_CFLAGS", ""))
            _loaded[name] = _load(name, [*COMMON_FLAGS, *INSTRUCTION_SETS[name].flags, *extra])
        return _loaded[name]


def _load(name: str, flags: list[str]) -> Library:
    digest = hashlib.sha256(repr((flags, sys.platform, platform.machine(), platform.libc_ver())).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    file_name = f"{name}-{digest.hexdigest()[:16]}{'.dll' if os.name == 'nt' else '.so'}"
    if cached := library_cache.find(file_name):
        with contextlib.suppress(OSError, AttributeError):  # another machine may have built it
            return Library(name, cached)
    try:
        with tempfile.TemporaryDirectory(prefix="fxquant-", ignore_cleanup_errors=True) as folder:
            built = Path(folder, file_name)
            compile_library(find_compiler(), flags, built)
            if cached := library_cache.keep(built):
                with contextlib.suppress(OSError, AttributeError):  # either folder may forbid running code
                    return Library(name, cached)
            return Library(name, built)
    except OSError as error:
        raise BuildError(f"the {name} kernels could not be loaded ({first_line(error)})") from error


def find_compiler() -> list[str]:
    named = shlex.split(os.environ.get("CC", ""), posix=os.name != "nt")
    for command in [named] if named else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    raise BuildError(f"the compiler {named[0]!r} was not found" if named else "no C compiler was found")


def compile_library(compiler: list[str], flags: list[str], output: Path) -> None:
    """Compiles every source, in parallel, into a shared library. Objects are left beside it."""
    position_independent, math = ([], []) if os.name == "nt" else (["-fPIC"], ["-lm"])

    def run(*arguments: str | Path) -> None:
        command = [*compiler, *flags, *position_independent, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode:
            lines = result.stderr.splitlines()
            reason = next((line for line in lines if "error" in line), f"exit status {result.returncode}")
            raise BuildError(f"{compiler[0]} could not compile them ({reason.strip()})")

    objects = {source: output.with_name(f"{source.stem}.o") for source in sorted(SOURCES.glob("*.c"))}
    with ThreadPoolExecutor(cpu_count()) as pool:
        list(pool.map(lambda source: run("-c", source, "-o", objects[source]), objects))
    run("-shared", *objects.values(), "-o", output, *math)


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
