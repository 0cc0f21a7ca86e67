"""Trained and real-sized vision models on their way to the edge. timm and torchvision must be on the path.

    python benchmarks/edge_models.py DATA WORK accuracy xint8 a16w8
    python benchmarks/edge_models.py DATA WORK quark XINT8 A16W8 --python QUARKS_PYTHON
    python benchmarks/edge_models.py DATA WORK npu
    python benchmarks/edge_models.py DATA WORK executorch --python EXECUTORCHS_PYTHON

`accuracy` and `quark` quantize timm's ResNet-18 on the yardstick's 100 pictures, and run the ONNX file on its 500
others. `npu` writes files for qnn_compile.py. WORK keeps the files.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import subprocess
import time
from pathlib import Path

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}

import numpy as np
import torch
import vision_zoo  # before timm, which needs torchvision
import yardstick
from torch import Tensor, nn

import fxquant as fq
from fxquant.evaluation.onnx_model import OnnxModel

HERE, BATCH = Path(__file__).parent, 4


class Work:
    def __init__(self, data: Path, folder: Path, python: str) -> None:
        self.data, self.folder, self.python = data, folder, python
        self.model = vision_zoo.timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
        self.calibration = yardstick.images(data / "imagenet" / "calibration.tar")[0]

    @functools.cached_property
    def scored(self) -> tuple[Tensor, Tensor, Tensor]:
        """The pictures, their classes and the float model's answers."""
        pictures, classes = yardstick.images(self.data / "imagenet" / "eval.tar")
        if not (kept := self.folder / "float.pt").exists():
            torch.save(torch.cat([self.model(x) for x in pictures.split(BATCH)]), kept)
        return pictures, classes, torch.load(kept)

    def score(self, label: str, model: nn.Module, seconds: float) -> None:
        pictures, classes, wanted = self.scored
        got = torch.cat([yardstick.logits_of(model(x)) for x in pictures.split(BATCH)])
        hits = {"agrees": got.argmax(1) == wanted.argmax(1), "correct": got.argmax(1) == classes}
        line = {name: round(own.float().mean().item(), 3) for name, own in hits.items()}
        line |= {
            "error": round((got - wanted).square().mean().sqrt().item(), 3),
            "cpu_seconds": round(seconds),
        }
        print(json.dumps({"run": label, **line}), flush=True)

    def accuracy(self, preset: str) -> None:
        start, path = time.process_time(), self.folder / f"fxquant-{preset}.onnx"
        quantized = fq.quantize(self.model, fq.preset(preset, target="npu"), self.calibration.split(BATCH))
        seconds = time.process_time() - start
        fq.export(quantized, path, input_shapes={"x": (1, 3, 224, 224)})
        self.score(preset, OnnxModel(path), seconds)

    def quark(self, scheme: str) -> None:
        source, pictures, path = (
            self.folder / name for name in ("float.onnx", "calibration.npy", f"{scheme}.onnx")
        )
        torch.onnx.export(
            self.model,
            (self.calibration[:1],),
            source,
            opset_version=17,
            dynamo=False,
            output_names=["output"],
        )
        np.save(pictures, self.calibration.numpy())
        before, script = sum(os.times()[2:4]), HERE / "peers" / "run_quark_onnx.py"
        self._run(script, scheme, source, pictures, path)
        self.score(f"Quark {scheme}", OnnxModel(path), sum(os.times()[2:4]) - before)

    def _run(self, *words: object) -> None:
        path = os.pathsep.join([str(Path(self.python).parent), os.environ["PATH"]])
        environment = os.environ | {"PYTHONPATH": "", "PATH": path}
        subprocess.run([self.python, *map(str, words)], check=True, env=environment, cwd=self.folder)

    def npu(self, preset: str) -> None:
        mobile, make = vision_zoo.build("torchvision/mobilenet_v3_small")
        for name, model, x in [
            ("resnet18", self.model, self.calibration[:2]),
            ("mobilenet_v3", mobile, make(2, 1)),
        ]:
            quantized = fq.quantize(model, fq.preset(preset, target="npu", algorithms=[]), [x])
            fq.export(quantized, self.folder / f"{name}-{preset}.onnx", input_shapes={"x": (1, 3, 224, 224)})

    def executorch(self, preset: str) -> None:
        quantized = fq.quantize(
            self.model, fq.preset(preset, algorithms=[]), self.calibration[:20].split(BATCH)
        )
        pictures, path = self.scored[0][::10].contiguous(), self.folder / "resnet18.pt2"
        torch.export.save(torch.export.export(quantized, (pictures,)), path)
        self._run(HERE / "in_executorch.py", path)
        got, wanted = torch.load(path.with_suffix(".result")), quantized(pictures)
        agrees = (got.argmax(1) == wanted.argmax(1)).float().mean().item()
        print(
            json.dumps({"agrees": agrees, "relative_error": ((got - wanted).norm() / wanted.norm()).item()})
        )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=lambda text: Path(text).absolute())
    parser.add_argument("task", choices=("accuracy", "quark", "npu", "executorch"))
    parser.add_argument("schemes", nargs="*", default=["w8a8"])
    parser.add_argument("--python", default="python", help="that of the peer's environment")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    work = Work(args.data, args.work, args.python)
    for scheme in args.schemes:
        getattr(work, args.task)(scheme)


if __name__ == "__main__":
    main()
