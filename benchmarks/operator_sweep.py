"""Compares float, converted, lowered and ONNX Runtime on PyTorch's operator samples, then runs onnx's node tests.

python benchmarks/operator_sweep.py [PATTERN] [--share 0.1] [--most 10] [--seed 0] [--verbose]
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import io
import itertools
import math
import multiprocessing
import random
import re
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import onnx_node_tests
import torch
from operator_cases import ENTRIES, Case, cases
from torch import Tensor, nn

import fxquant as fq
from fxquant.errors import first_line
from fxquant.frontends import capture
from fxquant.frontends.onnx.runtime import onnxruntime
from fxquant.ir.interpreter import relative_error

# The size of each scheme's own rounding, as a share of a tensor's largest value. The control runs the float model
# with that much noise around the operator, and a backend may be `_MARGIN` times as far off as the worst such run.
NOISE = {"w8a16": 2**-18, "w8a8": 2**-7}
_MARGIN, _DRAWS = 3, 16
_LEAST_NORM = torch.tensor([0.1])
_CASES_PER_MODEL = 24
_MOST_WITH_FREE_SIZES = 24  # of one entry; tracing the rest at fixed sizes is several times quicker
_SECONDS_PER_MODEL = 900
# (axis, new size). Each is tried on the cases whose float model takes it.
_RESIZINGS: list[tuple[int, Callable[[int], int]]] = [
    (0, lambda n: 1),
    (0, lambda n: n + 3),
    (-1, lambda n: n + 3),
]
Call = list[list[Tensor]]  # the inputs of each case


class Outcome(NamedTuple):
    kind: str  # "agrees", "refused" or "WRONG"
    detail: str = ""


class Together(nn.Module):
    """Many cases in one model, since most of the time goes into tracing and exporting it."""

    def __init__(self, members: Sequence[Case]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, inputs: Call) -> list[Tensor]:
        for case, own in zip(self.members, inputs, strict=True):
            # Reading a size as a number fixes it.
            if case.is_fixed and [tuple(map(int, x.shape)) for x in own] != [x.shape for x in case.inputs]:
                raise ValueError("another size")
        return [y for case, own in zip(self.members, inputs, strict=True) for y in case(own)]


def _resized(case: Case, axis: int, size: Callable[[int], int]) -> list[Tensor] | None:
    inputs = [x.index_select(axis, torch.arange(size(x.shape[axis])) % x.shape[axis]) for x in case.inputs]
    with contextlib.suppress(Exception):
        if not case.is_fixed and case(inputs):
            return inputs
    return None


def _calls(members: Sequence[Case]) -> list[Call]:
    others = [[_resized(case, *resizing) for case in members] for resizing in _RESIZINGS]
    filled = [[own or case.inputs for own, case in zip(c, members, strict=True)] for c in others if any(c)]
    return [[case.inputs for case in members], *filled]


def _distance(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Relative, but for results that are about zero."""
    if [y.shape for y in actual] != [y.shape for y in expected]:
        return math.inf
    return relative_error(*([torch.cat([y.flatten(), _LEAST_NORM]) for y in ys] for ys in (actual, expected)))


def _allowed(case: Case, inputs: list[Tensor], expected: list[Tensor], noise: float) -> float:
    case.noise = noise
    try:
        for (own,) in _calls([case]):  # which show it the calibrated ranges
            case(own)
        errors = [_distance(case(inputs), expected) for _ in range(_DRAWS)]
    finally:
        case.noise = None
    return _MARGIN * max(noise, *errors)


def _backends(converted: Any, scheme: str, is_alone: bool) -> Iterator[tuple[str, Callable[[Call], Any]]]:
    """Weight-only kernels keep their inputs exact here, so that the comparison can be close."""
    options = {"round_activations": False} if scheme == "w8a16" else {}
    yield "converted", converted
    yield "lowered", fq.lower(converted, **options)
    with tempfile.TemporaryDirectory() as folder:
        # Unverified, a wrong file shows which of its cases is wrong. That one is then exported as a user would.
        fq.export(converted, Path(folder, "model.onnx"), verify=is_alone, **options)
        session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))

    def run(call: Call) -> list[Tensor]:
        pairs = zip(session.get_inputs(), itertools.chain(*call), strict=True)
        arrays = {entry.name: x.numpy() for entry, x in pairs}
        return [torch.from_numpy(y) for y in session.run(None, arrays)]

    yield "ONNX Runtime", run


def _faults(members: Sequence[Case]) -> dict[str, str]:
    """What is wrong, by the case's name. Raises what fxquant or ONNX Runtime raise."""
    model, calls, faults = Together(members).eval(), _calls(members), dict[str, str]()
    expected = [[case(own) for case, own in zip(members, call, strict=True)] for call in calls]
    traced = capture(model, (calls[0],))
    for scheme, noise in NOISE.items():
        with mock.patch("fxquant.frontends.capture", lambda *_, **__: traced.copy()):
            prepared = fq.prepare(model, fq.preset(scheme, algorithms=[]), (calls[0],))
        taken = [0, *(index for index in range(1, len(calls)) if _accepts(prepared, calls[index]))]
        converted = fq.convert(fq.calibrate(prepared, [(calls[index],) for index in taken]))
        for backend, run in _backends(converted, scheme, len(members) == 1):
            for index in taken:
                results = iter(run(calls[index]))
                for case, own, wanted in zip(members, calls[index], expected[index], strict=True):
                    error = _distance(list(itertools.islice(results, len(wanted))), wanted)
                    if error > noise and error > (allowed := _allowed(case, own, wanted, noise)):
                        where = f"{scheme}, {backend}, at {[tuple(x.shape) for x in own]}"
                        faults.setdefault(case.name, f"{where}: off by {error:.2g}, not {allowed:.2g}")
    return faults


def _accepts(prepared: Any, call: Call) -> bool:
    try:
        prepared(call)
    except fq.InputError:
        return False
    return True


@torch.no_grad()
def _outcomes(members: Sequence[Case]) -> dict[str, Outcome]:
    torch.manual_seed(0)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            faults = _faults(members)
    except fq.FxQuantError as error:
        return {case.name: Outcome("refused", first_line(error)) for case in members}
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        detail = f"{first_line(error)} ({Path(frame.filename).name}:{frame.lineno})"
        return {case.name: Outcome("WRONG", detail) for case in members}
    return {
        c.name: Outcome("WRONG", faults[c.name]) if c.name in faults else Outcome("agrees") for c in members
    }


def _apart(members: Sequence[Case]) -> dict[str, Outcome]:
    """In a process of its own, so that a crash or a hang is a finding."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def work() -> None:
        sender.send(_outcomes(members))

    process = context.Process(target=work)
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(_SECONDS_PER_MODEL) else _all_wrong(members, "it hangs")
    except EOFError:
        process.join()
        return _all_wrong(members, f"the process ends with {process.exitcode}")
    finally:
        process.kill()
        process.join()


def _all_wrong(members: Sequence[Case], detail: str) -> dict[str, Outcome]:
    return {case.name: Outcome("WRONG", detail) for case in members}


def settle(members: Sequence[Case]) -> dict[str, Outcome]:
    """A case is refused or wrong only if it is so alone."""
    outcomes = _apart(members)
    failed = [case for case in members if outcomes[case.name].kind != "agrees"]
    if len(members) > 1 and failed:
        size = -(-len(failed) // 4) if len(failed) == len(members) else 1
        for start in range(0, len(failed), size):
            outcomes |= settle(failed[start : start + size])
    return outcomes


@torch.no_grad()
def _models(found: list[Case]) -> Iterator[list[Case]]:
    """Cases that take the same sizes go together, as one that fixes a size fixes it for its whole model."""
    groups = collections.defaultdict(list)
    for index, case in enumerate(found):
        case.is_fixed = index % math.ceil(len(found) / _MOST_WITH_FREE_SIZES) > 0
        is_random = relative_error(case(case.inputs), case(case.inputs)) > 0
        sizes = case.is_fixed, *(_resized(case, *resizing) is None for resizing in _RESIZINGS)
        groups[case.name if is_random else sizes].append(case)
    for group in groups.values():
        yield from (
            group[start : start + _CASES_PER_MODEL] for start in range(0, len(group), _CASES_PER_MODEL)
        )


def sweep(
    pattern: str = "", share: float = 1.0, seed: int = 0, most: int | None = None
) -> Iterator[tuple[str, Outcome]]:
    """The outcome of each case in a seeded share of the entries that match `pattern`; `most` of each entry."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a forked process cannot use its parent's threads
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _outcomes(cases("nn.Conv2d", 1))  # loads what each process would otherwise load anew
            for entry in filter(re.compile(pattern).search, ENTRIES):
                if random.Random(f"{seed} {entry}").random() < share:
                    for members in _models(cases(entry, most)):
                        yield from settle(members).items()
    finally:
        torch.set_num_threads(threads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the entries' names")
    parser.add_argument("--share", type=float, default=1.0, help="of PyTorch's entries")
    parser.add_argument("--most", type=int, help="samples of each entry")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="give the reason of each refusal")
    options = parser.parse_args()
    onnxruntime.set_default_logger_severity(4)
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    entries = collections.defaultdict(set)
    for name, outcome in sweep(options.pattern, options.share, options.seed, options.most):
        database = "module_db" if re.match(r"nn\.[A-Z]", name) else "op_db"
        counts[database][outcome.kind] += 1
        entries[database].add(name.partition("[")[0])
        if outcome.kind == "WRONG" or (options.verbose and outcome.kind == "refused"):
            print(f"{name} {outcome.kind}: {outcome.detail[:400]}", flush=True)
    for database, count in counts.items():
        print(f"torch {torch.__version__}, {database}: {len(entries[database])} entries, {dict(count)}")
    failures = onnx_node_tests.run(options.pattern, verbose=options.verbose)
    sys.exit(bool(failures or any(count["WRONG"] for count in counts.values())))


if __name__ == "__main__":
    main()
