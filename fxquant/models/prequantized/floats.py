"""The small floats in which publishers ship their own models: FP8 and MXFP4."""

from __future__ import annotations

import torch
from torch import Tensor

from fxquant.config.fields import JsonObject
from fxquant.models.prequantized.encoding import Encoding, holds_codes, is_fp8
from fxquant.models.prequantized.matrices import Spec, StoredMatrix, StoredWeight, float_matrix

_MX_GROUP = 32
_MXFP4 = Spec("fp4", "group", _MX_GROUP)
_USUAL_BLOCK = (128, 128)


class Fp8(Encoding):
    """Scales per block, channel or tensor. Some checkpoints have MXFP8 layers or MXFP4 experts among them."""

    def __init__(self, source: str, fields: JsonObject) -> None:
        super().__init__(source, fields)
        rows, columns = map(int, (block := fields.get("weight_block_size")) or _USUAL_BLOCK)
        if min(rows, columns) < 1:
            raise ValueError(f"weight_block_size is {block}")
        self.specs = [
            Spec("fp8", "group", columns, group_rows=rows),
            Spec("fp8"),
            Spec("fp8", "channel"),
            Spec("fp8", "group", _MX_GROUP),
        ]
        self.formats = [str(self.specs[0]) if block else "fp8"]
        self.ignored = ["the source's rounding of activations"]
        if fields.get("kv_cache_scheme"):
            self.ignored.append("the source's rounding of the KV cache")

    def take_weights(self, tensors: dict[str, Tensor]) -> dict[str, StoredWeight]:
        weights = {}
        for name, codes in list(tensors.items()):
            module = name.removesuffix(".weight")
            # Whatever its name says, the scale multiplies.
            names = (f"{name}_scale_inv", f"{name}_scale", f"{module}.scale", f"{module}.qscale_weight")
            scales = [own for own in names if own in tensors]
            if holds_codes(name, codes) and codes.dim() in (2, 3) and len(scales) == 1:
                weights[name] = self._weight(name, tensors.pop(name), tensors.pop(scales[0]))
        return weights

    def _weight(self, name: str, codes: Tensor, scale: Tensor) -> StoredWeight:
        if codes.dim() == 2:
            return StoredWeight([self._matrix(name, codes, scale)])
        scales = list(scale) if scale.shape[:1] == codes.shape[:1] else [scale.flatten()] * len(codes)
        return StoredWeight(
            [self._matrix(name, *own) for own in zip(codes, scales, strict=True)], is_stack=True
        )

    def _matrix(self, name: str, codes: Tensor, scale: Tensor) -> StoredMatrix:
        specs = self.specs if is_fp8(codes) else [_MXFP4]
        return self.first_consistent(name, (float_matrix(spec, codes, scale) for spec in specs))


class Mxfp4(Encoding):
    """Stacks of experts: `_blocks` is [experts, outputs, groups, 16 bytes], beside `_scales`."""

    def __init__(self, source: str, fields: JsonObject) -> None:
        super().__init__(source, fields)
        self.formats = [str(_MXFP4)]

    def take_weights(self, tensors: dict[str, Tensor]) -> dict[str, StoredWeight]:
        weights = {}
        for name in [key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")]:
            blocks, scales = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales", None)
            if scales is None or (blocks.dtype, blocks.dim(), blocks.shape[:-1]) != (
                torch.uint8,
                4,
                scales.shape,
            ):
                raise self.refusal(f"{name}_blocks is no stack of bytes with a scale for each block")
            matrices = [
                self.first_consistent(name, [float_matrix(_MXFP4, codes.flatten(1), scale)])
                for codes, scale in zip(blocks, scales, strict=True)
            ]
            weights[name] = StoredWeight(matrices, is_stack=True, transposed=True)
        if not weights:
            raise self.refusal(
                "no tensor's name ends in _blocks, so its MXFP4 is in a layout that is not known"
            )
        return weights
