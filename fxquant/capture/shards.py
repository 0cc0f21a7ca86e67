"""A Hugging Face model whose weights stay in their safetensors files until they are read."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from fxquant.capture import pretrained
from fxquant.errors import LoadError, first_line, warn
from fxquant.runs.paging import MappedFile, Scratch

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def load(
    name: pretrained.Name,
    scratch: Scratch,
    dtype: str | torch.dtype = "auto",
    *,
    trust_remote_code: bool = False,
) -> Any:
    """transformers builds it on the meta device and renames its tensors; those that it converts go to `scratch`."""
    import transformers

    config = pretrained.load_config(name, trust_remote_code=trust_remote_code)
    with pretrained.loading(name, "a model") as source, _paging_parameters(scratch):
        if not (files := _shards(source)):
            warn(
                f"{name} has no safetensors files, so it may need memory for all its weights while it loads."
            )
            return pretrained.load(name, dtype, trust_remote_code=trust_remote_code)
        tensors = {key: tensor for file in files for key, tensor in _tensors_in(file).items()}
        cls = pretrained.model_class(source, config, trust_remote_code=trust_remote_code)
        model, report = cls.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=pretrained.dtype_for(config, dtype),
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):
            warn(
                f"{name} lacks {len(missing)} of the model's tensors, such as {missing[0]}; they are random."
            )
        model.name_or_path = model.config.name_or_path = source
        if model.can_generate():
            with contextlib.suppress(OSError):  # it has none of its own
                model.generation_config = transformers.GenerationConfig.from_pretrained(source)
    return model


@contextlib.contextmanager
def _paging_parameters(scratch: Scratch) -> Iterator[None]:
    def page(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if not parameter.is_meta:
            parameter.data = scratch.keep(parameter.data)

    variable = "HF_DEACTIVATE_ASYNC_LOAD"  # its threads would convert all tensors before the first is paged
    earlier, os.environ[variable] = os.environ.get(variable), "1"
    try:
        with nn.modules.module.register_module_parameter_registration_hook(page):
            yield
    finally:
        os.environ.pop(variable)
        os.environ.update({} if earlier is None else {variable: earlier})


def _shards(source: str) -> list[Path]:
    from transformers.utils import cached_file

    def find(file: str) -> Path | None:
        found = cached_file(source, file, _raise_exceptions_for_missing_entries=False)
        return None if found is None else Path(found)

    if single := find(_SINGLE):
        return [single]
    if not (index := find(_INDEX)):
        return []
    shards = []
    for file in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise LoadError(f"{index} points outside its folder, to {file}. Use a copy that does not.")
        if not (shard := find(file)):
            raise LoadError(f"{source} lacks {file}, which its index lists. Download the model again.")
        shards.append(shard)
    return shards


def _tensors_in(path: Path) -> dict[str, Tensor]:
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
        if entry["dtype"] not in _DTYPES:
            raise LoadError(
                f"{key} in {path} is {entry['dtype']}: it is quantized already. Pass the float model."
            )
        start, stop = entry["data_offsets"]
        tensors[key] = mapped.tensor(base + start, base + stop, _DTYPES[entry["dtype"]], entry["shape"])
    return tensors
