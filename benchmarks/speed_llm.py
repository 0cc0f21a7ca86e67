"""generate() on a lowered language model against llama.cpp and ik_llama.cpp, and against the memory limit.

    python benchmarks/speed_llm.py --llama-bench PATH [--ik-llama-bench PATH] [--model smollm2] [--types Q4_0]

The peers run our GGUF export of the same quantized model, and all three keep their cache in float16. Prefill is a
whole generate() call that reads 256 tokens and returns one. Decode is the time from its first new token to its last.
"""

from __future__ import annotations

import argparse
import copy
import math
import time
from collections.abc import Callable
from pathlib import Path

import speed_common as common
import torch
import transformers
import yardstick
from speed_llama_cpp import Peer
from torch import nn

import fxquant as fq
from fxquant.compat.transformers_api import cache_in, cache_name

PROMPT, NEW_TOKENS, LONG_CONTEXT, BATCH = 256, 48, 2048, 8
WORK = ("prefill", "decode", "long", "batch")
_COMMON = {
    "vocab_size": 49152,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}  # SmolLM2's tokens
# Models of random weights, on which no speed depends. The last three have the layers of Granite 3 1B-A400M,
# Qwen3.5 0.8B and LFM2 350M, the first two of them half as many.
SHAPES = {
    "llama-1b": {
        "model_type": "llama",
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 22,
        "num_key_value_heads": 4,
    },
    "moe": {
        "model_type": "qwen3_moe",
        "hidden_size": 1024,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_experts": 32,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "norm_topk_prob": True,
    },
    "delta-hybrid": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 12,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "conv-hybrid": {
        "model_type": "lfm2",
        "hidden_size": 1024,
        "intermediate_size": 6656,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
}


def source_of(name: str) -> str:
    return yardstick.GPT2 if name == "gpt2" else yardstick.LLM


def float_model(name: str) -> nn.Module:
    if name not in SHAPES:
        return transformers.AutoModelForCausalLM.from_pretrained(source_of(name), dtype=torch.float32)
    config = transformers.AutoConfig.for_model(**SHAPES[name], **_COMMON)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


class Clock:
    """A streamer that notes when each token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def prompts(length: int, batch: int) -> torch.Tensor:
    return torch.arange(100, 100 + batch * length).view(batch, length)


def generate(model: nn.Module, prompt: int, tokens: int, batch: int = 1, **options: object) -> None:
    ids = prompts(prompt, batch)
    model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, eos_token_id=None, **options
    )


def decoder(model: nn.Module, context: int, tokens: int = NEW_TOKENS, batch: int = 1) -> Callable[[], float]:
    """A contender that gives the seconds a step. Each round starts from a copy of one cache."""
    read = cache_in(model(prompts(context, batch)[:, :-1], logits_to_keep=1)) if context > 1 else None

    def contender() -> float:
        clock, cache = Clock(), {cache_name(): copy.deepcopy(read)}
        generate(model, context, tokens + 1, batch, streamer=clock, **cache)
        assert len(clock.times) == tokens + 2  # the prompt is streamed too
        return (clock.times[-1] - clock.times[1]) / tokens

    return contender


def streamed_bytes(quantized: nn.Module, lowered: nn.Module, context: int) -> int:
    """What one step must read: the weights, of the experts only those that a token takes, and the state."""
    weights, config = quantized.program.weights, quantized.config
    share = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)
    state = lowered.step_signature.state_types(batch=1, past=context + NEW_TOKENS // 2)
    cache = sum(math.prod(shape) * dtype.itemsize for shape, dtype in state)
    return cache + sum(int(x.nbytes * (share if "_experts_" in name else 1)) for name, x in weights.items())


def contenders(
    work: str, quantized: nn.Module, ours: nn.Module, peers: dict[str, Peer]
) -> tuple[str, dict[str, Callable[[], float]]]:
    """The work's name, and who gives the seconds for a token of it."""
    if work == "prefill":
        whole = common.timed(lambda: generate(ours, PROMPT, 1))
        theirs = {name: peer.prefill(PROMPT) for name, peer in peers.items()}
        return f"prefill of {PROMPT}", {"ours": lambda: whole() / PROMPT, **theirs}
    if work == "batch":
        theirs = {name: x.decode_batch(BATCH, 16, NEW_TOKENS) for name, x in peers.items() if not x.is_fork}
        return f"steps of {BATCH} sequences", {"ours": decoder(ours, 16, batch=BATCH), **theirs}
    context = min(LONG_CONTEXT, quantized.config.max_position_embeddings - 64) if work == "long" else 1
    limit = common.memory_limit(streamed_bytes(quantized, ours, context))
    theirs = {name: peer.decode(context, NEW_TOKENS) for name, peer in peers.items()}
    return f"decode at {context}", {"ours": decoder(ours, context), "limit": limit, **theirs}


def compare(options: argparse.Namespace, kind: str) -> None:
    recipe, folder = (
        fq.preset(f"gguf-{kind.lower()}", algorithms=[]),
        options.work / f"{options.model}-{kind}",
    )
    quantized = common.kept(folder, lambda: fq.quantize(float_model(options.model), recipe))
    if not (path := folder.with_suffix(".gguf")).exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(source_of(options.model))
        fq.export(quantized, path, tokenizer=tokenizer, verify=False)
    ours = fq.lower(quantized, cache_dtype=torch.float16)
    programs = {"llama.cpp": options.llama_bench, "ik": options.ik_llama_bench}
    peers = {name: Peer(x, name == "ik", path, options.threads) for name, x in programs.items() if x}
    for work in options.only:
        name, runners = contenders(work, quantized, ours, peers)
        times = common.interleave(runners, options.rounds)
        ratios = [f"{common.speedup(times, 'ours', peer):.2f}" if peer in times else "" for peer in programs]
        share = f"{common.speedup(times, 'ours', 'limit'):.0%}" if "limit" in times else ""
        common.row([options.model, kind, name, f"{1 / common.median(times, 'ours'):.0f}", *ratios, share])


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--model", choices=("smollm2", "gpt2", *SHAPES), default="smollm2")
    parser.add_argument("--types", nargs="+", default=["Q4_0"])
    parser.add_argument("--only", nargs="+", choices=WORK, default=WORK)
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's, built for this CPU")
    parser.add_argument("--ik-llama-bench", type=Path, help="ik_llama.cpp's, built for this CPU")
    options = parser.parse_args()
    common.start(options)
    ratios = ["Over llama.cpp", "Over ik_llama.cpp", "Of the memory limit"]
    common.row(["Model", "Type", "Work", "Tokens/s", *ratios], header=True)
    for kind in options.types:
        compare(options, kind)


if __name__ == "__main__":
    main()
