"""AutoRound on the yardstick: asymmetric integer weights in groups of 64.

    python benchmarks/peers/run_autoround.py DATA --recipe default --bits 3 --samples 128

It needs an environment with auto-round. "best" has the steps of its `auto-round-best` command, on the same data.
"""

from __future__ import annotations

import argparse
import os

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}

import harness
import torch
from auto_round import AutoRound
from torch import nn
from transformers import PreTrainedTokenizerBase

STEPS = {"default": 200, "best": 1000}


def quantize(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    windows: list[torch.Tensor],
    args: argparse.Namespace,
) -> nn.Module:
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    floats = {
        f"{name}.weight": part.weight.detach().clone() for name, part in model.named_modules() if part in ends
    }
    tuner = AutoRound(
        model,
        tokenizer,
        bits=args.bits,
        group_size=harness.GROUP_SIZE,
        sym=False,
        iters=STEPS[args.recipe],
        dataset=windows,
        nsamples=len(windows),
        seqlen=windows[0].shape[1],
        device_map="cpu",
    )
    tuned = tuner.quantize()[0].float()
    # On a CPU with bfloat16 instructions it works in that type, and casts the whole model.
    tuned.load_state_dict(floats, strict=False)
    return tuned


if __name__ == "__main__":
    harness.run("auto-round", quantize, harness.parse_arguments(__doc__, list(STEPS)))
