"""Quantizes an ONNX file with Quark's ONNX flow, in Quark's environment, with onnxruntime 1.28 or earlier.

    python run_quark_onnx.py SCHEME FLOAT.onnx PICTURES.npy OUTPUT.onnx

SCHEME is one of Quark's named configs, such as XINT8; with ":per_channel" after it, weights are scaled per channel.
"""

from __future__ import annotations

import copy
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader
from quark.onnx import ModelQuantizer
from quark.onnx.quantization.config import Config, get_default_config


class Pictures(CalibrationDataReader):
    def __init__(self, name: str, pictures: np.ndarray) -> None:
        self.name, self.pictures = name, pictures
        self.rewind()

    def rewind(self) -> None:
        self.left = iter(self.pictures)

    def get_next(self) -> dict[str, np.ndarray] | None:
        picture = next(self.left, None)
        return None if picture is None else {self.name: picture[None]}


if __name__ == "__main__":
    scheme, source, pictures, output = sys.argv[1:]
    name, _, option = scheme.partition(":")
    config = copy.deepcopy(get_default_config(name))
    config.per_channel = option == "per_channel"
    reader = Pictures(onnx.load(source).graph.input[0].name, np.load(pictures))
    ModelQuantizer(Config(global_quant_config=config)).quantize_model(source, output, reader)
    # Its int8 products would saturate in the default kernels of a CPU without VNNI, and so lose more than on an NPU.
    model = onnx.load(output)
    model.metadata_props.add(key="fxquant.for_other_runtimes", value="1")
    onnx.save(model, output)
