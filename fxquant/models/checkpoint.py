"""The weight files of a transformers model, found as `from_pretrained` finds them."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import safe_open
from torch import Tensor

from fxquant.compat.transformers_api import read_weights
from fxquant.errors import LoadError, first_line
from fxquant.models import prequantized
from fxquant.models.hub import find_file
from fxquant.models.prequantized.encoding import WAY_OUT, Encoding, Stored, holds_codes, is_fp8
from fxquant.runs.paging import MappedFile

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def weight_files(source: str, config: PreTrainedConfig) -> list[Path]:
    """`source` is a folder or a hub name. The list is empty if there are none."""
    named = getattr(config, "transformers_weights", None)
    found = (_inside(source, name) for name in ([named] if named else _USUAL_NAMES))
    first = next(filter(None, found), None)
    if first is None:
        return []
    files = _shards(source, first) if first.name.endswith(".index.json") else [first]
    further = (_inside(source, name) for name in getattr(type(config), "extra_files", ()))
    return [*files, *filter(None, further)]


def _inside(source: str, name: str) -> Path | None:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise LoadError(f"{source} points outside its folder, to {name}. Use a copy that does not.")
    return find_file(source, name)


def _shards(source: str, index: Path) -> list[Path]:
    shards = []
    for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
        if not (shard := _inside(source, name)):
            raise LoadError(f"{source} lacks {name}, which its index lists. Download the model again.")
        shards.append(shard)
    return shards


def are_mapped(files: list[Path]) -> bool:
    """Whether their tensors are read only when they are used."""
    return bool(files) and all(file.suffix == ".safetensors" for file in files)


def encoding_of(source: str) -> Encoding | None:
    """None for a float model. It reads only config.json, and refuses what cannot be decoded."""
    config_file = find_file(source, "config.json")
    return None if config_file is None else prequantized.encoding_in(config_file, source)


def weights_in(source: str, config: PreTrainedConfig) -> Stored:
    encoding, tensors = encoding_of(source), _tensors_in(weight_files(source, config))
    if encoding is not None:
        return encoding.sort(tensors)
    for key, tensor in tensors.items():
        if holds_codes(key, tensor):
            raise LoadError(
                f"{source} is quantized already: {key} is {tensor.dtype}. Its config.json has no quantization_config "
                f"that says how to decode it. {WAY_OUT}"
            )
    return Stored(dict(tensors), [])


def own_dtype(source: str, config: PreTrainedConfig) -> torch.dtype | None:
    """That of its first float tensor. Scales do not count."""
    is_float = encoding_of(source) is None
    stored = _tensors_in(weight_files(source, config)[:1]) if is_float else weights_in(source, config).weights
    floats = (x for x in stored.values() if isinstance(x, Tensor) and x.is_floating_point() and not is_fp8(x))
    return next((x.dtype for x in floats), None)


def _tensors_in(files: list[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file in files:
        tensors |= mapped_tensors(file) if are_mapped([file]) else read_weights(file)
    return tensors


def mapped_tensors(path: Path) -> dict[str, Tensor]:
    """Those of any safetensors file."""
    try:
        with safe_open(path, "numpy"):  # checks that the header describes the file
            pass
    except Exception as error:
        raise LoadError(f"{path} is damaged ({first_line(error)}). Download it again.") from error
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        base = file.tell()
    header.pop("__metadata__", None)
    mapped, tensors = MappedFile(path), {}
    for key, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise LoadError(f"{key} in {path} is {entry['dtype']}, which fxquant does not read. {WAY_OUT}")
        start, stop = entry["data_offsets"]
        tensors[key] = mapped.tensor(base + start, base + stop, DTYPES[entry["dtype"]], entry["shape"])
    return tensors
