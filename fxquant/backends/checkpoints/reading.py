"""Decodes a checkpoint from its files alone, by the rules of the formats' loaders, with no code of the writers'."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from fxquant.config.fields import JsonObject
from fxquant.models.checkpoint import mapped_tensors
from fxquant.models.prequantized.matrices import Spec, StoredMatrix


class StoredScheme(NamedTuple):
    weight: Spec | None = None
    input: Spec | None = None
    output: Spec | None = None


class StoredRounding(NamedTuple):
    """How an activation is quantized. `scale` is a static one, or NVFP4's outer scale."""

    spec: Spec
    scale: float = 1.0
    zero_point: int = 0


class Checkpoint:
    """`tensors` are those that have not been read yet: in the end, the float ones."""

    fixes_input_scope = True  # or else its server chooses between tokens and tensors

    def __init__(self, folder: Path, config: JsonObject) -> None:
        self.config, self.rules = config, config.pop("quantization_config")
        index = folder / "model.safetensors.index.json"
        places = json.loads(index.read_bytes())["weight_map"] if index.exists() else None
        self.tensors = {
            name: tensor
            for file in sorted(set(places.values()) if places else ["model.safetensors"])
            for name, tensor in mapped_tensors(folder / file).items()
            if places is None or places.get(name) == file
        }

    def scheme(self, module: str) -> StoredScheme:
        """What the config says of a linear layer or of an expert's projection."""
        raise NotImplementedError

    def cache(self, module: str, kind: str, projection: str) -> StoredRounding | None:
        """For the keys ("k") or values ("v") of an attention module, which come from `projection`."""
        raise NotImplementedError

    def matrix(self, module: str, spec: Spec) -> StoredMatrix | None:
        """None if its tensors are not those of the spec."""
        raise NotImplementedError

    def _outer_scale(self, prefix: str) -> Tensor:
        raise NotImplementedError

    def rounding(self, prefix: str, spec: Spec | None) -> StoredRounding | None:
        if spec is None:
            return None
        if spec.has_outer_scale:
            return StoredRounding(spec, float(self._outer_scale(prefix)))
        if spec.is_dynamic:
            return StoredRounding(spec)
        zero_point = self.tensors.pop(f"{prefix}_zero_point") if self._has_zero_point(spec) else 0
        return StoredRounding(spec, float(self.tensors.pop(f"{prefix}_scale")), int(zero_point))

    def _has_zero_point(self, spec: Spec) -> bool:
        return not spec.symmetric
