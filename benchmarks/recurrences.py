"""What it costs to prepare and to run models with recurrences. The models are random.

python benchmarks/recurrences.py [name ...]
"""

from __future__ import annotations

import os
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import hybrids
import torch
import zoo

import fxquant as fq

PREPARED = ["qwen3_5_text", "qwen3_next", "mamba2", "nemotron_h", "falcon_h1", "lfm2"]
# One recurrent block of each, as wide as in a model of about a billion parameters.
_WIDE = {"hidden_size": 1024, "num_hidden_layers": 1, "initializer_range": 0.02}
RUN = {
    "qwen3_5_text": _WIDE
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "num_hidden_layers": 2,
        "intermediate_size": 3584,
    }
    | {"num_attention_heads": 8, "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "mamba2": _WIDE | {"num_heads": 32, "head_dim": 64, "state_size": 128, "n_groups": 1, "chunk_size": 256},
    "mamba": _WIDE | {"intermediate_size": 2048, "state_size": 16},
}


def cpu_seconds(call: Callable[[], object], repeats: int = 1) -> float:
    """The least of the repeats."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def preparing(name: str) -> str:
    model = hybrids.build(name)
    return f"| {name} | {cpu_seconds(lambda: fq.prepare(model, 'w4a16')):.1f} |"


def running(name: str) -> str:
    model, ids = hybrids.build(name, **RUN[name]), zoo.tokens(1, 256)
    lowered = fq.lower(fq.quantize(model, fq.preset("w4a16", algorithms=[])))
    cells = []
    for call in (lambda m: m(ids), lambda m: m.generate(ids[:, :1], min_new_tokens=32, max_new_tokens=32)):
        theirs, ours = (cpu_seconds(lambda m=m, call=call: call(m), 3) for m in (model, lowered))
        cells.append(f"{theirs * 1e3:.0f} | {ours * 1e3:.0f}")
    return f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    warnings.simplefilter("ignore", fq.FxQuantWarning)
    torch.set_num_threads(1)
    for measure, names in ((preparing, PREPARED), (running, RUN)):
        for name in names:
            if name in sys.argv[1:] or not sys.argv[1:]:
                print(measure(name), flush=True)


if __name__ == "__main__":
    main()
