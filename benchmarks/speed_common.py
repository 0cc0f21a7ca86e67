"""Timing, and the memory limit, for the speed benchmarks.

Contenders take turns, so that a change in the machine's load hits them alike, and each ratio is the median
of the ratios of the rounds.
"""

from __future__ import annotations

import argparse
import ctypes
import logging
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
import transformers
from torch import nn

import fxquant as fq
from fxquant.kernels import build, memory

Times = dict[str, list[float]]

_READER = """
#include <stdint.h>
/* GCC takes vectors that are wider than the CPU's through the stack, slower than memory itself. */
#if defined(__AVX512F__)
#define WIDTH 64
#elif defined(__AVX2__)
#define WIDTH 32
#else
#define WIDTH 16
#endif
typedef uint64_t words __attribute__((vector_size(WIDTH)));
typedef struct { const char *data; int64_t share, streams, ahead; volatile uint64_t sink; } job;
void read_share(int64_t thread, int64_t end, job *j) {
    const char *start = j->data + thread * j->share;
    const int64_t streams = j->streams, length = j->share / streams, ahead = j->ahead;
    words all = {0};
    for (int64_t at = 0; at < length; at += 128)
        for (const char *p = start + at; p < start + streams * length; p += length) {
            if (ahead) { __builtin_prefetch(p + ahead); __builtin_prefetch(p + ahead + 64); }
            _Pragma("GCC unroll 8") for (int i = 0; i < 128; i += WIDTH) all ^= *(const words *)(p + i);
        }
    for (int i = 0; i < WIDTH / 8; i++) j->sink += all[i];
}
"""


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("--threads", type=int, default=torch.get_num_threads())
    options.add_argument("--rounds", type=int, default=5)
    options.add_argument("--work", type=Path, help="a folder in which quantized models are kept between runs")
    return options


def start(options: argparse.Namespace) -> None:
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger().setLevel(logging.ERROR)
    if options.work is None:
        options.temporary = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        options.work = Path(options.temporary.name)
    options.work.mkdir(parents=True, exist_ok=True)
    library = build.library()
    cpu, kernels = torch.cpu.get_capabilities().get("cpu_name"), library.name if library else "PyTorch"
    print(f"{cpu}, {options.threads} threads, {kernels} kernels, torch {torch.__version__}")


def kept(folder: Path, make: Callable[[], nn.Module]) -> nn.Module:
    """A quantized model, made only if `folder` does not hold it yet."""
    if not folder.exists():
        fq.save(make(), folder)
    return fq.load(folder)


def timed(function: Callable[[], object], repeats: int = 1) -> Callable[[], float]:
    """A contender that gives the median seconds of `repeats` calls."""

    def contender() -> float:
        times = []
        for _ in range(repeats):
            begin = time.perf_counter()
            function()
            times.append(time.perf_counter() - begin)
        return statistics.median(times)

    return contender


def interleave(contenders: Mapping[str, Callable[[], float]], rounds: int) -> Times:
    """Each contender's seconds in each round, after one round of warming up."""
    times: Times = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            time.sleep(0.05)  # lets the last one's threads stop spinning
            times[name].append(contender())
    return {name: seconds[1:] for name, seconds in times.items()}


def speedup(times: Times, ours: str, theirs: str) -> float:
    return statistics.median(other / own for own, other in zip(times[ours], times[theirs], strict=True))


def median(times: Times, name: str) -> float:
    return statistics.median(times[name])


def row(cells: Sequence[object], *, header: bool = False) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if header:
        print("|---" * len(cells) + "|")


def memory_limit(nbytes: int) -> Callable[[], float]:
    """A contender that only reads `nbytes`, over and over, in whichever of four ways is fastest."""
    library, threads = build.library(), torch.get_num_threads()
    assert library is not None and library.thread_pool is not None, "this benchmark needs a C compiler"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        source, output = Path(folder, "reader.c"), Path(folder, "reader.so")
        source.write_text(_READER)
        flags = ["-O2", "-shared", "-fPIC", *build.INSTRUCTION_SETS[build.supported()[0]].flags]
        subprocess.run([*build.find_compiler(), *flags, source, "-o", output], check=True)
        reader = ctypes.CDLL(str(output))
    arguments = (*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_void_p)
    parallel_for = ctypes.CFUNCTYPE(ctypes.c_int32, *arguments)(library.thread_pool)
    data = memory.allocate(nbytes).tensor(torch.uint8).fill_(1)

    def read(streams: int, ahead: int) -> float:
        job = (ctypes.c_int64 * 5)(data.data_ptr(), nbytes // threads // 512 * 512, streams, ahead, 0)
        return timed(lambda: parallel_for(0, threads, 1, reader.read_share, job), 5)()

    return lambda: min(read(*way) for way in ((1, 8192), (2, 4096), (4, 2048), (4, 0)))
