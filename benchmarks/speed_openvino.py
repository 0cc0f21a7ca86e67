"""OpenVINO as a contender, running what NNCF makes of the float model. It needs `pip install openvino nncf`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = os.environ["NNCF_CI"] = "1"

import nncf
import openvino
from speed_onnxruntime import Logits
from torch import Tensor, nn


def contender(
    model: nn.Module, samples: Sequence[tuple[Tensor, ...]], threads: int, *, is_transformer: bool = False
) -> Callable[[], object]:
    """Static int8, calibrated on `samples`, for the shapes of the first, which it then runs."""
    feeds = [[x.numpy() for x in sample] for sample in samples]
    shapes = [x.shape for x in feeds[0]]
    floats = openvino.convert_model(Logits(model).eval(), example_input=samples[0], input=shapes)
    quantized = nncf.quantize(
        floats,
        nncf.Dataset(feeds),
        subset_size=len(feeds),
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
    )
    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(quantized, "CPU", settings).create_infer_request()
    return lambda: request.infer(feeds[0], share_inputs=True)
