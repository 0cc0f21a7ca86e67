"""Perplexity, KL divergence and CPU time of recipes on the yardstick, with embedding and head in float.

    python benchmarks/accuracy_llm.py DATA w4a16 w4a16:gptq w4a16:none fp8:none:fp8

Each run is SCHEME[:ALGORITHMS[:KV_CACHE]]. ALGORITHMS is "auto" (the default), "none", or names joined by "+".
It prints one JSON line a run, which also scores the kind of text that was not calibrated on.
`--calibration both` adds a quarter as many windows that the model writes.
CPU time is one thread's, for all of `fq.quantize`, capture included.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import logging
import time

import torch
import transformers
import yardstick

import fxquant as fq
from fxquant.ir.interpreter import run_program
from fxquant.ir.layers import decode_weights


def config_for(run: str, effort: str | None = None) -> fq.Config:
    scheme, algorithms, kv_cache = (*run.split(":"), "", "")[:3]
    named = {"": None, "auto": None, "none": []}.get(algorithms, algorithms.split("+"))
    group_size = 64 if scheme.startswith(("w2", "w3", "w4")) else None
    base = "w8a16" if scheme == "float" else scheme
    config = fq.preset(
        base, group_size=group_size, algorithms=named, effort=effort, kv_cache=kv_cache or None
    )
    config = dataclasses.replace(config, role_quant_config={fq.Role.head: fq.QuantizationConfig()})
    return (
        dataclasses.replace(config, global_quant_config=fq.QuantizationConfig())
        if scheme == "float"
        else config
    )


def scorer(quantized: torch.nn.Module) -> yardstick.Model:
    """The frozen graph, with its weights decoded once and not for each window."""
    program = decode_weights(quantized.program.copy())
    return lambda window: run_program(program, quantized.bind(window))[0]


def cache_bytes(model: torch.nn.Module, window: torch.Tensor) -> int:
    with torch.no_grad():
        layers = model(window[:, :64], use_cache=True).cache.layers
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data")
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--model", default=yardstick.LLM)
    parser.add_argument("--text", choices=yardstick.KINDS, default="wikitext")
    parser.add_argument("--calibration", choices=("text", "self", "both"), default="text")
    parser.add_argument("--effort", choices=("fast", "default", "max"), default="default")
    parser.add_argument("--samples", type=int, default=32, help="windows of the calibration text")
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("fxquant").setLevel(logging.INFO)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    windows = yardstick.eval_text(tokenizer, args.data, args.text)
    (other_kind,) = set(yardstick.KINDS) - {args.text}
    other_windows = yardstick.eval_text(tokenizer, args.data, other_kind)
    reference = functools.cache(lambda window: model(window, use_cache=False).logits)
    data = None
    if args.calibration != "self":
        data = yardstick.calibration_text(tokenizer, args.data, args.text, args.samples)
    common = {name: getattr(args, name) for name in ("model", "text", "calibration", "effort", "samples")}
    common["float_perplexity"] = round(yardstick.perplexity(reference, windows), 3)
    for run in args.runs:
        config, start = config_for(run, args.effort), time.process_time()
        if args.calibration == "both":
            prepared = fq.calibrate(fq.prepare(model, config), data)
            quantized = fq.convert(fq.calibrate(prepared, "self", samples=args.samples // 4))
        else:
            quantized = fq.quantize(model, config, data)
        seconds = time.process_time() - start
        frozen = scorer(quantized)
        score, other = (yardstick.score(frozen, reference, text) for text in (windows, other_windows))
        result = {
            "run": run,
            "perplexity": round(score.perplexity, 3),
            "kl": round(score.kl, 4),
            f"kl_on_{other_kind}": round(other.kl, 4),
            "cpu_seconds": round(seconds),
        }
        result["recipe"] = [
            event.detail
            for event in fq.inspect(quantized).events
            if event.subject in ("the recipe", "the scales and vectors")
        ]
        if config.kv_cache_quant_config:
            result["cache_share"] = cache_bytes(quantized, windows[0]) / cache_bytes(model, windows[0])
        print(json.dumps(result | common), flush=True)


if __name__ == "__main__":
    main()
