"""Checks every recipe and kernel on a GPU against the CPU, times solving and decoding, and writes one JSON file.

    python benchmarks/gpu_check.py [--device cuda] [--output gpu_check.json] [--only PART ...]

It needs no network, and ends within eight minutes. A part is "layer", "solving", "decoding", "recipes" or one recipe.
Each has a process of its own, since a kernel's fault spoils all later work in one. The exit status is 1 if any failed.
"""

from __future__ import annotations

import os

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1")

import argparse
import functools
import json
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import gpu_decoding
import gpu_layer
import gpu_recipes
import gpu_solving
import torch

Result = dict[str, Any]

# Each part must have ended by this many seconds from the start, so one that is quick leaves its time to the next.
_RECIPES_END = 200
_TIMINGS = {
    "layer": (gpu_layer.measure, 240),
    "solving": (gpu_solving.measure, 350),
    "decoding": (gpu_decoding.measure, 465),
}
_MOST_WORKERS = 14

_processes = multiprocessing.get_context("forkserver")


def _serve(part: Callable[[], Result], connection: Connection) -> None:
    try:
        connection.send({"passed": True} | part())
    except Exception:
        connection.send({"passed": False, "error": traceback.format_exc()})


def run(part: Callable[[], Result], deadline: float) -> Result:
    start, (ours, theirs) = time.monotonic(), _processes.Pipe()
    result: Result = {"passed": False, "error": "Its time ran out."}
    if start < deadline:
        process = _processes.Process(target=_serve, args=(part, theirs))
        process.start()
        theirs.close()
        try:
            if ours.poll(deadline - start):
                result = ours.recv()
        except EOFError:
            result["error"] = "Its process died."
        process.kill()
        process.join()
    return result | {"wall_seconds": round(time.monotonic() - start, 1)}


def main() -> int:
    start, recipes = time.monotonic(), list(gpu_recipes.cases())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--output", type=Path, default="gpu_check.json")
    parts = ["recipes", *_TIMINGS]
    parser.add_argument("--only", nargs="+", choices=[*parts, *recipes], default=parts, metavar="PART")
    options = parser.parse_args()
    device, only = options.device, options.only
    if (device.type == "cuda" or not _TIMINGS.keys().isdisjoint(only)) and not torch.cuda.is_available():
        parser.error(
            "PyTorch finds no CUDA or ROCm GPU. `--device cpu --only w4a16` tries this script without one."
        )
    report: Result = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "versions": {name: metadata.version(name) for name in ("torch", "transformers")},
        "parts": {},
    }
    options.output.write_text(json.dumps(report))

    def record(name: str, result: Result) -> None:
        report["parts"][name] = result
        options.output.write_text(json.dumps(report, indent=1))
        print(name, "passed" if result["passed"] else f"FAILED {result.get('error', result)}", flush=True)

    _processes.set_forkserver_preload(["gpu_recipes", "transformers.models.llama.modeling_llama"])
    names = [name for name in recipes if name in only or "recipes" in only]
    checks = [functools.partial(gpu_recipes.check, name, device) for name in names]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_WORKERS)) as pool:
        results = pool.map(functools.partial(run, deadline=start + _RECIPES_END), checks)
        for name, result in zip(names, results, strict=True):
            record(name, result)
    for name, (measure, end) in _TIMINGS.items():
        if name in only:
            record(name, run(functools.partial(measure, device), start + end))
    return int(not all(result["passed"] for result in report["parts"].values()))


if __name__ == "__main__":
    sys.exit(main())
