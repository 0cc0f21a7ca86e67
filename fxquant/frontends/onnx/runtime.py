"""Running a model, or one node of it, in ONNX Runtime."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper
from torch import Tensor

from fxquant.errors import LoadError, first_line
from fxquant.frontends.onnx.loading import OnnxFile, all_nodes

# All of fxquant takes ONNX Runtime from here. It reads this variable when it is loaded.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

_RANDOM = {
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Bernoulli",
    "Multinomial",
}
LAST_OPSET = 27  # that ONNX Runtime loads
QUIET = 4  # errors are raised anyway, and probing causes some on purpose


def is_random(nodes: Iterable[onnx.NodeProto]) -> bool:
    return any(map(_draws, all_nodes(nodes)))


def _draws(node: onnx.NodeProto) -> bool:
    """A Dropout may, if it has the input that turns training on."""
    return node.op_type in _RANDOM or (node.op_type == "Dropout" and any(node.input[2:]))


def to_arrays(value: object) -> Any:
    if isinstance(value, Tensor):
        return value.detach().cpu().contiguous().numpy()
    return [to_arrays(item) for item in value] if isinstance(value, (list, tuple)) else value


def to_tensors(value: object, device: torch.device | None = None) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        # Its uint64 is no type that PyTorch knows.
        return torch.from_numpy(value.astype(value.dtype.str)).to(device)
    return [to_tensors(item, device) for item in value] if isinstance(value, list) else value


class Runner:
    """Random operators draw the same numbers on every run, so that two runs can be compared."""

    def __init__(self, model: onnx.ModelProto, threads: int = 1) -> None:
        self.is_random, self.threads = is_random(model.graph.node), threads
        seeded = onnx.ModelProto()
        seeded.CopyFrom(model)
        for node in all_nodes(seeded.graph.node):
            if _draws(node) and all(attribute.name != "seed" for attribute in node.attribute):
                seed = zlib.crc32(node.output[0].encode()) % 2**20
                node.attribute.append(
                    helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed))
                )
        self.serialized = seeded.SerializeToString()
        self.session = self._open()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"session": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.session = self._open()

    def _open(self) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = self.threads, QUIET
        options.enable_cpu_mem_arena = False  # a graph may have hundreds of these sessions
        return onnxruntime.InferenceSession(self.serialized, options, providers=["CPUExecutionProvider"])

    def run(self, arrays: Mapping[str, object]) -> list[Any]:
        options = onnxruntime.RunOptions()
        options.log_severity_level = QUIET
        return (self._open() if self.is_random else self.session).run(None, arrays, options)


class OriginalModel:
    """The file as it stands: it says which sizes are valid, and what the imported graph must compute."""

    def __init__(self, source: OnnxFile) -> None:
        self.names = [entry.name for entry in source.inputs]
        large = [entry.name for entry in source.model.graph.input if entry.name in source.weights]
        self.weights = {name: to_arrays(source.weights[name]) for name in large}
        try:
            self._run = Runner(source.model, torch.get_num_threads()).run
        except Exception as error:
            if not any(mark in str(error) for mark in ("NOT_IMPLEMENTED", "official released", "IR version")):
                raise LoadError(
                    f"{source.label} is corrupt, or has an operator that ONNX Runtime does not know "
                    f"({first_line(error)}). It must load in a plain onnxruntime.InferenceSession."
                ) from error
            from onnx.reference import ReferenceEvaluator  # slow, but it has every type and opset

            self._run = lambda arrays: list(ReferenceEvaluator(source.model).run(None, dict(arrays)))

    def __call__(self, inputs: Sequence[Tensor]) -> list[object]:
        return to_tensors(self._run(self.weights | dict(zip(self.names, to_arrays(inputs), strict=True))))

    def loosely(self, inputs: Sequence[Tensor]) -> list[object]:
        """The results when the float inputs and the large weights move in their last bits."""
        generator = np.random.default_rng(0)

        def shaken(x: np.ndarray) -> np.ndarray:
            if x.dtype.kind != "f":
                return x
            noise = generator.choice(np.array([-2, 2], x.dtype) * np.finfo(x.dtype).eps, x.shape)
            return np.asarray(x + np.nan_to_num(x) * noise)

        arrays = self.weights | dict(zip(self.names, to_arrays(inputs), strict=True))
        return to_tensors(self._run({name: shaken(x) for name, x in arrays.items()}))
