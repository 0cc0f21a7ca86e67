"""Takes every causal language model type in transformers, and every image-text type, through fxquant.

    python benchmarks/census.py [TYPE ...] [--failed] [--device cuda]
    python benchmarks/census.py --page
    python benchmarks/census.py --recipe PRESET [TYPE ...]

With no types it runs those that have no result yet. `--page` runs none, and writes docs/architectures.md.
`--recipe` instead tries a preset's whole recipe on each type, and only prints.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import gc
import json
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}

import torch
import transformers
from census_models import TYPES, Call, Subject, build, generate
from census_page import HOLDS, LENGTHS, RIGHT, TOLERANCE, Result, page
from isolation import in_own_process, record
from torch import Tensor, nn

import fxquant as fq
from fxquant.compat.transformers_api import cache_argument
from fxquant.models.module import program_modules
from fxquant.models.towers import towers_of
from fxquant.regions.module import RegionModel, regions_of

ROOT = Path(__file__).parent.parent
_FALLBACK = re.compile("runs its own Python|recomputes every step")


class Trial:
    """The steps of one type, each of which raises where it does not hold.

    Unless it `is_strict`, the model is quantized as by default, and Python may stand in for a graph or its cache.
    """

    def __init__(
        self, name: str, report: Callable[[Result], object], *, is_strict: bool = True, device: str = "cpu"
    ) -> None:
        self.device = device
        self.name, self.report, self.result, self.is_strict = name, report, Result(), is_strict

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        self.result.step = name
        self.report(self.result)  # in case the process is killed
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
        for warning in caught if self.is_strict else ():
            if issubclass(warning.category, fq.FxQuantWarning) and _FALLBACK.search(str(warning.message)):
                raise AssertionError(warning.message)

    def run(self) -> None:
        with self.step("build"):
            subject = build(self.name)
            model, calls, prompts = subject.model.to(self.device), _calls(subject), _prompts(subject)
            outputs = [model(**call).logits for call in calls]
            steps = [generate(model, prompt) for prompt in prompts]
            if not all(x.isfinite().all() for x in steps):
                raise ValueError("Its logits are not finite")
        with self.step("quantize"):
            text = None if self.is_strict and not model.config.is_encoder_decoder else subject.text(2, 7)
            example = subject.with_picture(7) if subject.picture else text
            is_split = bool(subject.picture) and not model.config.is_encoder_decoder
            config = fq.preset("w8a16", algorithms=[])
            quantized = fq.quantize(
                model, config, example_inputs=example, regions=is_split or not self.is_strict
            )
            self.result.quantized = round(fq.inspect(quantized).quantized_fraction, 2)
            self.result.has_picture = bool(subject.picture)
            if self.is_strict:
                _require_graphs(quantized, model)
        with self.step("lengths"):
            self.compare_calls(quantized, calls, outputs)
        with self.step("cache"):
            self.compare_steps(quantized, prompts, steps)
        with self.step("lower"):
            lowered = fq.lower(quantized, round_activations=False)
            self.compare_calls(lowered, calls, outputs)
            self.compare_steps(lowered, prompts, steps)
        with self.step("save and load"), tempfile.TemporaryDirectory() as folder:
            fq.save(quantized, folder)
            self.compare_steps(fq.load(folder).to(self.device), prompts, steps)
        self.result.step = HOLDS

    def run_recipe(self, preset: str) -> None:
        """Its rewrites, calibration and solvers must end, and leave logits that still resemble the float ones."""
        with self.step("build"):
            subject = build(self.name)
            subject.model.to(self.device)
            batch = subject.with_picture if subject.picture else functools.partial(subject.text, 4)
            held_out, *data = map(batch, (23, 32, 31))
            expected = subject.model(**held_out).logits[0]
        with self.step("recipe"):
            actual = fq.quantize(subject.model, preset, data)(**held_out).logits[0]
            error = float((actual - expected).norm() / expected.norm())
            if not error < 0.9:
                raise AssertionError(f"Its logits differ from the float model's by {error:.2g}")
        self.result.step, self.result.reason = HOLDS, f"{error:.2g}"

    def compare_calls(self, model: nn.Module, calls: list[Call], outputs: list[Tensor]) -> None:
        for call, expected in zip(calls, outputs, strict=True):
            actual, where = model(**call).logits, f"at {expected.shape[1]} tokens"
            is_token = call.get("attention_mask", torch.ones(())).bool()
            if is_token.shape == expected.shape[:2]:
                actual, expected = actual[is_token], expected[is_token]
            self.compare(actual, expected, where)

    def compare_steps(self, model: nn.Module, prompts: list[Call], steps: list[Tensor]) -> None:
        for prompt, expected in zip(prompts, steps, strict=True):
            self.compare(generate(model, prompt), expected, "in generate()")
        signatures = (getattr(run, "step_signature", run.program.signature) for run in program_modules(model))
        if self.is_strict and not any(signature.states for signature in signatures):
            raise AssertionError("No graph keeps a cache")

    def compare(self, actual: Tensor, expected: Tensor, where: str) -> None:
        error = float((actual - expected).norm() / expected.norm())
        if not error <= TOLERANCE:
            raise AssertionError(f"Its logits differ from the float model's by {error:.1g} {where}")
        self.result.error = max(self.result.error, float(f"{error:.0e}"))


def _calls(subject: Subject) -> list[Call]:
    if subject.picture:
        return [subject.with_picture(length) for length in (3, 70)]
    return [subject.text(*sizes) for sizes in LENGTHS]


def _prompts(subject: Subject) -> list[Call]:
    return [subject.with_picture(12)] if subject.picture else [subject.text(2, 12), subject.text(1, 1)]


def _require_graphs(quantized: nn.Module, model: nn.Module) -> None:
    """Each block that takes a cache must be inside a graph, or in a tower."""
    if not isinstance(quantized, RegionModel):
        return
    covered = tuple(f"{path}." for path in (*regions_of(quantized), *towers_of(model)))
    reasons = {e.subject: e.detail for e in fq.inspect(quantized).events if e.step == "regions"}
    for path, module in model.named_modules():
        if (
            path.rpartition(".")[2].isdigit()
            and cache_argument(module)
            and not f"{path}.".startswith(covered)
        ):
            raise AssertionError(f"{type(module).__name__} {reasons.get(path, 'stays Python')}")


def result_of(name: str, *, is_strict: bool = True, recipe: str | None = None, device: str = "cpu") -> Result:
    run = functools.partial(Trial.run_recipe, preset=recipe) if recipe else Trial.run
    make = functools.partial(Trial, name, is_strict=is_strict, device=device)
    return in_own_process(make, run, Result(), limits_memory=device == "cpu")


def read(file: Path) -> dict[str, Result]:
    rows = json.loads(file.read_text()) if file.exists() else {}
    return {name: Result(**fields) for name, fields in rows.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE")
    parser.add_argument("--failed", action="store_true", help="Also run those that did not hold.")
    parser.add_argument("--page", action="store_true", help="Write the page from the results so far.")
    parser.add_argument("--recipe", choices=fq.PRESETS, metavar="PRESET")
    parser.add_argument("--device", default="cpu", help="Where the model is. Give each its own --results.")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "census.json")
    arguments = parser.parse_args()
    if unknown := set(arguments.types) - set(TYPES):
        parser.error(f"transformers has no such language model type: {', '.join(sorted(unknown))}")
    results = {} if arguments.recipe else read(arguments.results)
    if arguments.page:
        (ROOT / "docs" / "architectures.md").write_text(page(results), encoding="utf-8")
        return
    done = {name for name, result in results.items() if result.step == HOLDS or not arguments.failed}
    names = arguments.types or [name for name in TYPES if name not in done]
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    torch.backends.cudnn.allow_tf32 = False
    run = functools.partial(result_of, device=arguments.device)
    # The others inherit what the first run imports and compiles. A fork cannot inherit CUDA.
    if len(names) > 1 and arguments.device == "cpu":
        Trial("llama", lambda _: None).run()
    gc.freeze()
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    for name in names:
        if arguments.recipe:
            result = run(name, is_strict=False, recipe=arguments.recipe)
            print(f"## {name}: {result.step} ({result.seconds} s) {result.reason}", flush=True)
            continue
        result = run(name)
        if result.step not in (HOLDS, "build"):
            other = run(name, is_strict=False)
            result.by_default = RIGHT if other.step == HOLDS else f"Fails at {other.step}: {other.reason}"
        print(
            f"## {name}: {result.step} ({result.seconds} s) {result.reason} | {result.by_default}", flush=True
        )
        record(arguments.results, name, dataclasses.asdict(result))


if __name__ == "__main__":
    main()
