"""Compiles ONNX files for a Snapdragon's NPU with Qualcomm's own compiler, which needs no such chip. Nothing is run.

    python benchmarks/qnn_compile.py FILE ...

It needs the package onnxruntime-qnn. For each file it prints the operators that are left: an EPContext is a part that
the NPU takes, and any other runs on the CPU.
"""

from __future__ import annotations

import collections
import json
import os
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import onnxruntime
import onnxruntime_qnn as qnn

# The NPU of the Snapdragon X Elite and the 8 Gen 2. It also quantizes the inputs and dequantizes the outputs.
SETTINGS = {"htp_arch": "73", "offload_graph_io_quantization": "0"}


def operators_left(path: str) -> dict[str, int]:
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME]
    with tempfile.TemporaryDirectory() as folder:
        options, compiled = onnxruntime.SessionOptions(), Path(folder, "compiled.onnx")
        options.log_severity_level = 3
        for key, value in {"enable": "1", "embed_mode": "1", "file_path": str(compiled)}.items():
            options.add_session_config_entry(f"ep.context_{key}", value)
        options.add_provider_for_devices(devices, {"backend_path": qnn.get_qnn_htp_path(), **SETTINGS})
        onnxruntime.InferenceSession(path, options)
        return collections.Counter(node.op_type for node in onnx.load(compiled).graph.node)


if __name__ == "__main__":
    onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    for file in sys.argv[1:]:
        print(f"\n{json.dumps({'file': file, 'operators': operators_left(file)})}", flush=True)
