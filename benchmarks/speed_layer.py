"""One 4096x4096 layer of 4-bit weights, against float32, ONNX Runtime's MatMulNBits and the memory limit.

    python benchmarks/speed_layer.py [--group-size 64]

With one row, each contender goes through a chain of such layers, far larger than any cache.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
import speed_common as common
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import fxquant as fq

WIDTH, CHAIN = 4096, 24


def matmul_nbits(layers: int, group: int, threads: int) -> Callable[[torch.Tensor], object]:
    """Asymmetric 4-bit weights at accuracy level 4, which rounds the inputs to int8 as fxquant does."""
    random, groups = np.random.default_rng(0), WIDTH // group
    nodes, weights = [], []
    for index in range(layers):
        tensors = {
            f"codes{index}": random.integers(256, size=(WIDTH, groups, group // 2), dtype=np.uint8),
            f"scales{index}": np.full(WIDTH * groups, 0.003, dtype=np.float32),
            f"zeros{index}": random.choice(np.array([0x78, 0x87], dtype=np.uint8), WIDTH * groups // 2),
        }
        weights += [numpy_helper.from_array(value, name) for name, value in tensors.items()]
        shape = {"K": WIDTH, "N": WIDTH, "bits": 4, "block_size": group, "accuracy_level": 4}
        nodes.append(
            helper.make_node(
                "MatMulNBits", [f"x{index}", *tensors], [f"x{index + 1}"], domain="com.microsoft", **shape
            )
        )
    ends = [[helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, ["rows", WIDTH])] for i in (0, layers)]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "chain", *ends, weights), opset_imports=opsets, ir_version=10
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x: session.run(None, {"x0": x.numpy()})


def compare(options: argparse.Namespace, rows: int, layers: int) -> None:
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers)))
    recipe, x = fq.preset("w4a16", group_size=options.group_size, algorithms=[]), torch.randn(rows, WIDTH)
    folder = options.work / f"chain-{layers}-{options.group_size}"
    frozen = common.kept(folder, lambda: fq.quantize(model, recipe, example_inputs=torch.randn(2, WIDTH)))
    ours, theirs = fq.lower(frozen), matmul_nbits(layers, options.group_size, options.threads)
    contenders = {
        "fxquant": common.timed(lambda: ours(x), 9),
        "MatMulNBits": common.timed(lambda: theirs(x), 9),
        "float32": common.timed(lambda: model(x), 3),
    }
    if rows == 1:
        contenders["limit"] = common.memory_limit(sum(w.nbytes for w in frozen.program.weights.values()))
    times = common.interleave(contenders, options.rounds)
    cells = [
        f"{common.median(times, name) / layers * 1e3:.3f} ({common.speedup(times, 'fxquant', name):.2f}x)"
        for name in ("float32", "MatMulNBits")
    ]
    share = f"{common.speedup(times, 'fxquant', 'limit'):.0%}" if rows == 1 else ""
    common.row([rows, f"{common.median(times, 'fxquant') / layers * 1e3:.3f}", *cells, share])


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--group-size", type=int, default=64)
    options = parser.parse_args()
    common.start(options)
    common.row(
        ["Rows", "fxquant ms", "float32 (our speed-up)", "MatMulNBits", "Of the memory limit"], header=True
    )
    compare(options, 1, CHAIN)
    compare(options, 256, 1)


if __name__ == "__main__":
    main()
