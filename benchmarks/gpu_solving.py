"""How long the default `w4a16` recipe takes on a GPU, for a random model of Llama-3-8B's shape.

    python benchmarks/gpu_solving.py [--device cuda] [--depths 1 3] [--windows 128] [--tokens 2048]

Each depth is one whole `fq.quantize`, of a model that starts in the host's memory. The full depth's time lies on the
line through the two, plus what a process pays only once, such as compiling the kernels.
"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers

import fxquant as fq

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "num_hidden_layers": 32,
}
_WARM_UP = {"intermediate_size": 512, "vocab_size": 1024, "num_hidden_layers": 1}


def random_model(shape: Mapping[str, int], device: torch.device) -> torch.nn.Module:
    """It is drawn on the device, where that takes no time."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**shape)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().cpu()


def timed_run(shape: Mapping[str, int], windows: int, tokens: int, device: torch.device) -> dict[str, Any]:
    model = random_model(shape, device)
    batches = [{"input_ids": ids} for ids in torch.randint(shape["vocab_size"], (windows, 1, tokens))]
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    start = time.perf_counter()
    quantized = fq.quantize(model, "w4a16", batches, device=device)
    torch.get_device_module(device).synchronize(device)
    seconds, events = time.perf_counter() - start, fq.inspect(quantized).events
    return {
        "layers": shape["num_hidden_layers"],
        "seconds": seconds,
        "refitted_weights": sum(event.detail == "refit" for event in events),
        "fallbacks": [str(event) for event in events if event.outcome == "fallback"],
        "peak_gib": torch.cuda.max_memory_allocated(device) / 2**30 if device.type == "cuda" else None,
    }


def measure(
    device: torch.device | str,
    shape: Mapping[str, int] = LLAMA_3_8B,
    depths: Sequence[int] = (1, 3),
    windows: int = 128,
    tokens: int = 2048,
) -> dict[str, Any]:
    device = torch.device(device)
    small = {name: min(size, _WARM_UP.get(name, size)) for name, size in shape.items()}
    once = timed_run(small, min(windows, 4), tokens, device)["seconds"]
    # The deeper one goes first, so that what the warm-up missed can only raise the projection.
    more, few = (
        timed_run({**shape, "num_hidden_layers": depth}, windows, tokens, device)
        for depth in sorted(depths, reverse=True)
    )
    each = (more["seconds"] - few["seconds"]) / (more["layers"] - few["layers"])
    return {
        "shape": dict(shape),
        "windows": windows,
        "tokens": tokens,
        "warm_up_seconds": once,
        "runs": [few, more],
        "seconds_a_layer": each,
        "projected_seconds": once + more["seconds"] + each * (shape["num_hidden_layers"] - more["layers"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--depths", type=int, nargs=2, default=(1, 3))
    parser.add_argument("--windows", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=2048)
    print(json.dumps(measure(**vars(parser.parse_args())), indent=1))


if __name__ == "__main__":
    main()
