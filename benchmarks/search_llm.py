"""Mixed precision on the yardstick, against uniform w4a16 and against a random choice of layers.

    python benchmarks/search_llm.py DATA [size] [bits] [random] [uniform]

"size" is the search at the bytes of uniform w4a16, "bits" the search at 3.5 bits, and "random" gives 3 or 4 bits
to layers drawn by lot, up to the bytes of "bits". Each is then quantized with the default recipe and scored, with
embedding and head in float. It prints one JSON line a step. CPU time is one thread's, capture included.
"""

from __future__ import annotations

import argparse
import collections
import functools
import json
import random
import time
from pathlib import Path

import torch
import transformers
import yardstick
from accuracy_llm import config_for, scorer

import fxquant as fq
from fxquant.inspection.mixing import Mixture
from fxquant.inspection.search import Search

RUNS = ("size", "bits", "random", "uniform")


def by_lot(mixture: Mixture, widths: tuple[int, int], size: int, seed: int) -> fq.Config:
    bits = [config.global_quant_config.weight.element.format.bits for config in mixture.candidates]
    narrow, wide = map(bits.index, widths)
    choice, costs = [narrow] * len(mixture.units), mixture.costs(in_bytes=True)
    room = size - mixture.nbytes(mixture.config(choice))
    for unit in random.Random(seed).sample(range(len(choice)), len(choice)):
        if (extra := costs[unit][wide] - costs[unit][narrow]) <= room:
            choice[unit], room = wide, room - extra
    return mixture.config(choice)


def searched(model: torch.nn.Module, data: list[torch.Tensor], seed: int) -> dict[str, fq.Config]:
    configs, start = {"uniform": config_for("w4a16")}, time.process_time()
    search = Search(model, None, data, base=configs["uniform"])
    configs["size"] = search.to_size(search.mixture.nbytes(configs["uniform"]))
    print(json.dumps({"run": "the search", "cpu_seconds": round(time.process_time() - start)}), flush=True)
    configs["bits"] = search.to_bits(3.5)
    configs["random"] = by_lot(search.mixture, (3, 4), search.mixture.nbytes(configs["bits"]), seed)
    return configs


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data")
    parser.add_argument("runs", nargs="*", default=RUNS)
    parser.add_argument("--model", default=yardstick.LLM)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--keep", type=Path, help="a folder for the configs, which a later call takes from it"
    )
    args = parser.parse_args()
    torch.set_num_threads(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    data, windows = (
        yardstick.calibration_text(tokenizer, args.data),
        yardstick.eval_text(tokenizer, args.data),
    )
    reference = functools.cache(lambda window: model(window, use_cache=False).logits)

    files = {run: args.keep / f"{run}.json" for run in RUNS} if args.keep else {}
    if files and all(file.exists() for file in files.values()):
        configs = {run: fq.Config.from_file(file) for run, file in files.items()}
    else:
        configs = searched(model, data, args.seed)
        for run, file in files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(configs[run].to_json())
    for run in args.runs:
        start = time.process_time()
        quantized = fq.quantize(model, configs[run], data)
        seconds, report = time.process_time() - start, fq.inspect(quantized)
        score = yardstick.score(scorer(quantized), reference, windows)
        result = {
            "run": run,
            "perplexity": round(score.perplexity, 3),
            "kl": round(score.kl, 4),
            "bytes": report.summary.nbytes,
            "cpu_seconds": round(seconds),
            "layers": collections.Counter(layer.weight for layer in report.layers),
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
