"""SmolLM2-135M at w4a16, groups of 64: the lowered model against float eager, and against the frozen graph.

    python benchmarks/speed_eager.py DATA

It also measures the memory and the time that loading and lowering take in a new process.
"""

from __future__ import annotations

import functools
import subprocess
import sys
from pathlib import Path

import speed_common as common
import speed_llm
import transformers
import yardstick

import fxquant as fq

_START = """
import gc, sys, time, torch, transformers, fxquant as fq
import fxquant.backends.cpu.generate
transformers.LlamaConfig, fq.load, fq.lower  # these import on first use

def resident():
    gc.collect()
    return next(int(line.split()[1]) for line in open("/proc/self/status") if "VmRSS" in line) * 1024

before, begin = resident(), time.perf_counter()
model = fq.lower(fq.load(sys.argv[1]))
loaded, pause = time.perf_counter() - begin, resident()
begin, ids = time.perf_counter(), torch.arange(100, 116)[None]
model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, pad_token_id=0)
print(loaded + time.perf_counter() - begin, pause - before, resident() - before)
"""


def start_up(folder: Path, packed: int) -> None:
    if not Path("/proc/self/status").exists():
        return print("Start-up is measured only on Linux.")
    output = subprocess.run(
        [sys.executable, "-c", _START, folder], capture_output=True, text=True, check=True
    )
    seconds, lowered, generated = map(float, output.stdout.split())
    return print(
        f"Load, lower and the first token take {seconds:.1f} s after imports. Load and lower add "
        f"{lowered / packed:.2f} times the packed weights ({packed / 1e6:.1f} MB) to resident memory, "
        f"and {generated / packed:.2f} times with that token."
    )


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("data", help="the data folder that yardstick.py describes")
    parser.add_argument("--windows", type=int, default=16, help="for perplexity")
    options = parser.parse_args()
    common.start(options)
    model, folder = speed_llm.float_model("smollm2"), options.work / "smollm2-w4a16"
    frozen = common.kept(folder, lambda: fq.quantize(model, fq.preset("w4a16", group_size=64, algorithms=[])))
    models = {"float eager": model, "lowered": fq.lower(frozen)}
    models["lowered, round_activations=False"] = fq.lower(frozen, round_activations=False)
    prefills = {
        name: functools.partial(speed_llm.generate, m, speed_llm.PROMPT, 1) for name, m in models.items()
    }
    prefill = common.interleave({name: common.timed(call) for name, call in prefills.items()}, options.rounds)
    decodes = {name: speed_llm.decoder(m, 1, 32) for name, m in models.items()}
    decode = common.interleave(decodes, options.rounds)
    windows = yardstick.eval_text(
        transformers.AutoTokenizer.from_pretrained(yardstick.LLM), options.data, count=options.windows
    )
    reference = yardstick.perplexity(frozen, windows)
    common.row(
        ["Model", "Prefill tokens/s", "Decode tokens/s", "Perplexity, against the frozen graph"], header=True
    )
    for name, contender in models.items():
        rates = [
            f"{tokens / common.median(times, name):.0f} ({common.speedup(times, name, 'float eager'):.1f}x)"
            for tokens, times in ((speed_llm.PROMPT, prefill), (1, decode))
        ]
        score = None if contender is model else yardstick.perplexity(contender, windows)
        common.row(
            [name, *rates, f"{score:.3f} ({score / reference - 1:+.2%} on {reference:.3f})" if score else ""]
        )
    start_up(folder, sum(weight.nbytes for weight in frozen.program.weights.values()))


if __name__ == "__main__":
    main()
