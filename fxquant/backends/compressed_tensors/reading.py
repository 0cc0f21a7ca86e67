"""Decodes a compressed-tensors checkpoint by the rules of its loaders, with no code of the writer's."""

from __future__ import annotations

import re
from pathlib import Path

from torch import Tensor

from fxquant.backends.checkpoints.reading import Checkpoint, StoredRounding, StoredScheme
from fxquant.config.fields import JsonObject
from fxquant.models.prequantized.compressed_tensors import matrix_of, spec_of, take_parts
from fxquant.models.prequantized.matrices import Spec, StoredMatrix


class CompressedCheckpoint(Checkpoint):
    def __init__(self, folder: Path, config: JsonObject) -> None:
        super().__init__(folder, config)
        self.groups = {t: group for group in self.rules["config_groups"].values() for t in group["targets"]}
        self.patterns = {re.compile(t[3:]): t for t in self.groups if t.startswith("re:")}
        self.ignored = set(self.rules["ignore"])

    def scheme(self, module: str) -> StoredScheme:
        matching = (target for pattern, target in self.patterns.items() if pattern.match(module))
        group = self.groups.get(module) or self.groups.get(next(matching, "Linear"))
        if group is None or module in self.ignored:
            return StoredScheme()
        return StoredScheme(
            *(self._spec(group[key]) for key in ("weights", "input_activations", "output_activations"))
        )

    @staticmethod
    def _spec(fields: JsonObject | None) -> Spec | None:
        return None if fields is None else spec_of(fields)

    def cache(self, module: str, kind: str, projection: str) -> StoredRounding | None:
        return self.rounding(f"{module}.{kind}", self._spec(self.rules["kv_cache_scheme"]))

    def _outer_scale(self, prefix: str) -> Tensor:
        return 1 / self.tensors.pop(f"{prefix}_global_scale")

    def matrix(self, module: str, spec: Spec) -> StoredMatrix | None:
        return matrix_of(take_parts(self.tensors, f"{module}.weight"), spec)
