"""SmolVLM's KL divergence from float on held-out chats with pictures, with embedding and head in float.

    python benchmarks/accuracy_vlm.py DATA WORK w4a16 w4a16:none w4a16:auto:w8a16

Each run is SCHEME[:ALGORITHMS[:TOWER]]. ALGORITHMS is "auto" (the default), "none", or names joined by "+".
It prints one JSON line a run. CPU time is one thread's, for all of `fq.quantize`, with tracing and the tower's runs.
benchmarks/peers/run_llmcompressor_vlm.py takes the same chats from WORK.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import time
from pathlib import Path

import picture_chats
import torch

import fxquant as fq


def config_for(run: str) -> fq.Config:
    scheme, algorithms, tower = (*run.split(":"), "", "")[:3]
    named = {"": None, "auto": None, "none": []}.get(algorithms, algorithms.split("+"))
    group_size = picture_chats.GROUP_SIZE if scheme.startswith(("w2", "w3", "w4")) else None
    config = fq.preset(scheme, group_size=group_size, algorithms=named, tower=tower or "float")
    in_float = dict.fromkeys((fq.Role.embedding, fq.Role.head), fq.QuantizationConfig())
    return dataclasses.replace(config, role_quant_config=config.role_quant_config | in_float)


def measure(run: str, data: Path, work: Path) -> dict[str, object]:
    config, model, processor = config_for(run), picture_chats.float_model(), picture_chats.load_processor()
    chats = [chat.messages for chat in picture_chats.chats(data, work, "calibration")]
    start = time.process_time()
    quantized = fq.quantize(model, config, chats, processor=processor)
    seconds = round(time.process_time() - start)
    report = fq.inspect(quantized)
    runs_tower = config.role_quant_config[fq.Role.tower] != fq.QuantizationConfig()
    return {
        "run": run,
        "layers": sum(not layer.weight.startswith("float") for layer in report.layers),
        "recipe": sorted({event.detail for event in report.events if event.subject == "the recipe"}),
        "cpu_seconds": seconds,
    } | picture_chats.score(quantized, data, work, runs_tower=runs_tower)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("runs", nargs="+")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for run in arguments.runs:
        print(json.dumps(measure(run, arguments.data, arguments.work)), flush=True)


if __name__ == "__main__":
    main()
