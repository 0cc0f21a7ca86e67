"""What each process runs in test_distributed.py: ranks.py FOLDER DEVICE [STEP_AT_WHICH_RANK_1_STOPS]."""

import json
import os
import sys
import time
import warnings
from pathlib import Path

import torch
from torch import nn

import fxquant as fq
from fxquant.calibration import engine, streams
from fxquant.runs import distributed, memory

HISTOGRAM = fq.QuantizationSpec(
    fq.Dtype.int8, observer_cls=fq.PerTensorPercentileObserver, qscheme=fq.QSchemeType.per_tensor
)
CONFIGS = {
    "refit": fq.preset("w4a16", group_size=32),
    "smoothed": fq.preset("w8a8", algorithms=["autosmoothquant", "qronos"]),
    "observed": fq.Config(fq.QuantizationConfig(input_tensors=HISTOGRAM, weight=HISTOGRAM)),
    "learned": fq.preset("w3a16", algorithms=[fq.AdaRoundConfig(granularity="block", iterations=30)]),
    "distilled": fq.preset("w3a16", effort="max"),
    "transformed": fq.preset(
        "w4a4", algorithms=[fq.LearnedTransformConfig(steps=5), fq.RefitConfig(steps=5)]
    ),
}


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def model_and_data():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.ReLU()) for _ in range(3)]
    blocks[0] = Residual(*blocks[0], nn.Linear(64, 64))
    mixing = torch.randn(64, 64) * torch.logspace(0, -2, 64)[:, None]
    return nn.Sequential(*blocks, nn.Linear(64, 8)), [torch.randn(50 + n, 64) @ mixing for n in range(7)]


def hang_at(step):
    work, calls = engine.Engine._work_on, []

    def hanging(self, block):
        calls.append(block)
        time.sleep(600 if len(calls) == step else 0)
        work(self, block)

    engine.Engine._work_on = hanging


def attempts_after_shortages(rank):
    """Rank 1 runs out of memory inside the inner work, and then just before it. No GPU is touched."""
    world, gpu, attempts = distributed.join(True, torch.device("cpu")), torch.device("cuda"), []

    def begin(name):
        attempts.append(name)
        if rank == "1" and len(attempts) in (2, 4):
            raise torch.OutOfMemoryError("It is full.")

    def inner(_):
        begin("inner")
        return world.gather(rank)

    def outer(_):
        begin("outer")
        memory.within_memory("the inner work", gpu, inner, world=world)
        begin("between")
        return memory.within_memory("the inner work", gpu, inner, world=world)

    return [memory.within_memory("the outer work", gpu, outer, world=world), attempts]


def main(folder, device, stop=None):
    warnings.simplefilter("ignore")
    (model, data), rank, sizes = model_and_data(), os.environ["RANK"], set()
    if stop and rank == "1":
        hang_at(int(stop))
    start = streams.Stream.__init__
    streams.Stream.__init__ = lambda self, *args: (start(self, *args), sizes.add(len(self)))[0]
    for name, config in CONFIGS.items():
        if name == "distilled":  # it splits the batches
            streams.Stream.__init__ = start
        quantized = fq.quantize(model, config, data, device=device, distributed=True, work_dir=folder / name)
        fq.save(quantized, folder / f"{name}-{rank}")
    (folder / f"attempts-{rank}").write_text(json.dumps(attempts_after_shortages(rank)))
    try:
        fq.quantize(model, "w4a16", data[int(rank) :], device=device, distributed=True)
    except fq.ConfigError as error:
        (folder / f"facts-{rank}").write_text(json.dumps({"refusal": str(error), "most batches": max(sizes)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
