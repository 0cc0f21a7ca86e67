"""Whether a vision-language model's checkpoint is whole, and describes images as the float model does.

python benchmarks/vision_language.py DATA WORK [MODEL]
"""

from __future__ import annotations

import argparse
import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
import transformers
from PIL import Image

_QUESTION = [
    {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this picture."}]}
]
_NEW_TOKENS = 24


def read_images(data: Path, count: int) -> list[Image.Image]:
    with tarfile.open(data / "imagenet" / "eval.tar") as archive:
        names = sorted(name for name in archive.getnames() if name.endswith(".jpg"))[:count]
        return [Image.open(io.BytesIO(archive.extractfile(name).read())).convert("RGB") for name in names]


@torch.no_grad()
def descriptions(source: str, images: list[Image.Image]) -> list[str]:
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    print(f"{source}: {len(report['missing_keys'])} missing, {len(report['unexpected_keys'])} unexpected")
    processor = transformers.AutoProcessor.from_pretrained(source)
    prompt, texts = processor.apply_chat_template(_QUESTION, add_generation_prompt=True), []
    for image in images:
        inputs = processor(text=prompt, images=[image], do_image_splitting=False, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=_NEW_TOKENS, do_sample=False)
        texts.append(processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    return texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--images", type=int, default=6)
    arguments = parser.parse_args()
    output = str(arguments.work / "vision-language")
    command = [
        "quantize",
        arguments.model,
        "--scheme",
        "w8a16",
        "--format",
        "compressed-tensors",
        "-o",
        output,
    ]
    subprocess.run([sys.executable, "-m", "fxquant", *command], check=True)
    images = read_images(arguments.data, arguments.images)
    pairs = list(zip(descriptions(arguments.model, images), descriptions(output, images), strict=True))
    for theirs, ours in pairs:
        print(f"float:     {theirs!r}\nquantized: {ours!r}")
    print(f"{sum(a == b for a, b in pairs)} of {len(pairs)} descriptions are the same, word for word.")


if __name__ == "__main__":
    main()
