"""Perplexity and size of a GGUF file that fxquant makes with its default recipe.

    python benchmarks/gguf_accuracy.py DATA --type q4_1 [--reference FILE.gguf ...]

The file itself is scored: transformers decodes it, and the yardstick scores that model, as it does any
`--reference` file (llama-quantize's, for instance). Prints one JSON line for each file.
For decoding, transformers needs the accelerate package.
"""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
import yardstick
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxquant as fq


def scored(path: Path, reference: torch.nn.Module, windows: list[torch.Tensor]) -> dict[str, object]:
    decoded = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    score = yardstick.score(decoded.eval(), reference, windows)
    return {"file": path.name, "bytes": path.stat().st_size, **score._asdict()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the yardstick's data folder")
    parser.add_argument("--type", default="q4_1", help="the preset's name after 'gguf-'")
    parser.add_argument("--model", default=yardstick.LLM)
    parser.add_argument("--output", type=Path, help="keep the file here")
    parser.add_argument("--reference", type=Path, nargs="*", default=[], help="other files to score")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    windows = yardstick.eval_text(tokenizer, options.data)
    start = time.process_time()
    quantized = fq.quantize(
        model, f"gguf-{options.type}", yardstick.calibration_text(tokenizer, options.data)
    )
    seconds = time.process_time() - start
    with tempfile.TemporaryDirectory() as scratch:
        path = options.output or Path(scratch, f"fxquant-{options.type}.gguf")
        fq.export(quantized, path, tokenizer=tokenizer, verify=True)
        print(json.dumps(scored(path, model, windows) | {"cpu_seconds": round(seconds)}), flush=True)
    for path in options.reference:
        print(json.dumps(scored(path, model, windows)), flush=True)


if __name__ == "__main__":
    main()
