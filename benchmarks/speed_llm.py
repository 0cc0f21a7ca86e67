"""generate() on a lowered language model against llama.cpp, and against the memory limit.

    python benchmarks/speed_llm.py [--model smollm2 | gpt2 | llama-1b] [--types Q4_0 Q4_1 Q8_0]

Prefill is a whole generate() call that reads 256 tokens and returns one. Decode is the time from its first
new token to its last. llama.cpp runs with and without flash attention, and the faster counts.
"""

from __future__ import annotations

import argparse
import copy
import functools
import math
import time
from collections.abc import Callable

import speed_common as common
import torch
import transformers
import yardstick
from torch import nn

import fxquant as fq
from fxquant.compat.transformers_api import cache_in, cache_name

PROMPT, NEW_TOKENS, LONG_CONTEXT = 256, 48, 2048


def float_model(name: str) -> nn.Module:
    if name != "llama-1b":
        source = {"smollm2": yardstick.LLM, "gpt2": yardstick.GPT2}[name]
        return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    shape = {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 22,
        "num_key_value_heads": 4,
    }
    config = transformers.LlamaConfig(**shape, max_position_embeddings=4096, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


class Clock:
    """A streamer that notes when each token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate(model: nn.Module, prompt: int, tokens: int, **options: object) -> None:
    ids = torch.arange(100, 100 + prompt)[None]
    model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, eos_token_id=None, **options
    )


def decoder(model: nn.Module, context: int, tokens: int = NEW_TOKENS) -> Callable[[], float]:
    """A contender that gives the seconds a token. Each round starts from a copy of one cache."""
    read = cache_in(model(torch.arange(100, 99 + context)[None], logits_to_keep=1)) if context > 1 else None

    def contender() -> float:
        generate(
            model, context, tokens + 1, streamer=(clock := Clock()), **{cache_name(): copy.deepcopy(read)}
        )
        assert len(clock.times) == tokens + 2  # the prompt is streamed too
        return (clock.times[-1] - clock.times[1]) / tokens

    return contender


def streamed_bytes(quantized: nn.Module, lowered: nn.Module, context: int) -> int:
    """What one step must read: the weights, and `context` tokens of the cache."""
    program = quantized.program
    state = lowered.step_signature.state_types(batch=1, past=context + NEW_TOKENS // 2)
    cache = sum(math.prod(shape) * dtype.itemsize for shape, dtype in state)
    return sum(weight.nbytes for weight in program.weights.values()) + cache


def compare(options: argparse.Namespace, kind: str) -> None:
    import speed_llama_cpp

    recipe = fq.preset(f"gguf-{kind.lower()}", algorithms=[])
    quantized = common.kept(
        options.work / f"{options.model}-{kind}", lambda: fq.quantize(float_model(options.model), recipe)
    )
    ours = fq.lower(quantized, cache_dtype=torch.float16 if options.half_cache else None)
    path = options.work / f"{options.model}-{kind}.gguf"
    if not path.exists():
        speed_llama_cpp.write_model(quantized.config, kind, path)
    longest = min(LONG_CONTEXT, quantized.config.max_position_embeddings - 64)
    for context in options.contexts or (0, 1, longest):  # zero stands for prefill
        peers = [
            speed_llama_cpp.Peer(path, options.threads, max(context, PROMPT) + 64, flash)
            for flash in (False, True)
        ]
        if context:
            contenders = {"ours": decoder(ours, context)}
            contenders["limit"] = common.memory_limit(streamed_bytes(quantized, ours, context))
            contenders |= {
                str(i): functools.partial(peer.decode, context, NEW_TOKENS) for i, peer in enumerate(peers)
            }
        else:
            contenders = {"ours": common.timed(lambda: generate(ours, PROMPT, 1))}
            contenders |= {str(i): functools.partial(peer.prefill, PROMPT) for i, peer in enumerate(peers)}
        times = common.interleave(contenders, options.rounds)
        best, tokens = min("01", key=lambda name: common.median(times, name)), 1 if context else PROMPT
        rates = [f"{tokens / common.median(times, name):.0f}" for name in ("ours", best)]
        share = f"{common.speedup(times, 'ours', 'limit'):.0%}" if context else ""
        work = f"decode at {context}" if context else f"prefill {PROMPT}"
        common.row([kind, work, *rates, f"{common.speedup(times, 'ours', best):.2f}", share])
        for peer in peers:
            peer.close()


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--model", choices=("smollm2", "gpt2", "llama-1b"), default="smollm2")
    parser.add_argument("--types", nargs="+", default=["Q4_0", "Q4_1", "Q8_0"])
    parser.add_argument("--contexts", nargs="+", type=int, help="context lengths to decode at; 0 is prefill")
    parser.add_argument("--half-cache", action="store_true", help="a float16 KV cache, as llama.cpp has")
    options = parser.parse_args()
    common.start(options)
    common.row(["Type", "Work", "fxquant tokens/s", "llama.cpp", "Ratio", "Of the memory limit"], header=True)
    for kind in options.types:
        compare(options, kind)


if __name__ == "__main__":
    main()
