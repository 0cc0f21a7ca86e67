"""Decoding and prefill of this checkout against another's, on one saved model, in turns.

    python benchmarks/speed_versions.py OTHER_PYTHON [--rounds 40]

OTHER_PYTHON is an interpreter that has the other version installed. It quantizes the model, so it must be the older.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "A compiler translates a program from one language into another, and on its way it checks and improves it. "
NEW_TOKENS, PROMPT = 64, 256


class Clock:
    """A streamer that notes when each token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def serve(folder: str, threads: int) -> None:
    """For each line of input, prints the seconds of a decoded token and of a prefill."""
    import torch
    import transformers

    import fxquant as fq

    torch.set_num_threads(threads)
    if not os.path.exists(folder):
        fq.save(fq.quantize(MODEL, fq.preset("w4a16", algorithms=[]), dtype="float32"), folder)
    model = fq.lower(fq.load(folder))
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT * 20, return_tensors="pt").input_ids[
        :, :PROMPT
    ]

    def generate(prompt: torch.Tensor, tokens: int) -> list[float]:
        options = {"max_new_tokens": tokens, "eos_token_id": None, "pad_token_id": 0, "do_sample": False}
        model.generate(prompt, attention_mask=torch.ones_like(prompt), streamer=(clock := Clock()), **options)
        return clock.times

    for _ in sys.stdin:
        prefill, steps = generate(ids, 1), generate(ids[:, :8], NEW_TOKENS + 1)
        print((steps[-1] - steps[1]) / NEW_TOKENS, prefill[1] - prefill[0], flush=True)


def ask(worker: subprocess.Popen[str]) -> list[float]:
    time.sleep(0.3)  # until the other's threads have stopped spinning
    print(file=worker.stdin, flush=True)
    return [float(word) for word in worker.stdout.readline().split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.other, options.threads)
    with tempfile.TemporaryDirectory() as folder:
        workers = []
        for python in (options.other, sys.executable):
            command = [python, __file__, f"{folder}/model", "--serve", f"--threads={options.threads}"]
            workers.append(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            ask(workers[-1])
        rounds = [[ask(worker) for worker in workers] for _ in range(options.rounds)]
        for worker in workers:
            worker.communicate()
    for index, (work, tokens) in enumerate((("decode", 1), ("prefill", PROMPT))):
        theirs, ours = (tokens / statistics.median(times[side][index] for times in rounds) for side in (0, 1))
        low, ratio, high = statistics.quantiles([other[index] / own[index] for other, own in rounds])
        print(
            f"{work}: {ours:.0f} tokens/s against {theirs:.0f}; {ratio:.3f}x (quartiles {low:.3f}, {high:.3f})"
        )
    return None


if __name__ == "__main__":
    main()
