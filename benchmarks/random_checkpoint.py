"""Llama checkpoints of any size with random weights, written a layer at a time."""

from __future__ import annotations

import json
from pathlib import Path

import torch
import transformers
import yardstick
from safetensors.torch import save_file

_FIELDS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
# The sizes above, the layers, and whether the head is tied. 1b has the shape of Llama 3.2 1B.
SHAPES = {
    "small": ((512, 1536, 8, 2, 49152), 4, True),
    "1b": ((2048, 8192, 32, 8, 128256), 16, True),
    "7b": ((4096, 11008, 32, 32, 49152), 32, False),
    "70b": ((8192, 28672, 64, 8, 128256), 80, False),
}


def make(parent: Path, shape: str, layers: int | None = None) -> Path:
    """The folder, which is written unless it is there."""
    sizes, usual, is_tied = SHAPES[shape]
    folder = parent / f"{shape}-{layers or usual}"
    if (folder / "config.json").exists():
        return folder
    config = transformers.LlamaConfig(
        **dict(zip(_FIELDS, sizes, strict=True)),
        num_hidden_layers=layers or usual,
        tie_word_embeddings=is_tied,
        dtype="bfloat16",
        architectures=["LlamaForCausalLM"],
    )
    with torch.device("meta"):
        parameters = dict(transformers.LlamaForCausalLM(config).named_parameters())
    shards: dict[str, list[str]] = {}
    for name in parameters:
        shards.setdefault("-".join(name.split(".")[:3]) + ".safetensors", []).append(name)
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    for file, names in shards.items():
        save_file({name: _random(parameters[name].shape) for name in names}, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: file for file, names in shards.items() for name in names}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    transformers.AutoTokenizer.from_pretrained(yardstick.LLM).save_pretrained(folder)
    config.save_pretrained(folder)
    return folder


def _random(shape: torch.Size) -> torch.Tensor:
    """Rows are slices of one random sequence, since drawing billions of numbers takes minutes."""
    if len(shape) == 1:
        return (1 + 0.1 * torch.randn(shape)).bfloat16()
    slices = (0.02 * torch.randn(1 << 20)).bfloat16().unfold(0, shape[1], 1)
    return slices.index_select(0, torch.randperm(len(slices))[: shape[0]])
