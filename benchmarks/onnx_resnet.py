"""ResNet-50 at w8a8 in a default ONNX Runtime session, beside onnxruntime.quantization and float.

python benchmarks/onnx_resnet.py DATA [--algorithms [NAME ...]]
"""

from __future__ import annotations

import argparse
import logging
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
import yardstick
from onnxruntime import quantization
from transformers import AutoModelForImageClassification

import fxquant as fq

INPUT = "pixel_values"
BATCH = 10
RUNS_PER_ROUND = 5


class Batches(quantization.CalibrationDataReader):
    def __init__(self, pictures: torch.Tensor) -> None:
        self.batches = iter(pictures.split(BATCH))

    def get_next(self) -> Any:
        batch = next(self.batches, None)
        return None if batch is None else {INPUT: batch.numpy()}


def write_baselines(model: torch.nn.Module, pictures: torch.Tensor, exact: Path, rounded: Path) -> None:
    """The float model as torch.onnx writes it, and what onnxruntime.quantization makes of that."""
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    torch.onnx.export(model, (pictures[:2],), dynamic_shapes=shapes, verbose=False).save(exact)
    quantization.quantize_static(
        exact,
        rounded,
        Batches(pictures),
        quant_format=quantization.QuantFormat.QDQ,
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )


def open_session(path: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Between runs, an idle session's threads would spin on the cores that the next one is timed on.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def answers(path: Path, pictures: torch.Tensor) -> np.ndarray:
    session = open_session(path, torch.get_num_threads())
    logits = [session.run(None, {INPUT: batch.numpy()})[0] for batch in pictures.split(BATCH)]
    return np.concatenate(logits).argmax(axis=1)


def latencies(files: dict[str, Path], picture: torch.Tensor, threads: int, rounds: int) -> dict[str, float]:
    """Median milliseconds. The models take turns, so that a busy spell slows them all alike."""
    sessions = {name: open_session(path, threads) for name, path in files.items()}
    feed, times = {INPUT: picture.numpy()}, {name: [] for name in files}
    for _ in range(rounds):
        for name, session in sessions.items():
            session.run(None, feed)
            for _ in range(RUNS_PER_ROUND):
                start = time.perf_counter()
                session.run(None, feed)
                times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(samples) for name, samples in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the yardstick's data folder")
    parser.add_argument("--algorithms", nargs="*", help="none for plain rounding; by default the preset's")
    parser.add_argument("--threads", type=int, default=2, help="for latency")
    parser.add_argument("--rounds", type=int, default=10, help="of latency measurement")
    parser.add_argument("--keep", type=Path, help="a folder for the three ONNX files")
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # the baselines' advice

    model = AutoModelForImageClassification.from_pretrained(yardstick.CNN).eval()
    calibration, _ = yardstick.images(options.data / "imagenet" / "calibration.tar")
    pictures, classes = yardstick.images(options.data / "imagenet" / "eval.tar")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        files = {name: folder / f"{name}.onnx" for name in ("float", "onnxruntime.quantization", "fxquant")}
        config = fq.preset("w8a8", algorithms=options.algorithms, target="onnx")
        fq.export(fq.quantize(model, config, calibration.split(BATCH)), files["fxquant"])
        write_baselines(model, calibration, files["float"], files["onnxruntime.quantization"])
        given = {name: answers(path, pictures) for name, path in files.items()}
        times = latencies(files, pictures[:1], options.threads, options.rounds)
        print(f"{'':<26}{'correct':>9}{'agrees':>9}{'ms':>8}{'MB':>8}")
        for name, path in files.items():
            correct, agrees = (np.mean(given[name] == wanted) for wanted in (classes.numpy(), given["float"]))
            print(
                f"{name:<26}{correct:>9.1%}{agrees:>9.1%}{times[name]:>8.1f}{path.stat().st_size / 1e6:>8.1f}"
            )


if __name__ == "__main__":
    main()
