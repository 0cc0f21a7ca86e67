"""Quantize SmolVLM's text decoder with llm-compressor's GPTQ, and score it as benchmarks/vision_language.py does."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import time
from importlib.metadata import version
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import picture_chats
import torch
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

# The logger binds stdout on import, and stdout is for the result alone.
with contextlib.redirect_stdout(sys.stderr):
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier


def measure(data: Path, work: Path) -> dict[str, object]:
    model, chats = picture_chats.float_model(), picture_chats.chats(data, work, "calibration")
    weights = QuantizationArgs(
        num_bits=4, type="int", symmetric=False, strategy="group", group_size=picture_chats.GROUP_SIZE
    )
    recipe = GPTQModifier(
        config_groups={"body": QuantizationScheme(targets=["Linear"], weights=weights)},
        ignore=["re:.*lm_head", "re:model.vision_model.*", "re:model.connector.*"],
    )
    start = time.process_time()
    oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(picture_chats.MODEL),
        recipe=recipe,
        dataset=DataLoader([chat.inputs for chat in chats], batch_size=None),
        num_calibration_samples=len(chats),
        sequential_targets=["LlamaDecoderLayer"],
    )
    seconds = round(time.process_time() - start)
    layers = sum(hasattr(module, "weight_scale") for module in model.modules())
    return {"layers": layers, "cpu_seconds": seconds} | picture_chats.score(model.eval(), data, work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the yardstick's data folder")
    parser.add_argument("work", type=Path, help="where the chats and the float model's scores are kept")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with contextlib.redirect_stdout(sys.stderr):
        figures = measure(arguments.data, arguments.work)
    versions = {name: version(name) for name in ("llmcompressor", "torch", "transformers")}
    print(json.dumps({"tool": "llmcompressor", **figures, "versions": versions}))


if __name__ == "__main__":
    main()
