"""A transformers model as its files show it. None of its code is run."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fxquant.config.fields import JsonObject
from fxquant.errors import LoadError
from fxquant.ir.metadata import Metadata
from fxquant.ir.program import Carried, Event
from fxquant.models import checkpoint, hub, prequantized, pretrained, side_files
from fxquant.models.prequantized.decoding import decoded
from fxquant.models.prequantized.matrices import StoredWeight
from fxquant.runs.paging import Scratch

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class ModelFiles:
    weights: dict[str, Tensor | StoredWeight]
    dtype: torch.dtype  # that it computes in
    metadata: Metadata
    carried: Carried
    events: list[Event]
    # On the meta device, if transformers has the class. Its loader may know the layers by other names.
    outline: PreTrainedModel | None

    @property
    def config(self) -> JsonObject:
        return self.metadata.hf_config or {}

    @property
    def float_shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            name: tuple(weight.shape)
            for name, weight in self.weights.items()
            if isinstance(weight, StoredWeight) or weight.is_floating_point()
        }

    def read(self, name: str, scratch: Scratch | None = None) -> Tensor:
        return decoded(self.weights[name], self.dtype, scratch)

    def nbytes(self, name: str) -> int:
        """Of what `read` returns."""
        weight = self.weights[name]
        return weight.numel() * (weight.dtype if isinstance(weight, Tensor) else self.dtype).itemsize


def open_files(name: pretrained.Name, dtype: str | torch.dtype) -> ModelFiles:
    import transformers

    with pretrained.loading(pretrained.pinned(name), "a model") as source:
        pretrained.check_source(source)
        config_file = hub.find_file(source, "config.json")
        if config_file is None or not isinstance(fields := side_files.json_in(config_file), dict):
            raise LoadError(f"{name} has no config.json that can be read. Check the folder or the hub name.")
        fields, outline = side_files.public_fields(prequantized.float_fields(fields)), _outline(source)
        config = transformers.PreTrainedConfig(
            dtype=fields.get("dtype") or fields.get("torch_dtype"),
            transformers_weights=fields.pop("transformers_weights", None),
        )
        config = config if outline is None else pretrained.load_config(source)
        if not checkpoint.are_mapped(checkpoint.weight_files(source, config)):
            raise LoadError(f"{name} has no safetensors files. Convert it, or pass it to fq.quantize.")
        stored, chosen = checkpoint.weights_in(source, config), pretrained.dtype_for(source, config, dtype)
        is_local = Path(source).is_dir()
        folder = config_file.parent if is_local else hub.fetch_side_files(source)
        generation = hub.find_file(source, "generation_config.json")
        keys = ["dtype", *(fields.keys() & {"torch_dtype"})]  # its own code may need an older transformers
        metadata = Metadata(
            hf_class=next(iter(fields.get("architectures") or ()), None),
            hf_config=fields | dict.fromkeys(keys, str(chosen).removeprefix("torch.")),
            generation_config=side_files.public_fields(side_files.json_in(generation))
            if generation
            else None,
            source=None if is_local else hub.split(source)[0],
        )
        carried = Carried(
            files=side_files.read(folder), revision=hub.commit_of(folder), license=hub.license_in(folder)
        )
    return ModelFiles(stored.weights, chosen, metadata, carried, stored.events, outline)


def _outline(source: str) -> PreTrainedModel | None:
    try:
        return pretrained.skeleton(source)
    except pretrained.UnknownModelError:
        return None
