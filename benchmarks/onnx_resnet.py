"""ResNet-50 at w8a8 in a default ONNX Runtime session, beside onnxruntime.quantization and float.

python benchmarks/onnx_resnet.py DATA [--source torch|onnx] [--algorithms [NAME ...]]
"""

from __future__ import annotations

import argparse
import logging
import tempfile
import time
from pathlib import Path

import onnx_common
import torch
import yardstick
from transformers import AutoModelForImageClassification

import fxquant as fq

BATCH = 10


def batches_of(images: torch.Tensor) -> list[onnx_common.Arrays]:
    return [{"pixel_values": batch.numpy()} for batch in images.split(BATCH)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the yardstick's data folder")
    parser.add_argument("--source", choices=["torch", "onnx"], default="torch", help="what fxquant is given")
    parser.add_argument("--algorithms", nargs="*", help="none for plain rounding; by default the preset's")
    parser.add_argument("--rounds", type=int, default=20, help="of latency measurement")
    parser.add_argument("--keep", type=Path, help="a folder for the three ONNX files")
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # the baselines' advice

    model = AutoModelForImageClassification.from_pretrained(yardstick.CNN).eval()
    calibration, _ = yardstick.images(options.data / "imagenet" / "calibration.tar")
    images, classes = yardstick.images(options.data / "imagenet" / "eval.tar")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        files = {name: folder / f"{name}.onnx" for name in ("float", "onnxruntime.quantization", "fxquant")}
        shapes = ({0: "batch"},)
        torch.onnx.export(model, (images[:2],), dynamic_shapes=shapes, verbose=False).save(files["float"])
        config, start = fq.preset("w8a8", algorithms=options.algorithms, target="onnx"), time.process_time()
        source = model if options.source == "torch" else files["float"]
        fq.export(fq.quantize(source, config, batches_of(calibration)), files["fxquant"])
        print(f"fxquant took {time.process_time() - start:.0f} CPU seconds", flush=True)
        onnx_common.quantize_statically(
            files["float"], files["onnxruntime.quantization"], batches_of(calibration)
        )
        onnx_common.compare_classifiers(
            files, batches_of(images), classes.numpy(), batches_of(images[:1])[0], options.rounds
        )


if __name__ == "__main__":
    main()
