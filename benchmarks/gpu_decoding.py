"""generate() on a lowered w4a16 model against transformers' compiled bfloat16, on a GPU.

    python benchmarks/gpu_decoding.py [--layers 16] [--batch 1] [--prompt 128] [--tokens 128]

The model has Llama-3-8B's shape and random weights. transformers runs it with a static cache, torch.compile and CUDA
graphs, in a process of its own, which compiles while this one quantizes. Then the two take turns. A token's time is
that of a whole generate() call, less that of a call that stops after the prompt, over the steps between them.
By default it has half of its 32 layers, since each of them is compiled anew.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import functools
import json
import multiprocessing
import statistics
import time
from collections.abc import Mapping
from typing import NamedTuple

import speed_common as common
import torch
import transformers
from gpu_solving import LLAMA_3_8B
from torch import nn

import fxquant as fq
from fxquant.compat.transformers_api import cache_name


class Case(NamedTuple):
    device: torch.device
    sizes: tuple[tuple[str, int], ...]
    batch: int
    prompt: int
    tokens: int


def float_model(case: Case) -> nn.Module:
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    config = transformers.LlamaConfig(**dict(case.sizes), eos_token_id=None)
    with case.device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def seconds_a_token(model: nn.Module, case: Case, cache: transformers.StaticCache | None = None) -> float:
    ids = torch.arange(case.batch * case.prompt, device=case.device).view(case.batch, -1)
    ids %= model.config.vocab_size
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, cache_name(): cache}

    def seconds(count: int) -> float:
        if cache is not None:
            cache.reset()
        begin = time.perf_counter()
        result = model.generate(ids, **options, max_new_tokens=count).cpu()
        assert result.shape[1] == case.prompt + count
        return time.perf_counter() - begin

    return (seconds(case.tokens + 1) - seconds(1)) / case.tokens


@functools.cache
def _compiled(case: Case) -> tuple[nn.Module, transformers.StaticCache]:
    """generate() compiles its steps by itself, once it is given such a cache."""
    model = float_model(case)
    return model, transformers.StaticCache(model.config, max_cache_len=case.prompt + case.tokens + 1)


def compiled_seconds(case: Case) -> float:
    model, cache = _compiled(case)
    return seconds_a_token(model, case, cache)


def is_compiled_with_graphs() -> bool:
    counts = torch._dynamo.utils.counters
    return bool(counts["stats"]["unique_graphs"]) and not counts["inductor"]["cudagraph_skips"]


def lowered_model(case: Case) -> nn.Module:
    return fq.lower(fq.quantize(float_model(case), fq.preset("w4a16", algorithms=[])))


def measure(
    device: torch.device | str,
    *,
    layers: int = 16,
    batch: int = 1,
    prompt: int = 128,
    tokens: int = 128,
    rounds: int = 3,
    shape: Mapping[str, int] = LLAMA_3_8B,
) -> dict[str, object]:
    """The calling script needs a `__main__` guard, since the other process imports it."""
    case = Case(torch.device(device), (*shape.items(), ("num_hidden_layers", layers)), batch, prompt, tokens)
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer:
        compiling = peer.submit(compiled_seconds, case)
        ours = lowered_model(case)
        seconds_a_token(ours, case)
        compiling.result()
        contenders = {
            "ours": lambda: seconds_a_token(ours, case),
            "compiled": lambda: peer.submit(compiled_seconds, case).result(),
        }
        times = common.interleave(contenders, rounds)
        has_graphs = peer.submit(is_compiled_with_graphs).result()
    events = ours.program.events
    return {
        "layers": layers,
        "batch": batch,
        "prompt": prompt,
        "tokens": tokens,
        "w4a16_ms_a_token": 1000 * statistics.median(times["ours"]),
        "compiled_bfloat16_ms_a_token": 1000 * statistics.median(times["compiled"]),
        "speedup": common.speedup(times, "ours", "compiled"),
        "bfloat16_is_compiled_with_cuda_graphs": has_graphs,
        "fallbacks": sorted(
            {event.detail for event in events if event.outcome in ("fallback", "simulation")}
        ),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    for name in ("layers", "batch", "prompt", "tokens", "rounds"):
        parser.add_argument(f"--{name}", type=int, default=argparse.SUPPRESS)
    print(json.dumps(measure(**vars(parser.parse_args())), indent=2))
