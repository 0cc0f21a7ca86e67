"""Writes a Hugging Face folder: whole and checked, or not at all."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxquant.backends import ownership, side_files
from fxquant.backends.atomic import staged_folder
from fxquant.backends.checkpoints import verify as checking
from fxquant.backends.checkpoints.contents import Contents
from fxquant.backends.exported import Exported, Verify, report
from fxquant.backends.saved import weights_file
from fxquant.errors import ExportError
from fxquant.models.module import ProgramModule

SHARD_BYTES = 5_000_000_000
_INDEX = "model.safetensors.index.json"


def write(
    module: ProgramModule,
    contents: Contents,
    quantized: dict[str, Tensor],
    path: Path,
    tokenizer: Any,
    verify: Verify,
    shard_bytes: int,
) -> Exported:
    if not isinstance(shard_bytes, int) or shard_bytes < 1:
        raise ExportError(f"max_shard_bytes is {shard_bytes!r}; it must be a positive number of bytes.")
    if contents.dtype is not torch.float32 and _has_finer_scales(quantized):
        contents.notices.append(
            f"Loaders may round the scales to the model's {contents.dtype}. Quantize with "
            f"target={contents.format!r}, which solves on such scales."
        )
    program, check = module.program, None
    with staged_folder(path, last=ownership.CONFIG) as stage:
        side_files.write(program, stage, tokenizer, path, ownership.CONFIG)
        _write_shards(stage, program.carried.extras | contents.floats | quantized, shard_bytes)
        if generation := _generation_config(module):
            _write_json(stage / "generation_config.json", generation)
        _write_json(stage / ownership.CONFIG, contents.config)
        nbytes = sum(file.stat().st_size for file in stage.rglob("*") if file.is_file())
        if verify:
            check = checking.check(
                module, contents, stage, side_files.tokenizer_of(program, tokenizer), verify
            )
    if program.signature.is_causal_lm and not ownership.tokenizer_files(path):
        contents.notices.append("The folder has no tokenizer. Pass tokenizer= to include one.")
    return report(path, contents.format, nbytes, contents.notices, check)


def _has_finer_scales(tensors: dict[str, Tensor]) -> bool:
    return any(
        name.endswith((".weight_scale", ".scales")) and tensor.dtype is torch.float32
        for name, tensor in tensors.items()
    )


def _generation_config(module: ProgramModule) -> dict[str, Any] | None:
    if hasattr(module, "generation_config"):  # users set their defaults on it
        return dict(json.loads(module.generation_config.to_json_string()))  # type: ignore[operator,union-attr]
    return module.program.metadata.generation_config


def _write_json(file: Path, value: Any) -> None:
    file.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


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
        weights_file.write({name: tensors[name] for name in names}, stage / file, {"format": "pt"})
        files |= dict.fromkeys(names, file)
    if len(shards) > 1:
        total = sum(tensor.nbytes for tensor in tensors.values())
        _write_json(stage / _INDEX, {"metadata": {"total_size": total}, "weight_map": files})
