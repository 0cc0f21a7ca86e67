"""Writes a Hugging Face folder, whole or not at all."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from fxquant.backends.atomic import check_folder, staged_folder
from fxquant.backends.checkpoints.contents import Contents
from fxquant.backends.exported import Exported, announce, find_tokenizer
from fxquant.capture.module import ProgramModule
from fxquant.errors import ExportError

SHARD_BYTES = 5_000_000_000
_INDEX = "model.safetensors.index.json"
_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def write(
    module: ProgramModule,
    contents: Contents,
    quantized: dict[str, Tensor],
    path: Path,
    tokenizer: Any,
    shard_bytes: int,
) -> Exported:
    if not isinstance(shard_bytes, int) or shard_bytes < 1:
        raise ExportError(f"max_shard_bytes is {shard_bytes!r}; it must be a positive number of bytes.")
    check_folder(path)
    earlier = _earlier_weights(path)
    tokenizer = find_tokenizer(module.program, tokenizer)
    if tokenizer is None and module.program.signature.is_causal_lm:
        contents.notices.append("The folder has no tokenizer. Pass tokenizer= to include one.")
    if contents.dtype is not torch.float32 and _has_finer_scales(quantized):
        contents.notices.append(
            f"Loaders may round the scales to the model's {contents.dtype}. Quantize with "
            f"target={contents.format!r}, which solves on such scales."
        )
    with staged_folder(path, last="config.json", obsolete=earlier) as stage:
        _write_shards(stage, contents.floats | quantized, shard_bytes)
        if tokenizer is not None:
            tokenizer.save_pretrained(stage)
        if generation := _generation_config(module):
            _write_json(stage / "generation_config.json", generation)
        _write_json(stage / "config.json", contents.config)
        nbytes = sum(file.stat().st_size for file in stage.rglob("*") if file.is_file())
    return Exported(path, contents.format, nbytes, announce(contents.notices))


def _has_finer_scales(tensors: dict[str, Tensor]) -> bool:
    return any(
        name.endswith((".weight_scale", ".scales")) and tensor.dtype is torch.float32
        for name, tensor in tensors.items()
    )


def _earlier_weights(path: Path) -> list[str]:
    """The weight files of an earlier export, which a loader would mistake for the new one's."""
    files = [file.name for file in path.glob("model*") if _WEIGHT_FILE.fullmatch(file.name)]
    if not files:
        return []
    try:
        is_export = "quantization_config" in json.loads((path / "config.json").read_text(encoding="utf-8"))
    except (OSError, ValueError):
        is_export = False
    if not is_export:
        raise ExportError(
            f"{path} holds a model that is no quantized checkpoint, and it would be overwritten. "
            "Choose another folder."
        )
    return files


def _generation_config(module: ProgramModule) -> dict[str, Any] | None:
    if hasattr(module, "generation_config"):  # users set their defaults on it
        return dict(json.loads(module.generation_config.to_json_string()))  # type: ignore[operator,union-attr]
    return module.program.metadata.get("generation_config")


def _write_json(file: Path, value: Any) -> None:
    file.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def _unshared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory."""
    owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in tensors.items()}
    return {
        name: tensor.contiguous()
        if owners[tensor.untyped_storage().data_ptr()] == name
        else tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def _write_shards(stage: Path, tensors: dict[str, Tensor], shard_bytes: int) -> None:
    modules: dict[str, list[str]] = {}
    for name in sorted(tensors):
        modules.setdefault(name.rpartition(".")[0], []).append(name)
    shards: list[list[str]] = []
    room = 0
    for names in modules.values():  # loaders that stream expect a layer's codes and scales in one file
        size = sum(tensors[name].nbytes for name in names)
        if size > room:
            shards.append([])
            room = shard_bytes
        shards[-1] += names
        room -= size
    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = (
            "model.safetensors" if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        )
        save_file(_unshared({name: tensors[name] for name in names}), stage / file, metadata={"format": "pt"})
        files |= dict.fromkeys(names, file)
    if len(shards) > 1:
        total = sum(tensor.nbytes for tensor in tensors.values())
        _write_json(stage / _INDEX, {"metadata": {"total_size": total}, "weight_map": files})
