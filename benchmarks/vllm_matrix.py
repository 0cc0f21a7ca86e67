"""Every preset in every checkpoint format that vLLM reads, through vLLM's own loaders, on tiny random models.

    python benchmarks/vllm_matrix.py [--write] [--only PATTERN]

It needs FXQUANT_VLLM_PYTHON, which .ci/consumers sets. A case fails if vLLM refuses it or computes other logits, unless
fxquant refused it or said so before calibration; and if fxquant said so wrongly. --write puts the tables into
docs/vllm.md. --only is a regular expression for the cases' labels.
"""

from __future__ import annotations

import os

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")

import argparse
import contextlib
import functools
import gc
import io
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import in_vllm
import torch
import vllm_models
from torch import Tensor, nn

import fxquant as fq
from fxquant import frontends
from fxquant.backends.checkpoints.target import CheckpointTarget
from fxquant.backends.exports.layerwise import ReferenceRun
from fxquant.config.presets import PRESETS
from fxquant.config.targets import export_formats
from fxquant.ir.program import Program

PAGE = Path(__file__).parents[1] / "docs" / "vllm.md"
# In float32 only a code that flips moves the logits; in bfloat16 many flip.
TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 0.03}
DATA = list(torch.randint(3, 192, (2, 1, 32), generator=torch.Generator().manual_seed(1)))
# Beside the presets: Quark's names for schemes that no preset has, and each KV cache.
NPU_PRESETS = ("xint8", "a16w8", "bf16")  # no checkpoint holds them
OTHER_SCHEMES = ("int4_wo_128", "int8", "w_fp8", "fp8, fp8 cache", "w4a16, fp8 cache", "w8a8, int8 cache")
FAMILY_SCHEMES = ("w4a16", "w8a8", "fp8-block")
# A mode restates one format's checkpoint as another's. By format and mode, the schemes that it is for.
MODES = {
    ("quark", "awq"): ("w4a16", "w3a16", "w2a16", "int4_wo_128"),
    ("quark", "fp8"): ("fp8", "fp8, fp8 cache", "fp8-block"),
}

SERVED, NOT_HELD, NOT_SERVED = "yes", "-", "no"
# What a warning's words promise, and the table's name for that.
FLAG, FLOAT_INPUTS = "with a flag", "float inputs"
_VERDICTS = {
    "vLLM will not serve": NOT_SERVED,
    "--kv-cache-dtype fp8": FLAG,
    "with float inputs, as": FLOAT_INPUTS,
}


class Case(NamedTuple):
    model: str
    scheme: str
    format: str
    mode: str | None = None

    @property
    def way(self) -> str:
        return f"{self.format} as {self.mode}" if self.mode else self.format

    @property
    def label(self) -> str:
        return f"{self.model} | {self.scheme} | {self.way}"

    def config(self) -> fq.Config:
        name, _, cache = self.scheme.removesuffix(" cache").partition(", ")
        return fq.preset(name, algorithms=[], kv_cache=cache or None, target=self.format)


@dataclass
class Outcome:
    case: Case
    verdict: str  # what fxquant said before calibration
    job: in_vllm.Job | None = None
    expected: Tensor | None = None
    tolerance: float = 0.0
    distance: float | None = None
    fault: str | None = None

    def again(self, job: in_vllm.Job) -> Outcome:
        """The same expectation, of other files or options."""
        return Outcome(self.case, self.verdict, job, self.expected, self.tolerance)

    def judge(self, served: in_vllm.Served) -> None:
        if served.logits is None:
            self.fault = None if self.verdict == NOT_SERVED else served.error
            return
        assert self.expected is not None
        self.distance = distance(served.logits, self.expected)
        if self.verdict == NOT_SERVED:
            self.fault = "vLLM loads it, though fxquant said that it would not"
        elif not self.distance <= self.tolerance:
            self.fault = f"its logits differ by {self.distance:.2g}, over {self.tolerance:.2g}"


def distance(actual: Tensor, expected: Tensor) -> float:
    """Relative, and the upper quartile over the tokens: a flipped code or route moves one token far."""
    return float(
        ((actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)).quantile(0.75)
    )


def formats() -> list[str]:
    return [name for name, target in export_formats().items() if isinstance(target, CheckpointTarget)]


def schemes() -> list[str]:
    own = (name for name in PRESETS if fq.preset(name).target is None and name not in NPU_PRESETS)
    return [*own, *OTHER_SCHEMES]


def cases() -> Iterator[Case]:
    for model in vllm_models.SHAPES:
        yield from (Case(model, scheme, format) for scheme in schemes() for format in formats())
        yield from (Case(model, scheme, *way) for way, own in MODES.items() for scheme in own)
    for model in vllm_models.FAMILIES:
        yield from (Case(model, scheme, format) for scheme in FAMILY_SCHEMES for format in formats())


def verdict_of(said: Sequence[str]) -> str:
    return next((name for words, name in _VERDICTS.items() if any(words in text for text in said)), SERVED)


_model = functools.cache(vllm_models.build)
_trace = functools.cache(frontends.capture)


def _traced_once(model: nn.Module, example: object) -> Program:
    """Tracing is most of a case's time, and is the same for every scheme."""
    return _trace(model).copy()


def export(case: Case, folder: Path) -> Outcome:
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("always")
        try:
            with mock.patch.object(frontends, "capture", _traced_once):
                prepared = fq.prepare(_model(case.model), case.config(), regions=False)
        except fq.ConfigError:
            return Outcome(case, NOT_HELD)
        verdict = verdict_of([str(warning.message) for warning in caught])
        quantized = fq.convert(fq.calibrate(prepared, DATA))
        try:
            fq.export(quantized, folder, case.format, **({"custom_mode": case.mode} if case.mode else {}))
        except fq.ExportError as error:
            return Outcome(case, verdict, fault=f"refused after the work: {error}")
    return expect(case, verdict, quantized, folder)


def _is_sharp(case: Case) -> bool:
    """In 16 bits, or after a recurrence, so many codes flip that each side rounds the inputs in its own way."""
    return _model(case.model).dtype is torch.float32 and case.model not in vllm_models.HYBRIDS


@torch.no_grad()
def expect(case: Case, verdict: str, quantized: nn.Module, folder: Path) -> Outcome:
    def run() -> list[Tensor]:
        return [quantized(DATA[0]).logits[0]]

    (rounded,), dtype = run(), _model(case.model).dtype
    (unrounded,) = ReferenceRun(run, torch.float32, None).results
    tolerance = TOLERANCES[dtype]
    if not _is_sharp(case):
        tolerance += 1.5 * distance(unrounded, rounded)
    options = {"dtype": "float32"} if dtype is torch.float32 else {}
    options |= {"kv_cache_dtype": "fp8"} if verdict == FLAG else {}
    expected = unrounded if verdict == FLOAT_INPUTS else rounded
    return Outcome(case, verdict, in_vllm.Job(folder, DATA[0][0], options), expected, tolerance)


def serve(outcomes: Sequence[Outcome]) -> None:
    written = [outcome for outcome in outcomes if outcome.job]
    for outcome, served in zip(written, in_vllm.serve([x.job for x in written if x.job]), strict=True):
        outcome.judge(served)


def _table(columns: Sequence[str], rows: Mapping[str, Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *([name, *cells] for name, cells in rows.items())]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def schemes_table(verdicts: Mapping[Case, str]) -> str:
    ways = [*((format, None) for format in formats()), *MODES]

    def cell(scheme: str, format: str, mode: str | None) -> str:
        dense, experts = (
            verdicts.get(Case(model, scheme, format, mode), NOT_HELD) for model in ("dense", "experts")
        )
        return dense if dense == experts else f"{dense}; with experts, {experts}"

    rows = {
        re.sub(r"^[^,]+", r"`\g<0>`", scheme): [cell(scheme, *way) for way in ways] for scheme in schemes()
    }
    return _table(["Scheme", *(Case("", "", *way).way for way in ways)], rows)


def _families_table(verdicts: Mapping[Case, str]) -> str:
    def cell(model: str, scheme: str) -> str:
        return (
            ", ".join(name for name in formats() if verdicts[Case(model, scheme, name)] == SERVED) or NOT_HELD
        )

    rows = {model: [cell(model, scheme) for scheme in FAMILY_SCHEMES] for model in vllm_models.FAMILIES}
    return _table(["Model", *(f"`{scheme}`" for scheme in FAMILY_SCHEMES)], rows)


def _results_table(outcomes: Sequence[Outcome]) -> str:
    rows = {
        "Refused by fxquant before calibration": [str(sum(x.verdict == NOT_HELD for x in outcomes)), "", ""],
        "Refused by vLLM, as fxquant had warned": [
            str(sum(x.verdict == NOT_SERVED for x in outcomes)),
            "",
            "",
        ],
    }
    for name, is_sharp in (("Served, in float32", True), ("Served, in bfloat16 or with a recurrence", False)):
        own = [x for x in outcomes if x.distance is not None and _is_sharp(x.case) == is_sharp]
        worst = max(own, key=lambda x: (x.distance or 0) / x.tolerance)
        rows[name] = [str(len(own)), f"{worst.distance:.2g}", f"{worst.tolerance:.2g}"]
    return _table(["Outcome", "Cases", "The distance nearest to its tolerance", "That tolerance"], rows)


def write_page(outcomes: Sequence[Outcome]) -> None:
    text = PAGE.read_text(encoding="utf-8")
    verdicts = {outcome.case: outcome.verdict for outcome in outcomes}
    tables = {
        "schemes": schemes_table(verdicts),
        "families": _families_table(verdicts),
        "results": _results_table(outcomes),
    }
    for name, table in tables.items():
        start = f"<!-- {name}: written by benchmarks/vllm_matrix.py -->\n"
        before, _, rest = text.partition(start)
        text = f"{before}{start}{table}\n{rest[rest.index('<!-- end -->') :]}"
    PAGE.write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--write", action="store_true")
    choice.add_argument("--only", default="")
    arguments = parser.parse_args()
    if in_vllm.PYTHON_VARIABLE not in os.environ:
        parser.error(f"Set {in_vllm.PYTHON_VARIABLE} to a Python that has vLLM. .ci/consumers installs one.")
    with tempfile.TemporaryDirectory() as scratch:
        gc.freeze()  # or else each collection would walk all the libraries
        chosen = (case for case in cases() if re.search(arguments.only, case.label))
        outcomes = [export(case, Path(scratch, str(number))) for number, case in enumerate(chosen)]
        serve(outcomes)
    for outcome in outcomes:
        measured = "" if outcome.distance is None else f", {outcome.distance:.1e} of {outcome.tolerance:.1e}"
        fault = f"  FAULT: {' '.join(outcome.fault.split())[:300]}" if outcome.fault else ""
        print(f"{outcome.case.label}: {outcome.verdict}{measured}{fault}")
    if faults := sum(bool(outcome.fault) for outcome in outcomes):
        sys.exit(f"{faults} of {len(outcomes)} cases are faulty.")
    if arguments.write:
        write_page(outcomes)


if __name__ == "__main__":
    main()
