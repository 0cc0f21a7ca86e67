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
    "2b": ((2048, 8192, 32, 8, 49152), 30, True),
    "7b": ((4096, 11008, 32, 32, 49152), 32, False),
    "70b": ((8192, 28672, 64, 8, 128256), 80, False),
}
_BLOCK = 128


def make(parent: Path, shape: str, layers: int | None = None, *, in_fp8: bool = False) -> Path:
    """The folder, which is written unless it is there. `in_fp8` stores the blocks' matrices in block FP8."""
    sizes, usual, is_tied = SHAPES[shape]
    folder = parent / f"{shape}-{layers or usual}{'-fp8' if in_fp8 else ''}"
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
    places = {}
    for file, names in shards.items():
        tensors = {name: _random(parameters[name].shape) for name in names}
        for name in [name for name in names if in_fp8 and name.endswith("_proj.weight")]:
            tensors[name], tensors[f"{name}_scale_inv"] = _in_fp8(tensors[name])
        save_file(tensors, folder / file, {"format": "pt"})
        places |= dict.fromkeys(tensors, file)
    if in_fp8:
        config.quantization_config = {"quant_method": "fp8", "weight_block_size": [_BLOCK, _BLOCK]}
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    transformers.AutoTokenizer.from_pretrained(yardstick.LLM).save_pretrained(folder)
    config.save_pretrained(folder)
    return folder


def _in_fp8(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = weight.float().unflatten(1, (-1, _BLOCK)).unflatten(0, (-1, _BLOCK))
    scales = blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    return (blocks / scales).to(torch.float8_e4m3fn).view(weight.shape), scales[:, 0, :, 0].contiguous()


def _random(shape: torch.Size) -> torch.Tensor:
    """Rows are slices of one random sequence, since drawing billions of numbers takes minutes."""
    if len(shape) == 1:
        return (1 + 0.1 * torch.randn(shape)).bfloat16()
    slices = (0.02 * torch.randn(1 << 20)).bfloat16().unfold(0, shape[1], 1)
    return slices.index_select(0, torch.randperm(len(slices))[: shape[0]])
