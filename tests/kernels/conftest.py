"""Every kernel test runs on each instruction set of this CPU.

With FXQUANT_TEST_NEON=1 it also runs on NEON under emulation, which needs aarch64-linux-gnu-gcc and
qemu-aarch64. docs/speed.md has the command that runs these tests under AddressSanitizer.
"""

import copy
import ctypes
import os
import subprocess
from array import array
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fxquant.kernels import build, memory
from fxquant.kernels.function import NativeFunction

EMULATED = "emulated_neon"


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    program = tmp_path_factory.mktemp("neon") / "replay"
    sources = [*build.SOURCES.glob("*.c"), Path(__file__).with_name("replay.c")]
    flags = [*build.COMMON_FLAGS, *build.INSTRUCTION_SETS["neon"].flags, "-static"]
    subprocess.run(["aarch64-linux-gnu-gcc", *flags, *sources, "-o", program, "-lm"], check=True)
    with subprocess.Popen(
        ["qemu-aarch64", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        yield process


def emulated_library(process, monkeypatch):
    """NEON packs as the portable kernels do, so only running a plan is sent to the emulator."""
    storages, data_ptr = {}, torch.Tensor.data_ptr

    def noting_data_ptr(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return data_ptr(tensor)

    def run(words, sources, length, slots, *_):
        slots = ctypes.cast(slots, ctypes.POINTER(ctypes.c_int64))
        pairs = zip(
            (ctypes.c_int64 * length).from_address(words),
            (ctypes.c_int16 * length).from_address(sources),
            strict=True,
        )
        regions, words, sources = {}, array("q"), array("h")
        for word in (word + slots[source] for word, source in pairs):
            starts = (
                start for start, storage in storages.items() if start <= word < start + storage.nbytes()
            )
            start = next(starts, 0) if word >> 20 else 0
            words.append(word - start)
            sources.append(start and regions.setdefault(start, len(regions) + 1))
        sizes = {start: storages[start].nbytes() for start in regions}
        contents = [ctypes.string_at(*region) for region in sizes.items()]
        process.stdin.write(
            b"".join([array("q", [length, len(sizes), *sizes.values()]), *contents, words, sources])
        )
        process.stdin.flush()
        (status,) = array("q", process.stdout.read(8))
        for start, size in sizes.items():
            ctypes.memmove(start, process.stdout.read(size), size)
        return status

    monkeypatch.setattr(torch.Tensor, "data_ptr", noting_data_ptr)
    library = copy.copy(vars(build.load("portable")))
    library["native"] = SimpleNamespace(**{**vars(library["native"]), "fxq_run": run})
    return SimpleNamespace(**library)


@pytest.fixture(params=build.supported() + [EMULATED] * bool(os.environ.get("FXQUANT_TEST_NEON")))
def library(request, monkeypatch):
    torch.manual_seed(0)
    try:
        build.find_compiler()
    except build.BuildError as error:
        pytest.skip(str(error))
    # A workspace of exactly the size asked for lets a sanitizer see a write past its end.
    monkeypatch.setattr(memory, "_local", SimpleNamespace())
    monkeypatch.setattr(memory, "_MOST_KEPT_WORKSPACE", -1)
    if request.param == EMULATED:
        return emulated_library(request.getfixturevalue("emulator"), monkeypatch)
    return build.load(request.param)


@pytest.fixture
def run(library):
    """Runs one operator on tensors."""

    def call(operator, *inputs):
        return NativeFunction.of(library, operator)(*inputs)[0]

    return call
