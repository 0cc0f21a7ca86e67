"""Top-1 agreement with the float model and KL divergence from it, for ResNet-50 on images and DistilBERT on SST-2.

    python benchmarks/accuracy_classifiers.py DATA resnet w8a8 w4:none w4:adaround w4:adaquant
    python benchmarks/accuracy_classifiers.py DATA distilbert w8a8

Each run is SCHEME[:ALGORITHMS], as in accuracy_llm.py. The scheme "w4" is 4-bit weights per channel.
DistilBERT is calibrated on WikiText sentences, so none of its evaluation data is seen.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import re
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
import yardstick

import fxquant as fq
from fxquant.ir.layers import decode_weights
from fxquant.models import as_module

Batches = Sequence[dict[str, torch.Tensor]]


def resnet(data: Path) -> tuple[torch.nn.Module, Batches, Batches, torch.Tensor]:
    model = transformers.AutoModelForImageClassification.from_pretrained(yardstick.CNN)
    (calibration, _), (pixels, labels) = (
        yardstick.images(data / "imagenet" / f"{n}.tar") for n in ("calibration", "eval")
    )
    return (
        model,
        *([{"pixel_values": x} for x in images.split(4)] for images in (calibration, pixels)),
        labels,
    )


def distilbert(data: Path) -> tuple[torch.nn.Module, Batches, Batches, torch.Tensor]:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(yardstick.ENCODER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(yardstick.ENCODER)
    text = (data / "wikitext2" / "calibration.txt").read_text(encoding="utf-8")
    calibration = [s for s in re.split(r"(?<= \.) |\n", text) if 40 < len(s) < 300][::4][:256]
    sentences, labels = yardstick.sentences(data)
    order = sorted(range(len(sentences)), key=lambda index: len(sentences[index]))

    def batches(texts: list[str]) -> Batches:
        chunks = (texts[start : start + 16] for start in range(0, len(texts), 16))
        return [
            dict(tokenizer(c, padding=True, return_tensors="pt", return_token_type_ids=False)) for c in chunks
        ]

    return model, batches(calibration), batches([sentences[index] for index in order]), labels[order]


def config_for(run: str) -> fq.Config:
    scheme, _, algorithms = run.partition(":")
    named = {"": None, "auto": None, "none": []}.get(algorithms, algorithms.split("+"))
    if scheme != "w4":
        return fq.preset(scheme, algorithms=named)
    weight = fq.QuantizationSpec(fq.Dtype.int4, qscheme=fq.QSchemeType.per_channel, ch_axis=0)
    return fq.Config(fq.QuantizationConfig(weight=weight), algo_config="auto" if named is None else named)


@torch.no_grad()
def log_probabilities(model: torch.nn.Module, batches: Batches) -> torch.Tensor:
    return torch.cat([model(**batch).logits.log_softmax(dim=-1) for batch in batches])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("model", choices=("resnet", "distilbert"))
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--effort", choices=("fast", "default", "max"), default="default")
    args = parser.parse_args()
    torch.set_num_threads(1)
    model, calibration, batches, labels = (resnet if args.model == "resnet" else distilbert)(args.data)
    reference = log_probabilities(model, batches)
    expected = reference.argmax(dim=-1)
    for run in args.runs:
        start = time.process_time()
        quantized = fq.quantize(model, dataclasses.replace(config_for(run), effort=args.effort), calibration)
        seconds = time.process_time() - start
        scores = log_probabilities(as_module(decode_weights(quantized.program.copy())), batches)
        got, kl = scores.argmax(dim=-1), F.kl_div(scores, reference, reduction="batchmean", log_target=True)
        shares = {"agrees": got == expected, "correct": got == labels, "float_correct": expected == labels}
        result = {"model": args.model, "run": run, "effort": args.effort, "cpu_seconds": round(seconds)}
        result["kl"] = round(kl.item(), 4)
        result["recipe"] = [
            event.detail
            for event in fq.inspect(quantized).events
            if event.subject in ("the recipe", "the scales and vectors")
        ]
        print(
            json.dumps(
                result | {name: round(hits.float().mean().item(), 4) for name, hits in shares.items()}
            ),
            flush=True,
        )


if __name__ == "__main__":
    main()
