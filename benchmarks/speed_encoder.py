"""DistilBERT at w8a8-dynamic, batch 1 and 128 tokens: fq.lower and the torch.compile backend against float
eager, Inductor, ONNX Runtime and OpenVINO, and the lowered model's agreement with float on SST-2.

    python benchmarks/speed_encoder.py DATA
"""

from __future__ import annotations

import speed_common as common
import speed_onnxruntime
import speed_openvino
import torch
import transformers
import yardstick
from torch import nn

import fxquant as fq


def agreement(model: nn.Module, reference: nn.Module, data: str) -> str:
    tokenizer, (texts, labels) = (
        transformers.AutoTokenizer.from_pretrained(yardstick.ENCODER),
        yardstick.sentences(data),
    )
    order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
    batches = [
        tokenizer(
            [texts[i] for i in order[at : at + 32]],
            padding=True,
            return_tensors="pt",
            return_token_type_ids=False,
        )
        for at in range(0, len(order), 32)
    ]
    ours, theirs = (
        torch.cat([m(**batch).logits.argmax(-1) for batch in batches]) for m in (model, reference)
    )
    correct = [f"{(answers == labels[order]).float().mean():.1%}" for answers in (ours, theirs)]
    return f"Agreement {(ours == theirs).float().mean():.1%}; correct {correct[0]}, and float {correct[1]}."


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("data", help="the data folder that yardstick.py describes")
    options = parser.parse_args()
    common.start(options)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(yardstick.ENCODER)
    inputs = {"input_ids": torch.randint(1000, 20000, (1, 128)), "attention_mask": torch.ones(1, 128).long()}
    lowered = fq.lower(fq.quantize(model, "w8a8-dynamic", example_inputs=inputs))
    backend = torch.compile(model, backend="fxquant", options={"config": "w8a8-dynamic"})
    inductor = torch.compile(model, options={"freezing": True})
    calls = {
        "fq.lower": lambda: lowered(**inputs),
        'backend="fxquant"': lambda: backend(**inputs),
        "float eager": lambda: model(**inputs),
        "float Inductor": lambda: inductor(**inputs),
        "ONNX Runtime, dynamic int8": speed_onnxruntime.contender(
            model, list(inputs.values()), options.work / "encoder.onnx", options.threads
        ),
        "OpenVINO, static int8": speed_openvino.contender(
            model, [tuple(inputs.values())], options.threads, is_transformer=True
        ),
    }
    times = common.interleave({name: common.timed(call, 7) for name, call in calls.items()}, options.rounds)
    ours = list(calls)[:2]
    common.row(["Runtime", "ms", *(f"Speed-up of {name}" for name in ours)], header=True)
    for name in calls:
        ratios = [f"{common.speedup(times, own, name):.2f}" for own in ours]
        common.row([name, f"{common.median(times, name) * 1e3:.1f}", *ratios])
    print(agreement(lowered, model, options.data))


if __name__ == "__main__":
    main()
