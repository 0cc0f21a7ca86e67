"""llama.cpp and ik_llama.cpp as contenders, through their own benchmark programs, which sample nothing.

Each must be compiled for this CPU: a packaged build can be several times slower.
"""

from __future__ import annotations

import functools
import json
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

Words = list[str | int | Path]


def _output(words: Words) -> str:
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{words[0]} failed: {result.stderr[-2000:]}")
    return result.stdout


@dataclass(frozen=True)
class Peer:
    program: Path  # llama-bench
    is_fork: bool
    model: Path
    threads: int

    def _seconds(self, work: Words, flash_attention: bool) -> float:
        """For a token."""
        flash = int(flash_attention) if self.is_fork else "on" if flash_attention else "off"
        repack: Words = ["-rtr", 1] if self.is_fork else []  # llama.cpp does it unasked
        words: Words = [
            self.program,
            "-m",
            self.model,
            "-t",
            self.threads,
            "-fa",
            flash,
            "-r",
            1,
            "-o",
            "json",
        ]
        text = _output([*words, *repack, *work])
        (result,) = json.loads(text[text.index("[\n") :])
        return 1 / result["avg_ts"]

    def prefill(self, tokens: int) -> Callable[[], float]:
        return _faster(functools.partial(self._seconds, ["-p", tokens, "-n", 0]))

    def decode(self, context: int, tokens: int) -> Callable[[], float]:
        work: Words = (
            ["-n", 0, "-gp", f"{context},{tokens}"] if self.is_fork else ["-n", tokens, "-d", context]
        )
        return _faster(functools.partial(self._seconds, ["-p", 0, *work]))

    def decode_batch(self, batch: int, context: int, tokens: int) -> Callable[[], float]:
        """Seconds for a token of every sequence, from the `llama-batched-bench` beside the program."""

        def seconds(flash_attention: bool) -> float:
            words: Words = [
                self.program.with_name("llama-batched-bench"),
                "-m",
                self.model,
                "-t",
                self.threads,
            ]
            words += [
                "-tb",
                self.threads,
                "-fa",
                "on" if flash_attention else "off",
                "--output-format",
                "jsonl",
            ]
            words += ["-npl", batch, "-npp", context, "-ntg", tokens, "-c", batch * (context + tokens + 256)]
            (line,) = (line for line in _output(words).splitlines() if line.startswith("{"))
            return json.loads(line)["t_tg"] / tokens

        return _faster(seconds)


def _faster(seconds: Callable[[bool], float]) -> Callable[[], float]:
    """A contender that tries with and without flash attention in its first round, and keeps the faster."""
    trials: dict[bool, float] = {}

    def contender() -> float:
        if trials:
            return seconds(min(trials, key=trials.__getitem__))
        trials.update({flash: seconds(flash) for flash in (False, True)})
        return min(trials.values())

    return contender
