"""ONNX Runtime as a contender, running what its own quantizer makes of the float model."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime
import torch
from onnxruntime import quantization
from torch import Tensor, nn


class Logits(nn.Module):
    """A Hugging Face model as a function of positional tensors."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(*inputs).logits


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, images: Tensor) -> None:
        self.feeds = ({"input0": image[None].numpy()} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def contender(
    model: nn.Module, inputs: Sequence[Tensor], path: Path, threads: int, images: Tensor | None = None
) -> Callable[[], object]:
    """Static QDQ when there are `images` to calibrate on, and dynamic int8 otherwise; both per channel."""
    feed = {f"input{index}": x.numpy() for index, x in enumerate(inputs)}
    if not path.exists():
        source = path.with_suffix(".float.onnx")
        exported = torch.onnx.export(
            Logits(model).eval(), tuple(inputs), input_names=list(feed), verbose=False
        )
        exported.save(source, external_data=False)
        quantization.quant_pre_process(source, source, skip_symbolic_shape=True)
        if images is None:
            quantization.quantize_dynamic(source, path, per_channel=True)
        else:
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                source, path, _Reader(images), per_channel=True, activation_type=unsigned
            )
        source.unlink()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, feed)
