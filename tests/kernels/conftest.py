"""Every kernel test runs on each instruction set of this CPU, and on a scalar model of AMX with 16 lanes.

With FXQUANT_TEST_NEON=1 it also runs on NEON under emulation, which needs aarch64-linux-gnu-gcc and qemu-aarch64.
FXQUANT_TEST_REPLAY adds any other build of replay.c: the name of a local set that packs weights as it does, and
then its command. docs/contributing.md has the command that runs these tests under AddressSanitizer.
"""

import contextlib
import ctypes
import functools
import os
import shlex
import subprocess
import zlib
from array import array
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fxquant.kernels import build, compiler, memory
from fxquant.kernels.function import NativeFunction

HERE = Path(__file__).parent
EMULATED = ["emulated_neon", "emulated_neon_i8mm"] if os.environ.get("FXQUANT_TEST_NEON") else []
REPLAY = shlex.split(os.environ.get("FXQUANT_TEST_REPLAY", ""))


@functools.cache
def local_library(name):
    if name != "amx_model":
        return build.load(name)
    model = HERE / "amx_model.h"
    version = f"-DMODEL={zlib.crc32(model.read_bytes())}"
    return build._load(
        name, ["-O0", "-Wno-psabi", "-DLANES=16", "-DFXQ_AMX", "-include", str(model), version]
    )


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    """Gives the process of a name, which is started once."""

    @functools.cache
    def start(name):
        command = REPLAY[1:]
        if name in EMULATED:
            command = ["qemu-aarch64", tmp_path_factory.mktemp(name) / "replay"]
            sources = [*compiler.SOURCES.glob("*.c"), HERE / "replay.c"]
            flags = [*compiler.COMMON_FLAGS, *compiler.INSTRUCTION_SETS[name.removeprefix("emulated_")].flags]
            subprocess.run(
                ["aarch64-linux-gnu-gcc", *flags, *sources, "-static", "-o", command[1], "-lm"], check=True
            )
        return stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))

    with contextlib.ExitStack() as stack:
        yield start


def emulated_library(process, packer, monkeypatch):
    """Only running a plan is sent to the emulator. NEON packs as the portable kernels do."""
    lengths, alive = {}, []
    make_block, untyped_storage = memory.Block.__init__, torch.Tensor.untyped_storage

    def noting_block(block, array):
        make_block(block, array)
        alive.append(block)
        lengths.setdefault(block.address, block.size)

    def noting_storage(tensor):
        alive.append(storage := untyped_storage(tensor))
        lengths[storage.data_ptr()] = storage.nbytes()
        return storage

    def run(words, sources, length, slots, *_):
        slots = ctypes.cast(slots, ctypes.POINTER(ctypes.c_int64))
        pairs = zip(
            (ctypes.c_int64 * length).from_address(words),
            (ctypes.c_int16 * length).from_address(sources),
            strict=True,
        )
        regions, words, sources = {}, array("q"), array("h")
        for word in (word + slots[source] for word, source in pairs):
            starts = (start for start, size in lengths.items() if start <= word < start + size)
            start = next(starts, 0) if word >> 20 else 0
            words.append(word - start)
            sources.append(start and regions.setdefault(start, len(regions) + 1))
        sizes = {start: lengths[start] for start in regions}
        contents = [ctypes.string_at(*region) for region in sizes.items()]
        process.stdin.write(
            b"".join([array("q", [length, len(sizes), *sizes.values()]), *contents, words, sources])
        )
        process.stdin.flush()
        (status,) = array("q", process.stdout.read(8))
        for start, size in sizes.items():
            ctypes.memmove(start, process.stdout.read(size), size)
        return status

    monkeypatch.setattr(memory.Block, "__init__", noting_block)
    monkeypatch.setattr(torch.Tensor, "untyped_storage", noting_storage)
    library = {**vars(local_library(packer)), "threads": lambda: 1}
    library["native"] = SimpleNamespace(**{**vars(library["native"]), "fxq_run": run})
    return SimpleNamespace(**library)


@pytest.fixture(params=[*build.supported(), "amx_model", *EMULATED, *["replayed"] * bool(REPLAY)])
def library(request, monkeypatch):
    torch.manual_seed(0)
    try:
        build.find_compiler()
    except build.BuildError as error:
        pytest.skip(str(error))
    # A workspace of exactly the size asked for lets a sanitizer see a write past its end.
    monkeypatch.setattr(memory, "_local", SimpleNamespace())
    monkeypatch.setattr(memory, "_MOST_KEPT_WORKSPACE", -1)
    if request.param in (*EMULATED, "replayed"):
        process = request.getfixturevalue("emulator")(request.param)
        return emulated_library(process, "portable" if request.param in EMULATED else REPLAY[0], monkeypatch)
    try:
        return local_library(request.param)
    except build.BuildError as error:
        if request.param != "amx":  # a sandbox may withhold its tiles
            raise
        pytest.skip(str(error))


@pytest.fixture
def run(library):
    """Runs one operator on tensors."""

    def call(operator, *inputs):
        return NativeFunction.of(library, operator)(*inputs)[0]

    return call


@pytest.fixture
def run_all(library):
    """Runs one operator that has several results."""

    def call(operator, *inputs):
        return NativeFunction(library, operator.plan)(*inputs)

    return call
