"""Lowers exported programs to ExecuTorch's XNNPACK backend, and runs them. It imports no fxquant.

    python benchmarks/in_executorch.py PROGRAM.pt2 ...

Each is run on its own example. The result goes to PROGRAM.result, and a JSON line says what XNNPACK did not take.
"""

from __future__ import annotations

import collections
import json
import sys
from pathlib import Path

import torch
import torch.ao.quantization.fx._decomposed
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.lowered_backend_module import get_lowered_submodules
from executorch.kernels import quantized  # noqa: F401 (it defines the quantizers that stay outside XNNPACK)
from executorch.runtime import Runtime


def name_of(node: torch.fx.Node) -> str:
    return getattr(node.target, "__name__", "").removesuffix(".default").rpartition(".")[2]


def has_integer_operands(node: torch.fx.Node) -> bool:
    ends = [*node.all_input_nodes[:2], *node.users]
    ends = [next(iter(end.users)) if name_of(end) in ("relu", "hardtanh") else end for end in ends]
    return all("quantize_per_" in name_of(end) for end in ends)


def lower_and_run(path: Path) -> dict[str, object]:
    program = torch.export.load(path)
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    graph = edge.exported_program().graph_module
    outside = collections.Counter(name_of(node) for node in graph.graph.nodes if node.op == "call_function")
    inside = [
        node for _, part, _ in get_lowered_submodules(graph) for node in part.original_module.graph.nodes
    ]
    convolutions = [node for node in inside if name_of(node) == "convolution"]
    buffer = edge.to_executorch().buffer
    loaded = Runtime.get().load_program(buffer)  # its methods do not keep it alive
    method = loaded.load_method("forward")
    torch.save(method.execute(program.example_inputs[0])[0], path.with_suffix(".result"))
    return {"int8_convolutions": sum(map(has_integer_operands, convolutions)), "outside": outside}


if __name__ == "__main__":
    for file in sys.argv[1:]:
        print(f"\n{json.dumps(lower_and_run(Path(file)))}", flush=True)
