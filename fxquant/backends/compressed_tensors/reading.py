"""Decodes a compressed-tensors checkpoint by the rules of its loaders, with no code of the writer's."""

from __future__ import annotations

import re
from pathlib import Path

from torch import Tensor

from fxquant.backends.checkpoints.reading import (
    Checkpoint,
    Spec,
    StoredMatrix,
    StoredRounding,
    StoredScheme,
    unpack,
)
from fxquant.config.fields import JsonObject

_FLOAT_ELEMENTS = {4: "fp4", 6: "fp6_e2m3", 8: "fp8_e4m3"}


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
        if fields is None:
            return None
        bits, strategy = fields["num_bits"], fields["strategy"]
        return Spec(
            f"int{bits}" if fields["type"] == "int" else _FLOAT_ELEMENTS[bits],
            strategy.removeprefix("tensor_"),
            fields["group_size"] or 0,
            fields["symmetric"],
            bool(fields["dynamic"]),
            strategy == "tensor_group",
        )

    def cache(self, module: str, kind: str, projection: str) -> StoredRounding | None:
        return self.rounding(f"{module}.{kind}", self._spec(self.rules["kv_cache_scheme"]))

    def _outer_scale(self, prefix: str) -> Tensor:
        return 1 / self.tensors.pop(f"{prefix}_global_scale")

    def _matrix(self, module: str, spec: Spec) -> StoredMatrix:
        is_packed = f"{module}.weight_packed" in self.tensors
        stored = self.tensors.pop(f"{module}.weight_packed" if is_packed else f"{module}.weight")
        if not spec.is_integer:
            return self._floats(module, spec, stored)
        scale = self.tensors.pop(f"{module}.weight_scale")
        if not is_packed:
            return StoredMatrix((len(stored), stored.shape[1]), stored.__getitem__, scale)
        height, width = self.tensors.pop(f"{module}.weight_shape").tolist()

        def signed(packed: Tensor, count: int) -> Tensor:
            return unpack(packed, spec.bits, count).short() - (1 << (spec.bits - 1))

        zero_point = None
        if not spec.symmetric:
            zero_point = signed(self.tensors.pop(f"{module}.weight_zero_point").T, height).T
        return StoredMatrix((height, width), lambda rows: signed(stored[rows], width), scale, zero_point)
