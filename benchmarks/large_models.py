"""Memory, scaling, resuming and ranks of `fxquant quantize`, each run as a process of its own. For Linux.

    python benchmarks/large_models.py DATA WORK memory 1b:none 1b:gptq 7b:none
    python benchmarks/large_models.py DATA WORK exports 1b:compressed-tensors 1b:quark 1b:gguf
    python benchmarks/large_models.py DATA WORK fp8 2b:model 2b:files
    python benchmarks/large_models.py DATA WORK scaling
    python benchmarks/large_models.py DATA WORK kills
    python benchmarks/large_models.py DATA WORK ranks [MODEL [WINDOWS]]

Random checkpoints are kept in the folder WORK; the 7b one takes 14 GB. Each process has one thread.
"""

from __future__ import annotations

import argparse
import functools
import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import random_checkpoint
import transformers
import yardstick

import fxquant as fq


class Bench:
    def __init__(self, data: Path, work: Path) -> None:
        self.data, self.work, self.out = data, work, work / "out"

    def start(
        self,
        model: object,
        algorithms: str,
        samples: int,
        length: int,
        ranks: int = 1,
        format: str = "",
        *options: str,
    ) -> Any:
        launcher = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={ranks}",
        ]
        command = [sys.executable, *(launcher if ranks > 1 else ()), "-m", "fxquant", "quantize", model]
        command += ["--scheme", "w4a16", "--algorithms", algorithms, "--device", "cpu"]
        command += ["-o", self.out / "model.gguf" if format == "gguf" else self.out]
        command += options or (["--format", format] if format else ["--no-verify"])
        text = self.data / "wikitext2" / "calibration.txt"
        command += ["--calib", text, "--samples", samples, "--seq-len", length] if samples else []
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        return subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, env=environment)

    def measure(self, *arguments: Any) -> dict[str, float]:
        shutil.rmtree(self.out, ignore_errors=True)
        start, process = time.monotonic(), self.start(*arguments)
        peak = 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            peak = max(peak, resident_bytes(process.pid))
            time.sleep(0.05)
        process.returncode = ended[1]
        if process.returncode:
            raise SystemExit(f"the run failed: {process.args}")
        seconds = {"seconds": time.monotonic() - start, "cpu_seconds": ended[2].ru_utime + ended[2].ru_stime}
        return {name: round(value) for name, value in seconds.items()} | {"peak_mb": round(peak / 1e6)}

    def memory(self, runs: list[str]) -> None:
        for run in runs:
            shape, algorithms = run.split(":")
            folder = random_checkpoint.make(self.work, shape)
            report(run=run, checkpoint_mb=megabytes(folder), **self.measure(folder, algorithms, 4, 512))

    def exports(self, runs: list[str]) -> None:
        """Plain rounding, the export and its check."""
        for run in runs:
            shape, format = run.split(":")
            folder = random_checkpoint.make(self.work, shape)
            report(
                run=run, checkpoint_mb=megabytes(folder), **self.measure(folder, "none", 4, 512, 1, format)
            )

    def fp8(self, runs: list[str]) -> None:
        """Plain rounding of a source in block FP8, with no data: through the model, or from file to file."""
        for run in runs:
            shape, way = run.split(":")
            folder = random_checkpoint.make(self.work, shape, in_fp8=True)
            option = {"model": "--no-verify", "files": "--file-to-file"}[way]
            report(
                run=run, checkpoint_mb=megabytes(folder), **self.measure(folder, "none", 0, 0, 1, "", option)
            )

    def scaling(self, _: list[str]) -> None:
        base = None
        for layers, samples in ((4, 8), (40, 8), (4, 80)):
            found = self.measure(random_checkpoint.make(self.work, "small", layers), "gptq", samples, 512)
            base = base or found
            ratios = {f"{name}_ratio": round(found[name] / base[name], 2) for name in found}
            report(layers=layers, tokens=512 * samples, **found, **ratios)

    def kills(self, _: list[str]) -> None:
        """Each kill comes at a random time after the run has made a random number of further checkpoints."""
        arguments = random_checkpoint.make(self.work, "small", 12), "auto", 8, 256
        self.measure(*arguments)
        expected, choices, reached = self._digests(), random.Random(0), []
        shutil.rmtree(self.out)
        while len(reached) < 10:
            wanted, process = len(self._checkpoints()) + choices.choice((0, 1, 1, 2)), self.start(*arguments)
            while len(self._checkpoints()) < wanted and not any(self.work.glob(".fxquant-*")):
                time.sleep(0.01)
            time.sleep(choices.uniform(0, 1))
            if process.poll() is not None:
                raise SystemExit(f"the run ended before it was killed, after {reached}")
            process.kill()
            process.wait()
            if self.out.exists():
                raise SystemExit(f"the run wrote its output before it was killed, after {reached}")
            reached.append(len(self._checkpoints()))
        if self.start(*arguments).wait():
            raise SystemExit("the resumed run failed")
        report(checkpoints_at_kills=reached, files=len(expected), same_files=self._digests() == expected)

    def _checkpoints(self) -> list[Path]:
        return list(self.work.glob("out.fxquant-work/run-*/*.pt"))

    def _digests(self) -> dict[str, str]:
        return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in self.out.iterdir()}

    def ranks(self, given: list[str]) -> None:
        name, samples = [*given, *(yardstick.LLM, "64")[len(given) :]]
        windows = yardstick.eval_text(transformers.AutoTokenizer.from_pretrained(name), self.data)
        for ranks in (1, 2):
            seconds = self.measure(name, "auto", int(samples), 512, ranks)["seconds"]
            model = fq.lower(fq.load(self.out), round_activations=False)
            score = yardstick.perplexity(functools.partial(model, use_cache=False), windows)
            report(model=name, windows=int(samples), ranks=ranks, seconds=seconds, perplexity=round(score, 3))


def megabytes(folder: Path) -> int:
    return round(sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 1e6)


def resident_bytes(pid: int) -> int:
    """The most that the process has held, or what it and its children hold now.

    The kernel's figure for an ended child starts from its parent's size, so this is read as the child runs.
    """
    try:
        most = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        return max(int(most[0]) * 1024 if most else 0, sum(member.memory_info().rss for member in family))
    except psutil.Error:  # one has just ended
        return 0


def report(**facts: object) -> None:
    print(json.dumps(facts), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("task", choices=("memory", "exports", "fp8", "scaling", "kills", "ranks"))
    parser.add_argument(
        "runs",
        nargs="*",
        help="for memory, SHAPE:ALGORITHMS; for exports, SHAPE:FORMAT; for fp8, SHAPE:model or SHAPE:files; "
        "for ranks, MODEL WINDOWS",
    )
    args = parser.parse_args()
    getattr(Bench(args.data, args.work), args.task)(args.runs)


if __name__ == "__main__":
    main()
