"""Whether fq.inspect finds a layer that was damaged on purpose, and what its suggestion wins back.

    python benchmarks/inspect_damage.py DATA [llm] [encoder] [cnn]

One layer, drawn by lot, gets 2-bit weights in an 8-bit model. The model is inspected on a few batches, and KL
divergence is then taken on others: damaged, with the suggestion applied, and without the damage.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import random
from pathlib import Path

import torch
import transformers
import yardstick

import fxquant as fq

KINDS = {"llm": "w8a16", "encoder": "w8a8-dynamic", "cnn": "w8a8"}


def load(kind: str, data: str, llm: str) -> tuple[str, torch.nn.Module, list[dict[str, torch.Tensor]]]:
    """A model with four batches: two to calibrate and inspect with, and two to score on."""
    if kind == "llm":
        windows = yardstick.eval_text(transformers.AutoTokenizer.from_pretrained(llm), data, count=4)
        model = transformers.AutoModelForCausalLM.from_pretrained(llm, dtype=torch.float32)
        return llm, model, [{"input_ids": window[:, :128]} for window in windows]
    if kind == "encoder":
        tokenizer, texts = (
            transformers.AutoTokenizer.from_pretrained(yardstick.ENCODER),
            yardstick.sentences(data)[0],
        )
        model = transformers.AutoModelForSequenceClassification.from_pretrained(yardstick.ENCODER)
        options = {"padding": True, "truncation": True, "max_length": 12, "return_tensors": "pt"}
        return (
            yardstick.ENCODER,
            model,
            [dict(tokenizer(texts[i : i + 16], **options)) for i in range(0, 64, 16)],
        )
    images = yardstick.images(Path(data, "imagenet", "calibration.tar"))[0][:16]
    model = transformers.AutoModelForImageClassification.from_pretrained(yardstick.CNN)
    return yardstick.CNN, model, [{"pixel_values": batch} for batch in images.split(4)]


@torch.no_grad()
def divergence(
    model: torch.nn.Module, reference: torch.nn.Module, batches: list[dict[str, torch.Tensor]]
) -> float:
    pairs = [[m(**batch).logits.log_softmax(-1) for m in (model, reference)] for batch in batches]
    return float(sum((want.exp() * (want - got)).sum(-1).mean() for got, want in pairs) / len(pairs))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data")
    parser.add_argument("kinds", nargs="*", default=KINDS)
    parser.add_argument("--llm", default=yardstick.GPT2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    for kind in args.kinds:
        name, model, batches = load(kind, args.data, args.llm)
        seen, unseen, sound = batches[:2], batches[2:], fq.preset(KINDS[kind], algorithms=[])
        healthy = fq.quantize(model, sound, seen)
        body = [layer.name for layer in fq.inspect(healthy).layers[:-1] if layer.kind != "embedding"]
        victim = random.Random(args.seed).choice(body)
        coarse = fq.QuantizationConfig(weight=fq.QuantizationSpec(fq.Dtype.int2))
        config = dataclasses.replace(sound, layer_quant_config={victim: coarse})
        damaged = fq.quantize(model, config, seen)
        report = fq.inspect(damaged, reference=model, data=seen, measured=2)
        mended = fq.quantize(model, report.suggested_config or config, seen)
        result = {"model": name, "victim": victim, "rank": [x.name for x in report.ranking].index(victim) + 1}
        models = {"damaged": damaged, "mended": mended, "healthy": healthy}
        print(
            json.dumps(result | {key: divergence(m, model, unseen) for key, m in models.items()}), flush=True
        )


if __name__ == "__main__":
    main()
