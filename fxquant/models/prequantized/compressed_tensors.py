"""The weights of a compressed-tensors checkpoint, by the rules of its loaders. Our exports are checked by them too."""

from __future__ import annotations

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from fxquant.config.fields import JsonObject
from fxquant.models.prequantized.encoding import Encoding, holds_codes, is_fp8
from fxquant.models.prequantized.matrices import Spec, StoredMatrix, StoredWeight, float_matrix, unpack

_FLOAT_ELEMENTS = {4: "fp4", 6: "fp6_e2m3", 8: "fp8_e4m3"}
_PARTS = ("", "_packed", "_scale", "_global_scale", "_zero_point", "_g_idx", "_shape")
_FLOAT_FORMATS = {"dense", "fakequant"}  # their weights are floats already
_FORMATS = {
    *_FLOAT_FORMATS,
    *(f"{kind}-quantized" for kind in ("int", "float", "naive", "pack", "mxfp8")),
    *(f"{kind}-pack-quantized" for kind in ("nvfp4", "mxfp4", "mxfp6")),
}
_FOLDED_TRANSFORMS = ("weight_input", "weight_output")


class CompressedTensors(Encoding):
    def __init__(self, source: str, fields: JsonObject) -> None:
        super().__init__(source, fields)
        groups = list((fields.get("config_groups") or {}).values())
        self.groups = [group for group in groups if group.get("weights")]
        self.specs = [spec_of(group["weights"]) for group in self.groups]
        self.layouts = {group.get("format") or fields.get("format") or "dense" for group in self.groups}
        if unknown := self.layouts - _FORMATS:
            raise self.refusal(f"its format {min(unknown)!r} is not known")
        self._check_structure(fields)
        self.formats = list(dict.fromkeys(map(str, self.specs)))
        asked = {
            "the source's rounding of weights": self.groups and self.layouts <= _FLOAT_FORMATS,
            "the source's rounding of activations": any(
                group.get("input_activations") or group.get("output_activations") for group in groups
            ),
            "the source's rounding of the KV cache": fields.get("kv_cache_scheme"),
            "the source's sparsity": fields.get("sparsity_config"),
        }
        self.ignored = [what for what, is_asked in asked.items() if is_asked]

    def _check_structure(self, fields: JsonObject) -> None:
        if (layout := (fields.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise self.refusal(f"it is stored with sparsity, as {layout!r}")
        if fields.get("moe_sparsity_config"):
            raise self.refusal("it has sparsity among its experts")
        for name, group in ((fields.get("transform_config") or {}).get("config_groups") or {}).items():
            if any(use["location"] not in _FOLDED_TRANSFORMS for use in group["apply"]):
                raise self.refusal(f"its weights are right only with the online transform {name!r}")

    def take_weights(self, tensors: dict[str, Tensor]) -> dict[str, StoredWeight]:
        weights = {}
        for name in [key.removesuffix("_scale") for key in tensors if key.endswith(".weight_scale")]:
            parts = take_parts(tensors, name)
            if "" in parts and not holds_codes(name, parts[""]) and self.layouts <= _FLOAT_FORMATS:
                tensors[name] = parts[""]
            else:
                readings = (matrix_of(parts, spec) for spec in self._specs(name, parts))
                weights[name] = StoredWeight([self.first_consistent(name, readings)])
        return weights

    def _specs(self, name: str, parts: Mapping[str, Tensor]) -> list[Spec]:
        """The likeliest first. Targets may be classes, or the loader's own names, so the tensors have the last word."""
        module = name.removesuffix(".weight")

        def rank(group: JsonObject) -> tuple[bool, bool]:
            patterns = (target[3:] for target in group["targets"] if target.startswith("re:"))
            return module not in group["targets"], not any(re.match(own, module) for own in patterns)

        return [
            spec
            for group, spec in sorted(zip(self.groups, self.specs, strict=True), key=lambda own: rank(own[0]))
            if "_g_idx" in parts or group["weights"].get("actorder") not in ("group", "dynamic", True)
        ]


def spec_of(arguments: JsonObject) -> Spec:
    bits, size, rows = int(arguments.get("num_bits", 8)), arguments.get("group_size") or 0, 1
    strategy = arguments.get("strategy") or {0: "tensor", -1: "channel"}.get(size, "group")
    if strategy == "block":
        block = arguments["block_structure"]
        rows, size = map(int, block.split("x") if isinstance(block, str) else block)
    if not (1 <= bits <= 8 and rows > 0):
        raise ValueError(f"it has {bits} bits in blocks of {rows} rows")
    return Spec(
        f"int{bits}" if arguments.get("type", "int") == "int" else _FLOAT_ELEMENTS[bits],
        strategy.removeprefix("tensor_"),
        max(size, 0),
        arguments.get("symmetric", True),
        bool(arguments.get("dynamic")),
        strategy == "tensor_group",
        rows,
    )


def take_parts(tensors: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    """The tensors of the weight `name`, by the rest of their names."""
    return {part: tensors.pop(name + part) for part in _PARTS if name + part in tensors}


def matrix_of(parts: Mapping[str, Tensor], spec: Spec) -> StoredMatrix | None:
    """None if they are not what the spec stores."""
    stored, scale, outer = (
        parts.get("_packed", parts.get("")),
        parts.get("_scale"),
        parts.get("_global_scale"),
    )
    if stored is None or scale is None or stored.dim() != 2 or spec.has_outer_scale == (outer is None):
        return None
    if not spec.is_integer:
        if not (is_fp8(stored) if spec.bits == 8 else stored.dtype is torch.uint8):
            return None
        matrix = float_matrix(spec, stored, scale, None if outer is None else 1 / outer.float())
    elif stored.dtype is torch.int8:
        matrix = StoredMatrix(spec, (len(stored), stored.shape[1]), stored.__getitem__, scale)
    elif "_shape" in parts and _is_packed(stored, shape := tuple(parts["_shape"].tolist()), spec):
        matrix = StoredMatrix(spec, shape, lambda rows: _signed(stored[rows], shape[1], spec), scale)
    else:
        return None
    zero_point, groups = parts.get("_zero_point"), parts.get("_g_idx")
    if zero_point is None and not spec.symmetric:
        return None
    if zero_point is not None and zero_point.dtype is torch.int32:  # packed along the rows
        if zero_point.dim() != 2 or not _is_packed(zero_point.T, (scale.shape[-1], len(stored)), spec):
            return None
        zero_point = _signed(zero_point.T, len(stored), spec).T
    is_unset = groups is None or bool((groups == -1).all())
    return matrix._replace(zero_point=zero_point, groups=None if is_unset else groups)


def _is_packed(words: Tensor, shape: tuple[int, ...], spec: Spec) -> bool:
    expected = (*shape[:-1], -(-shape[-1] * spec.bits // 32))
    return words.dtype is torch.int32 and words.shape == expected


def _signed(words: Tensor, count: int, spec: Spec) -> Tensor:
    return unpack(words, spec.bits, count).short() - (1 << (spec.bits - 1))
