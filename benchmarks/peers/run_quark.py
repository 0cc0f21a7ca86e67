"""Quantize a language model's weights with AMD Quark and score it on the yardstick."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import sys

import harness
import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase

# Quark logs and builds its kernels on import, and stdout is for the result alone.
with contextlib.redirect_stdout(sys.stderr):
    from quark.torch import ModelQuantizer
    from quark.torch.quantization.config.algo_configs import get_algo_config
    from quark.torch.quantization.config.config import QConfig, QLayerConfig, Uint4PerGroupSpec
    from quark.torch.quantization.config.type import Dtype

RECIPES = ("rtn", "gptq", "qronos", "awq")

# Quark has no uint3. With a zero point, int3 is the same grid.
DTYPES = {2: Dtype.uint2, 3: Dtype.int3, 4: Dtype.uint4, 8: Dtype.uint8}


def quantize(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    windows: list[torch.Tensor],
    args: argparse.Namespace,
) -> nn.Module:
    weight = Uint4PerGroupSpec(ch_axis=-1, group_size=harness.GROUP_SIZE).to_quantization_spec()
    weight = dataclasses.replace(weight, dtype=DTYPES[args.bits])
    algorithms = None
    if args.recipe != "rtn":
        algorithm = get_algo_config(args.recipe, model.config.model_type)
        if algorithm is None:
            raise SystemExit(f"Quark has no {args.recipe} preset for {model.config.model_type} models")
        algorithms = [algorithm]
    config = QConfig(
        global_quant_config=QLayerConfig(weight=weight), exclude=["lm_head"], algo_config=algorithms
    )
    return ModelQuantizer(config).quantize_model(model, DataLoader(torch.cat(windows), batch_size=1))


if __name__ == "__main__":
    harness.run("amd-quark", quantize, harness.parse_arguments(__doc__, RECIPES))
