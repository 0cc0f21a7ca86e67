"""Quantize a language model's weights with llm-compressor and score it on the yardstick."""

from __future__ import annotations

import argparse
import contextlib
import sys

import harness
import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

# The logger binds stdout on import, and stdout is for the result alone.
with contextlib.redirect_stdout(sys.stderr):
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier

MODIFIERS = {"rtn": QuantizationModifier, "gptq": GPTQModifier}


def quantize(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    windows: list[torch.Tensor],
    args: argparse.Namespace,
) -> nn.Module:
    weights = QuantizationArgs(
        num_bits=args.bits, type="int", symmetric=False, strategy="group", group_size=harness.GROUP_SIZE
    )
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    ids = torch.cat(windows)
    return oneshot(
        model=model,
        processor=tokenizer,
        recipe=MODIFIERS[args.recipe](config_groups={"body": scheme}, ignore=["lm_head"]),
        dataset=Dataset.from_dict(
            {"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()}
        ),
        num_calibration_samples=len(ids),
        max_seq_length=ids.shape[1],
    )


if __name__ == "__main__":
    harness.run("llmcompressor", quantize, harness.parse_arguments(__doc__, list(MODIFIERS)))
