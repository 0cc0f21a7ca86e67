"""One lowered 8192 by 8192 layer against bfloat16, on a GPU.

    python benchmarks/gpu_layer.py

Eight such layers run in a row inside a CUDA graph, so that neither the GPU's cache nor Python is timed.
"""

from __future__ import annotations

import functools
import json

import torch
from torch import nn

import fxquant as fq

_WIDTH, _LAYERS = 8192, 8
_PRESETS = ("w4a16", "w8a16", "w8a8-dynamic", "fp8-dynamic")
_ROWS = (1, 4, 16, 64, 2048)


@torch.no_grad()
def measure(device: torch.device) -> dict[str, dict[str, dict[str, float]]]:
    from triton.testing import do_bench_cudagraph

    with device:
        layers = (nn.Linear(_WIDTH, _WIDTH, bias=False, dtype=torch.bfloat16) for _ in range(_LAYERS))
        model, x = nn.Sequential(*layers), torch.randn(max(_ROWS), _WIDTH, dtype=torch.bfloat16)

    def microseconds(own: nn.Module, rows: int) -> float:
        with torch.cuda.device(device):
            return 1000 * do_bench_cudagraph(functools.partial(own, x[:rows]), return_mode="median") / _LAYERS

    results: dict[str, dict[str, dict[str, float]]] = {}
    for name in _PRESETS:
        lowered = fq.lower(fq.quantize(model, fq.preset(name, algorithms=[]), [x[:4]]))
        for rows in _ROWS:
            theirs, ours = microseconds(model, rows), microseconds(lowered, rows)
            figures = {"microseconds": ours, "bfloat16_microseconds": theirs, "speedup": theirs / ours}
            results.setdefault(name, {})[f"{rows} rows"] = figures
    return results


if __name__ == "__main__":
    print(json.dumps(measure(torch.device("cuda")), indent=1))
