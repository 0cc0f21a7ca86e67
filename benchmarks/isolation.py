"""Runs one trial of a census in a process of its own, so that a crash or a hang costs only that trial."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import resource
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock

import fxquant as fq
from fxquant.errors import first_line
from fxquant.frontends.torch.blame import short_cause

CPU_SECONDS, MEMORY = 150, 6 << 30  # for each trial


class Trial(Protocol):
    result: Any  # a dataclass with a `reason` and `seconds`


# It takes the function through which the trial reports its result so far.
MakeTrial = Callable[[Callable[[Any], object]], Trial]


def _child(
    make: MakeTrial, run: Callable[[Any], None], report: Callable[[Any], object], limits_memory: bool
) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    if limits_memory:  # CUDA maps far more than it uses
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    trial = make(report)
    try:
        run(trial)
    except Exception as error:
        traceback.print_exc(limit=-8)
        text = str(error) if isinstance(error, AssertionError | fq.FxQuantError) else first_line(error)
        trial.result.reason = " ".join(short_cause(Exception(f" {text}")).split())
    report(trial.result)


def in_own_process(
    make: MakeTrial, run: Callable[[Any], None], result: Any, *, limits_memory: bool = True
) -> Any:
    """The last result that was reported, or else `result`. It is forked, and need not import the libraries again."""
    context, before = multiprocessing.get_context("fork"), os.times()
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(make, run, sender.send, limits_memory))
    process.start()
    sender.close()
    with contextlib.suppress(EOFError):
        while True:
            result = receiver.recv()
    process.join()
    if process.exitcode:
        result.reason = f"It took over {CPU_SECONDS} CPU seconds, or died"
    result.seconds = round(sum(os.times()[2:4]) - sum(before[2:4]), 1)
    return result


def record(file: Path, name: str, fields: dict[str, object]) -> None:
    """Adds a row to a file of results, which several runs may share."""
    with FileLock(file.with_suffix(".lock")):
        rows = json.loads(file.read_text()) if file.exists() else {}
        draft = file.with_suffix(".draft")
        draft.write_text(json.dumps(rows | {name: fields}, indent=1))
        draft.replace(file)
