"""Decodes a checkpoint from its files alone, by the rules of the formats' loaders, with no code of the writers'."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fxquant.config.fields import JsonObject
from fxquant.models.checkpoint import mapped_tensors

_VALUES_AT_ONCE = 1 << 20
_EXPONENT_BITS = {"fp4": 2, "fp6_e2m3": 2, "fp6_e3m2": 3}


class Spec(NamedTuple):
    element: str  # such as "int4" or "fp8_e4m3"
    scope: str = "tensor"
    group_size: int = 0
    symmetric: bool = True
    is_dynamic: bool = False
    has_outer_scale: bool = False

    @property
    def bits(self) -> int:
        return int(re.findall(r"\d+", self.element)[0])

    @property
    def is_integer(self) -> bool:
        return "int" in self.element


class StoredScheme(NamedTuple):
    weight: Spec | None = None
    input: Spec | None = None
    output: Spec | None = None


class StoredRounding(NamedTuple):
    """How an activation is quantized. `scale` is a static one, or NVFP4's outer scale."""

    spec: Spec
    scale: float = 1.0
    zero_point: int = 0


class StoredMatrix(NamedTuple):
    """value = (element - zero_point) * scale, with parameters of [rows, groups] or one for all."""

    shape: tuple[int, int]
    elements: Callable[[slice], Tensor]
    scale: Tensor
    zero_point: Tensor | None = None
    outer_scale: Tensor | None = None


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

    def _matrix(self, module: str, spec: Spec) -> StoredMatrix:
        raise NotImplementedError

    def _outer_scale(self, prefix: str) -> Tensor:
        raise NotImplementedError

    def weight(self, module: str, spec: Spec) -> Iterator[Tensor]:
        """Runs of its rows, in float32."""
        matrix = self._matrix(module, spec)
        height, width = matrix.shape
        run = spec.group_size or width

        def spread(parameter: Tensor, rows: slice) -> Tensor:
            if spec.scope == "tensor":
                return parameter.reshape(()).float()
            return parameter.reshape(height, width // run)[rows].float().repeat_interleave(run, 1)

        step = max(_VALUES_AT_ONCE // width, 1)
        for rows in (slice(start, start + step) for start in range(0, height, step)):
            elements, scale = matrix.elements(rows).float(), spread(matrix.scale, rows)
            if matrix.scale.dtype is torch.uint8:
                scale = torch.exp2(scale - 127)
            if matrix.outer_scale is not None:
                scale = scale * matrix.outer_scale
            if matrix.zero_point is not None:
                elements = elements - spread(matrix.zero_point, rows)
            yield elements * scale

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

    def _floats(self, module: str, spec: Spec, stored: Tensor) -> StoredMatrix:
        scale = self.tensors.pop(f"{module}.weight_scale")
        outer = self._outer_scale(f"{module}.weight") if spec.has_outer_scale else None
        width = stored.shape[1] * 8 // spec.bits

        def elements(rows: slice) -> Tensor:
            if spec.bits == 8:
                return stored[rows]
            return _minifloats(spec)[unpack(stored[rows], spec.bits, width).long()]

        return StoredMatrix((len(stored), width), elements, scale, None, outer)


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` unsigned fields of each row, which is a little-endian bit stream."""
    data, mask = packed.flatten().view(torch.uint8).reshape(len(packed), -1), (1 << bits) - 1
    if 8 % bits == 0:
        return torch.stack([data >> shift & mask for shift in range(0, 8, bits)], -1).flatten(1)[:, :count]
    starts, data = torch.arange(count) * bits, functional.pad(data, (0, 1)).int()
    return ((data[:, starts // 8] | data[:, starts // 8 + 1] << 8) >> starts % 8 & mask).to(torch.uint8)


def _minifloats(spec: Spec) -> Tensor:
    exponent_bits = _EXPONENT_BITS[spec.element]
    steps, bias = 1 << (spec.bits - 1 - exponent_bits), (1 << (exponent_bits - 1)) - 1
    sizes = [
        (bool(exponent) + step / steps) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(1 << exponent_bits)
        for step in range(steps)
    ]
    return torch.tensor([*sizes, *(-size for size in sizes)])
