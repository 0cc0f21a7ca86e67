"""What the ONNX benchmarks share: sessions, onnxruntime.quantization's files, latency and the table."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from onnxruntime import quantization

Arrays = dict[str, np.ndarray]
RUNS_PER_ROUND = 3


class Reader(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterable[Arrays]) -> None:
        self.batches = iter(batches)

    def get_next(self) -> Arrays | None:
        return next(self.batches, None)


def quantize_statically(source: Path, path: Path, batches: Iterable[Arrays]) -> None:
    """onnxruntime.quantization's most accurate static setting on a CPU without VNNI."""
    quantization.quantize_static(
        source,
        path,
        Reader(batches),
        quant_format=quantization.QuantFormat.QDQ,
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )


def open_session(path: Path) -> onnxruntime.InferenceSession:
    """A default session that does all its work on the calling thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def first_outputs(path: Path, batches: Iterable[Arrays]) -> list[np.ndarray]:
    session = open_session(path)
    return [session.run(None, arrays)[0] for arrays in batches]


def distance(got: np.ndarray, want: np.ndarray) -> float:
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def latencies(files: Mapping[str, Path], arrays: Arrays, rounds: int) -> dict[str, float]:
    """The least CPU milliseconds of a run. The files take turns, so that a busy spell slows them all alike."""
    sessions = {name: open_session(path) for name, path in files.items()}
    least = dict.fromkeys(files, float("inf"))
    for _ in range(rounds):
        for name, session in sessions.items():
            for _ in range(RUNS_PER_ROUND):
                start = time.thread_time()
                session.run(None, arrays)
                least[name] = min(least[name], 1000 * (time.thread_time() - start))
    return least


def compare_classifiers(
    files: Mapping[str, Path], batches: Sequence[Arrays], classes: np.ndarray, timed: Arrays, rounds: int
) -> None:
    """Prints a row for each file. The first is the float model."""
    logits = {name: np.concatenate(first_outputs(path, batches)) for name, path in files.items()}
    exact, times = next(iter(logits.values())), latencies(files, timed, rounds)
    print(f"{'':<44}{'correct':>9}{'agrees':>9}{'error':>9}{'ms':>8}{'MB':>8}")
    for name, path in files.items():
        correct, agrees = (np.mean(logits[name].argmax(1) == wanted) for wanted in (classes, exact.argmax(1)))
        error, size = distance(logits[name], exact), path.stat().st_size / 1e6
        print(f"{name:<44}{correct:>9.1%}{agrees:>9.1%}{error:>9.4f}{times[name]:>8.1f}{size:>8.1f}")
