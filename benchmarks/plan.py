"""Time and peak memory of `fxquant plan`, and how near its size is to the files that then result.

    python benchmarks/plan.py [--quantize]

It plans the yardstick's model, and a 70B Llama of which there is only a config. The times are those of the whole
command, imports included. --quantize also quantizes the first by plain rounding, whose files are as large as a
solver's.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M"
LLAMA_70B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}


def run(*words: str) -> tuple[str, dict[str, Any]]:
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", "fxquant", *words], stdout=subprocess.PIPE, text=True)
    output = child.stdout.read() if child.stdout else ""
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"fxquant {words[0]} failed")
    costs = {"seconds": time.perf_counter() - start, "cpu_seconds": usage.ru_utime + usage.ru_stime}
    return output, {name: round(value, 1) for name, value in costs.items()} | {
        "peak_mb": usage.ru_maxrss >> 10
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quantize", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(LLAMA_70B))
        for label, model, dtype in ((MODEL, MODEL, "float32"), ("70B Llama", name, "auto")):
            output, costs = run("plan", model, "--scheme", "w4a16", "--dtype", dtype, "--json")
            result = {"model": label, **costs, "planned_bytes": json.loads(output)["file_bytes"]}
            if args.quantize and model == MODEL:
                options = ["--scheme", "w4a16", "--dtype", dtype, "--algorithms", "none", "--no-verify"]
                run("quantize", model, *options, "-o", str(folder / "saved"))
                files = [folder / "saved" / "fxquant.json", *(folder / "saved").glob("*.safetensors")]
                result["written_bytes"] = sum(file.stat().st_size for file in files)
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
