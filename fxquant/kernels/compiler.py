"""Compiles the kernels. It needs only the standard library, so that wheels can be built without PyTorch."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).parent / "csrc"
PREBUILT = Path(__file__).parent / "prebuilt"  # only in a wheel for one platform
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
    "amx": InstructionSet(
        (*_AVX512_FEATURES, "avx512_vnni", "amx_tile", "amx_int8"),
        ("-DFXQ_AMX", "-DFXQ_AVX512", *_AVX512_FLAGS, "-mavx512vnni", "-mamx-tile", "-mamx-int8"),
    ),
    "avx512": InstructionSet(
        (*_AVX512_FEATURES, "avx512_vnni"), ("-DFXQ_AVX512", *_AVX512_FLAGS, "-mavx512vnni")
    ),
    "avx_vnni": InstructionSet((*_AVX2_FEATURES, "avx_vnni"), ("-DFXQ_AVX_VNNI", *_AVX2_FLAGS, "-mavxvnni")),
    "avx512_bw": InstructionSet(_AVX512_FEATURES, ("-DFXQ_AVX512_BW", *_AVX512_FLAGS)),
    "avx2": InstructionSet(_AVX2_FEATURES, ("-DFXQ_AVX2", *_AVX2_FLAGS)),
    "neon_i8mm": InstructionSet(
        ("neon", "dot", "i8mm"), ("-DFXQ_NEON", "-DFXQ_I8MM", "-march=armv8.2-a+dotprod+i8mm")
    ),
    "neon": InstructionSet(("neon", "dot"), ("-DFXQ_NEON", "-march=armv8.2-a+dotprod")),
    "portable": InstructionSet((), ()),
}


class BuildError(Exception):
    """The kernels cannot be compiled or loaded here."""


def library_name(name: str, flags: Sequence[str], is_windows: bool, system: object = None) -> str:
    """It changes with the sources and the flags, so a stale library is never found."""
    digest = hashlib.sha256(repr(([*COMMON_FLAGS, *flags], system)).encode())
    for source in sorted(SOURCES.glob("*.[ch]"), key=lambda path: path.name):
        digest.update(source.read_bytes())
    return f"{name}-{digest.hexdigest()[:16]}{'.dll' if is_windows else '.so'}"


def find_compiler() -> list[str]:
    named = shlex.split(os.environ.get("CC", ""), posix=os.name != "nt")
    for command in [named] if named else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    raise BuildError(f"the compiler {named[0]!r} was not found" if named else "no C compiler was found")


def compile_library(compiler: list[str], flags: list[str], output: Path, jobs: int | None = None) -> None:
    """Compiles every source, in parallel, into a shared library. Objects are left beside it."""
    position_independent, math = ([], []) if output.suffix == ".dll" else (["-fPIC"], ["-lm"])

    def run(*arguments: str | Path) -> None:
        command = [*compiler, *position_independent, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode:
            lines = result.stderr.splitlines()
            reason = next((line for line in lines if "error" in line), f"exit status {result.returncode}")
            raise BuildError(f"{compiler[0]} could not compile them ({reason.strip()})")

    sources = sorted(
        SOURCES.glob("*.c"), key=lambda path: (path.stem != "matmul", path.name)
    )  # the slowest first
    objects = {source: output.with_name(f"{source.stem}.o") for source in sources}
    with ThreadPoolExecutor(jobs) as pool:
        list(
            pool.map(lambda source: run(*COMMON_FLAGS, *flags, "-c", source, "-o", objects[source]), objects)
        )
    # Given the instruction set, a cross compiler would build its C library again for each one.
    run(
        *(flag for flag in flags if not flag.startswith("-m")),
        "-shared",
        *objects.values(),
        "-o",
        output,
        *math,
    )
