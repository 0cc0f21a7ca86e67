"""Quantization-aware training against the default recipe, which it starts from, on the yardstick.

    python benchmarks/qat.py DATA w2a16

It trains on the KL divergence from the float model, one window of the calibration text a step.
"""

from __future__ import annotations

import argparse
import functools
import json
import time

import torch
import transformers
import yardstick
from accuracy_llm import config_for, scorer
from torch.nn import functional

import fxquant as fq


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data")
    parser.add_argument("scheme")
    parser.add_argument("--model", default=yardstick.LLM)
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    args = parser.parse_args()
    torch.set_num_threads(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.get_input_embeddings().requires_grad_(False)
    windows, data = (
        yardstick.eval_text(tokenizer, args.data),
        yardstick.calibration_text(tokenizer, args.data),
    )
    reference = functools.cache(lambda window: model(window, use_cache=False).logits)
    trainable = fq.prepare_qat(model, config_for(args.scheme), data=data)
    before = yardstick.score(scorer(fq.convert(trainable)), reference, windows)

    optimizer, start = torch.optim.Adam(trainable.parameters(), fused=True), time.process_time()
    for step in range(args.steps):
        window = data[step % len(data)]
        optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - step / args.steps)
        with torch.no_grad():
            wanted = model(window, use_cache=False).logits[0].softmax(dim=-1)
        functional.cross_entropy(trainable(window, use_cache=False).logits[0], wanted).backward()
        optimizer.step()
        optimizer.zero_grad()
    seconds, quantized = time.process_time() - start, fq.convert(trainable)
    with torch.no_grad():
        gap = (quantized(windows[0]).logits - trainable(windows[0]).logits).abs().max()
    after = yardstick.score(scorer(quantized), reference, windows)
    result = {"before": before._asdict(), "after": after._asdict(), "largest_gap_to_converted": float(gap)}
    print(json.dumps(vars(args) | result | {"cpu_seconds_of_training": round(seconds)}))


if __name__ == "__main__":
    main()
