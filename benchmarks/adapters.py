"""LoRA both ways: how much of an adapter's effect survives quantizing, and what training one on a 4-bit base gains.

python benchmarks/adapters.py [--model NAME] [--steps N] [--schemes NAME ...]

The text is Python's own help topics in capitals, which the model has to learn. Its last windows are held out.
"""

from __future__ import annotations

import argparse
import copy
import os
from pydoc_data.topics import topics

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import peft
import torch
import transformers
from torch import Tensor, nn

import fxquant as fq

_WINDOW, _BATCH, _HELD_OUT, _CALIBRATED = 64, 4, 16, 16


def windows_of(name: str) -> Tensor:
    text = " ".join(" ".join(topics[key] for key in sorted(topics)).upper().split())
    ids = transformers.AutoTokenizer.from_pretrained(name)(
        text, return_tensors="pt", verbose=False
    ).input_ids[0]
    return ids[: len(ids) // _WINDOW * _WINDOW].view(-1, _WINDOW)


def trained(base: nn.Module, windows: Tensor, steps: int) -> peft.PeftModel:
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=3e-3)
    for ids in windows[torch.randperm(len(windows))].split(_BATCH)[:steps]:
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--schemes", nargs="+", default=["w4a16"])
    options = parser.parse_args()
    windows = windows_of(options.model)
    windows, held_out = windows[:-_HELD_OUT], windows[-_HELD_OUT:]
    data = [{"input_ids": ids} for ids in windows[:: len(windows) // _CALIBRATED][:_CALIBRATED].split(_BATCH)]

    @torch.no_grad()
    def show(label: str, model: nn.Module) -> None:
        print(f"{label:40} {model(input_ids=held_out, labels=held_out).loss:.3f}", flush=True)

    base = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    show("float, no adapter", base)
    adapted = trained(copy.deepcopy(base), windows, options.steps)
    show("float, with the adapter", adapted)
    for scheme in options.schemes:
        show(f"{scheme}, merged", fq.quantize(adapted, scheme, data))
        kept = fq.quantize(adapted, scheme, data, adapters="keep")
        show(f"{scheme}, kept", kept)
        quantized = kept.unload()
        show(f"{scheme}, no adapter", quantized)
        show(f"{scheme}, trained on the quantized base", trained(quantized, windows, options.steps))


if __name__ == "__main__":
    main()
