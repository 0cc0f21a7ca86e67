"""Decodes a checkpoint from its files alone, by the rules of the formats' loaders, with no code of the writers'."""

from __future__ import annotations

import fnmatch
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fxquant.models.checkpoint import mapped_tensors

_VALUES_AT_ONCE = 1 << 20
_FLOAT_ELEMENTS = {4: "fp4", 6: "fp6_e2m3", 8: "fp8_e4m3"}
_EXPONENT_BITS = {"fp4": 2, "fp6_e2m3": 2, "fp6_e3m2": 3}
# The nibble of a word that holds each of eight neighbours.
_NIBBLES = {"order": [0, 1, 2, 3, 4, 5, 6, 7], "reorder": [0, 4, 1, 5, 2, 6, 3, 7]}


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


class Scheme(NamedTuple):
    weight: Spec | None = None
    input: Spec | None = None
    output: Spec | None = None


class Rounding(NamedTuple):
    """How an activation is quantized. `scale` is a static one, or NVFP4's outer scale."""

    spec: Spec
    scale: float = 1.0
    zero_point: int = 0


class _Matrix(NamedTuple):
    """value = (element - zero_point) * scale, with parameters of [rows, groups] or one for all."""

    shape: tuple[int, int]
    elements: Callable[[slice], Tensor]
    scale: Tensor
    zero_point: Tensor | None = None
    outer_scale: Tensor | None = None


class Checkpoint:
    """`tensors` are those that have not been read yet: in the end, the float ones."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.config, self.rules = config, config.pop("quantization_config")
        index = folder / "model.safetensors.index.json"
        places = json.loads(index.read_bytes())["weight_map"] if index.exists() else None
        self.tensors = {
            name: tensor
            for file in sorted(set(places.values()) if places else ["model.safetensors"])
            for name, tensor in mapped_tensors(folder / file).items()
            if places is None or places.get(name) == file
        }

    def scheme(self, module: str) -> Scheme:
        """What the config says of a linear layer or of an expert's projection."""
        raise NotImplementedError

    def cache(self, module: str, kind: str, projection: str) -> Rounding | None:
        """For the keys ("k") or values ("v") of an attention module, which come from `projection`."""
        raise NotImplementedError

    def _matrix(self, module: str, spec: Spec) -> _Matrix:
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

    def rounding(self, prefix: str, spec: Spec | None) -> Rounding | None:
        if spec is None:
            return None
        if spec.has_outer_scale:
            return Rounding(spec, float(self._outer_scale(prefix)))
        if spec.is_dynamic:
            return Rounding(spec)
        zero_point = self.tensors.pop(f"{prefix}_zero_point") if self._has_zero_point(spec) else 0
        return Rounding(spec, float(self.tensors.pop(f"{prefix}_scale")), int(zero_point))

    def _has_zero_point(self, spec: Spec) -> bool:
        return not spec.symmetric

    def _floats(self, module: str, spec: Spec, stored: Tensor) -> _Matrix:
        scale = self.tensors.pop(f"{module}.weight_scale")
        outer = self._outer_scale(f"{module}.weight") if spec.has_outer_scale else None
        width = stored.shape[1] * 8 // spec.bits

        def elements(rows: slice) -> Tensor:
            if spec.bits == 8:
                return stored[rows]
            return _minifloats(spec)[_fields(stored[rows], spec.bits, width).long()]

        return _Matrix((len(stored), width), elements, scale, None, outer)


def _fields(packed: Tensor, bits: int, count: int) -> Tensor:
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


class _Compressed(Checkpoint):
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        super().__init__(folder, config)
        self.groups = {t: group for group in self.rules["config_groups"].values() for t in group["targets"]}
        self.patterns = {re.compile(t[3:]): t for t in self.groups if t.startswith("re:")}
        self.ignored = set(self.rules["ignore"])

    def scheme(self, module: str) -> Scheme:
        matching = (target for pattern, target in self.patterns.items() if pattern.match(module))
        group = self.groups.get(module) or self.groups.get(next(matching, "Linear"))
        if group is None or module in self.ignored:
            return Scheme()
        return Scheme(
            *(self._spec(group[key]) for key in ("weights", "input_activations", "output_activations"))
        )

    @staticmethod
    def _spec(fields: dict[str, Any] | None) -> Spec | None:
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

    def cache(self, module: str, kind: str, projection: str) -> Rounding | None:
        return self.rounding(f"{module}.{kind}", self._spec(self.rules["kv_cache_scheme"]))

    def _outer_scale(self, prefix: str) -> Tensor:
        return 1 / self.tensors.pop(f"{prefix}_global_scale")

    def _matrix(self, module: str, spec: Spec) -> _Matrix:
        is_packed = f"{module}.weight_packed" in self.tensors
        stored = self.tensors.pop(f"{module}.weight_packed" if is_packed else f"{module}.weight")
        if not spec.is_integer:
            return self._floats(module, spec, stored)
        scale = self.tensors.pop(f"{module}.weight_scale")
        if not is_packed:
            return _Matrix((len(stored), stored.shape[1]), stored.__getitem__, scale)
        height, width = self.tensors.pop(f"{module}.weight_shape").tolist()

        def signed(packed: Tensor, count: int) -> Tensor:
            return _fields(packed, spec.bits, count).short() - (1 << (spec.bits - 1))

        zero_point = None
        if not spec.symmetric:
            zero_point = signed(self.tensors.pop(f"{module}.weight_zero_point").T, height).T
        return _Matrix((height, width), lambda rows: signed(stored[rows], width), scale, zero_point)


class _Quark(Checkpoint):
    parts = ("weight", "weight_scale", "weight_zero_point")

    def scheme(self, module: str) -> Scheme:
        if module in self.rules["exclude"]:
            return Scheme()
        rule = self._rule(module, "layer_quant_config") or self.rules["global_quant_config"]
        output = None if self._rule(module, "kv_cache_quant_config") else rule["output_tensors"]
        return Scheme(*map(self._spec, (rule["weight"], rule["input_tensors"], output)))

    def _rule(self, module: str, key: str) -> Any:
        rules = self.rules[key]
        return next((rules[pattern] for pattern in rules if fnmatch.fnmatchcase(module, pattern)), None)

    @staticmethod
    def _spec(given: Any) -> Spec | None:
        if given is None:
            return None
        fields = given[0] if isinstance(given, list) else given
        scope = fields["qscheme"].removeprefix("per_")
        return Spec(
            fields["dtype"],
            "token" if scope == "channel" and fields["ch_axis"] == 1 else scope,
            fields["group_size"] or 0,
            fields["symmetric"],
            fields["is_dynamic"],
            isinstance(given, list),
        )

    def cache(self, module: str, kind: str, projection: str) -> Rounding | None:
        rule = self._rule(projection, "kv_cache_quant_config")
        return self.rounding(f"{projection}.output", rule and self._spec(rule["output_tensors"]))

    def _has_zero_point(self, spec: Spec) -> bool:
        return spec.is_integer

    def _outer_scale(self, prefix: str) -> Tensor:
        return self.tensors.pop(f"{prefix}_scale_2")

    def _matrix(self, module: str, spec: Spec) -> _Matrix:
        if not spec.is_integer:
            return self._floats(module, spec, self.tensors.pop(f"{module}.weight"))
        codes, scale, zero_point = (self.tensors.pop(f"{module}.{part}") for part in self.parts)
        if spec.bits == 4:
            codes, zero_point = (self._nibbles(torch.atleast_2d(part), spec) for part in (codes, zero_point))
        if spec.scope == "group":
            codes, scale, zero_point = codes.T, scale.T, zero_point.T
        return _Matrix((len(codes), codes.shape[1]), codes.__getitem__, scale, zero_point)

    def _nibbles(self, words: Tensor, spec: Spec) -> Tensor:
        order = _NIBBLES[self.rules.get("export", self.rules)["pack_method"]]
        fields = _fields(words, 4, 8 * words.shape[1]).unflatten(1, (-1, 8))[..., order].flatten(1)
        # vLLM goes by the symmetry, not by the name of the type.
        return (fields ^ 8).view(torch.int8) - 8 if spec.symmetric else fields


class _Fp8(_Quark):
    def scheme(self, module: str) -> Scheme:
        if module in self.rules["ignored_layers"]:
            return Scheme()
        is_dynamic = self.rules["activation_scheme"] == "dynamic"
        return Scheme(Spec("fp8_e4m3"), Spec("fp8_e4m3", is_dynamic=is_dynamic))

    def cache(self, module: str, kind: str, projection: str) -> Rounding | None:
        return self.rounding(f"{module}.{kind}", self.rules["kv_cache_scheme"] and Spec("fp8_e4m3"))


class _Awq(_Quark):
    parts = ("qweight", "scales", "qzeros")

    def scheme(self, module: str) -> Scheme:
        if module in self.rules["modules_to_not_convert"]:
            return Scheme()
        return Scheme(Spec(f"uint{self.rules['bits']}", "group", self.rules["group_size"], symmetric=False))


_READERS = {"compressed-tensors": _Compressed, "quark": _Quark, "fp8": _Fp8, "awq": _Awq}


def read(folder: Path) -> Checkpoint:
    config = json.loads((folder / "config.json").read_bytes())
    return _READERS[config["quantization_config"]["quant_method"]](folder, config)
