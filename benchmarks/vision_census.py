"""Takes the smallest model of each family in timm and torchvision, and transformers' detectors, through fxquant.

    python benchmarks/vision_census.py [LIBRARY/MODEL ...] [--failed]
    python benchmarks/vision_census.py --page

With no models it runs those that have no result yet. `--page` runs none, and writes docs/vision-models.md.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import gc
import json
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}

import onnxruntime
import torch
import vision_zoo  # before transformers, which would import torchvision its own way
from census_page import HOLDS
from isolation import in_own_process, record
from torch import Tensor
from vision_page import MARGIN, WORST_ERROR, Result, page

import fxquant as fq
from fxquant.compat.torch_api import tensors_in
from fxquant.models.module import program_modules
from fxquant.regions.module import RegionModel

ROOT = Path(__file__).parent.parent


def scores(output: object) -> Tensor:
    return tensors_in(output)[0]


def distance(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


class Trial:
    """The steps of one model, each of which raises where it does not hold."""

    def __init__(self, name: str, report: Callable[[Result], object]) -> None:
        self.name, self.report, self.result = name, report, Result()

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        self.result.step, start = name, time.process_time()
        self.report(self.result)  # in case the process is killed
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
        self.result.times[name] = round(time.process_time() - start, 1)
        for warning in caught:
            if "runs its own Python" in str(warning.message):
                raise AssertionError(warning.message)

    @torch.no_grad()
    def run(self) -> None:
        with self.step("build"):
            model, pictures = vision_zoo.build(self.name)
            batch = pictures(2, 1)
            one, expected = batch[:1], scores(model(batch[:1]))
            if not expected.isfinite().all():
                raise ValueError("Its results are not finite")
        with self.step("prepare"):
            prepared = fq.prepare(model, fq.preset("w8a8", algorithms=[]), batch)
        with self.step("convert"):
            quantized = fq.convert(fq.calibrate(prepared, [batch]))
            if isinstance(quantized, RegionModel):
                reasons = [e.detail for e in fq.inspect(quantized).events if e.step == "regions"]
                raise AssertionError(f"It is not one graph: {reasons[0]}")
            picture = next(program_modules(quantized)).program.signature.inputs[0]
            self.result.is_fixed = all(isinstance(dim, int) for dim in picture.dims[1:])
            converted = scores(quantized(one))
            self.result.error = float(f"{distance(converted, expected):.2g}")
            if not self.result.error < WORST_ERROR:
                raise AssertionError(f"Its results differ from the float model's by {self.result.error}")
        with self.step("lower"):
            self.compare(scores(fq.lower(quantized)(one)), converted)
        with self.step("save and load"), tempfile.TemporaryDirectory() as folder:
            fq.save(quantized, folder)
            if not torch.equal(scores(fq.load(folder)(one)), converted):
                raise AssertionError("The loaded model gives other results")
        with self.step("onnx"), tempfile.TemporaryDirectory() as folder:
            path, shapes = Path(folder, "model.onnx"), {picture.name: (1, None, None, None)}
            fq.export(quantized, path, input_shapes=shapes)
            session = onnxruntime.InferenceSession(path)
            given, *masks = session.get_inputs()
            feed = {mask.name: torch.ones_like(one[:, 0], dtype=torch.int64).numpy() for mask in masks}
            self.compare(torch.from_numpy(session.run(None, feed | {given.name: one.numpy()})[0]), converted)
        self.result.step = HOLDS

    def compare(self, actual: Tensor, converted: Tensor) -> None:
        """A code that falls the other way spreads, until the two are as far apart as two quantizations are."""
        if not (error := distance(actual, converted)) <= MARGIN * self.result.error:
            raise AssertionError(f"It differs from the converted model by {error:.2g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="LIBRARY/MODEL")
    parser.add_argument("--failed", action="store_true", help="Also run those that did not hold.")
    parser.add_argument("--page", action="store_true", help="Write the page from the results so far.")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "vision_census.json")
    arguments = parser.parse_args()
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    rows = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    results = {name: Result(**fields) for name, fields in rows.items()}
    names = arguments.models or vision_zoo.names(arguments.results.with_name("vision_models.json"))
    if arguments.page:
        (ROOT / "docs" / "vision-models.md").write_text(page(names, results), encoding="utf-8")
        return
    done = {name for name, result in results.items() if result.step == HOLDS or not arguments.failed}
    names = arguments.models or [name for name in names if name not in done]
    torch.set_num_threads(1)
    if len(names) > 1:  # what the first run imports and compiles, the others inherit
        Trial("timm/test_resnet", lambda _: None).run()
    gc.freeze()
    for name in names:
        result = in_own_process(lambda report, name=name: Trial(name, report), Trial.run, Result())
        print(f"## {name}: {result.step} {result.error} {result.times} {result.reason}", flush=True)
        record(arguments.results, name, dataclasses.asdict(result))


if __name__ == "__main__":
    main()
