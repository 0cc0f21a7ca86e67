"""Scaled dot-product attention, with RoPE, grouped queries and a KV cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fxquant.errors import InputError
from fxquant.kernels.cache import CacheView, KVCache
from fxquant.kernels.elementwise import broadcasts, copy, dense_floats, operand
from fxquant.kernels.layout import C, Fields
from fxquant.kernels.plan import PlanBuilder, View


class GrowingMask:
    """A mask over all of a cache's keys. Its address and strides are slots, and its length is left open."""

    def __init__(self, builder: PlanBuilder, leading: Sequence[int], dtype: torch.dtype) -> None:
        self.leading, self.dtype = tuple(leading), dtype
        self.fields = {
            "data": builder.slot(),
            "type": C.TYPE_U8 if dtype is torch.bool else C.TYPE_F32,
            "strides": [builder.slot() for _ in range(3)],
        }

    @staticmethod
    def fit(mask: Tensor, arguments: Sequence[object]) -> Tensor:
        """The mask as booleans or float32, with dense rows as long as the call's cache."""
        keys = next(cache.length + cache.fresh for cache in arguments if isinstance(cache, KVCache))
        if mask.dim() != 4 or mask.shape[3] not in (1, keys):
            raise InputError(f"An attention mask of shape {tuple(mask.shape)} does not cover {keys} keys.")
        if mask.shape[3] != keys or mask.stride(3) != 1:
            mask = mask.expand(-1, -1, -1, keys).contiguous()
        return mask if mask.dtype is torch.bool else mask.float()

    @staticmethod
    def strides(mask: Tensor) -> list[int]:
        return [
            stride if size > 1 else 0 for size, stride in zip(mask.shape[:3], mask.stride(), strict=False)
        ]


def _mask_fields(
    builder: PlanBuilder, mask: View | GrowingMask, shape: tuple[int, int, int], keys: int | None
) -> Fields:
    kind = C.MASK_BOOL if mask.dtype is torch.bool else C.MASK_FLOAT
    if isinstance(mask, GrowingMask) and keys is None and broadcasts(mask.leading, shape):
        return {"mask_kind": kind, "mask": mask.fields}
    if isinstance(mask, GrowingMask) or keys is None or not broadcasts(mask.shape, (*shape, keys)):
        raise InputError(f"The attention mask does not fit {shape} queries (batch, heads, tokens).")
    if kind == C.MASK_FLOAT:
        return {"mask_kind": kind, "mask": operand(dense_floats(builder, mask, (*shape, keys)))}
    bytes = mask._replace(dtype=torch.uint8).expand((*mask.shape[:-1], keys))
    bytes = bytes if bytes.strides[-1] == 1 else copy(builder, bytes)
    return {"mask_kind": kind, "mask": operand(bytes.expand((*shape, keys)))}


@dataclass(frozen=True)
class Attention:
    """Tensors are [batch, heads, tokens, width]. `cos` and `sin` turn the leading channels of the queries and
    the new keys. With `entries`, the new keys and values are appended to those two entries of the cache."""

    scale: float | None = None
    causal: bool = False
    softcap: float = 0.0  # if set, scaled scores become softcap * tanh(score / softcap)
    entries: tuple[int, int] | None = None

    def plan(
        self,
        builder: PlanBuilder,
        query: View,
        key: View,
        value: View,
        mask: View | GrowingMask | None = None,
        cos: View | None = None,
        sin: View | None = None,
        cache: CacheView | None = None,
    ) -> View:
        if len(query.shape) != 4 or len(key.shape) != 4 or not key.shape[1] or query.shape[1] % key.shape[1]:
            raise InputError(f"Queries of shape {query.shape} cannot attend to keys of shape {key.shape}.")
        batch, heads, queries, width = query.shape
        kv_shape = (batch, *key.shape[1:3], width)
        output = builder.empty((batch, queries, heads, width)).permute(0, 2, 1, 3)
        rows = heads * queries
        step = {
            "batch": batch,
            "kv_heads": kv_shape[1],
            "group": heads // kv_shape[1],
            "queries": queries,
            "fresh": kv_shape[2],
            "width": width,
            "scale": max(width, 1) ** -0.5 if self.scale is None else self.scale,
            "causal": self.causal,
            "softcap": self.softcap,
            "query": operand(dense_floats(builder, query, query.shape)),
            "key": operand(dense_floats(builder, key, kv_shape)),
            "value": operand(dense_floats(builder, value, kv_shape)),
            "output": operand(output),
        }
        if rows <= C.FEW_QUERIES * kv_shape[1]:
            step["partials"] = builder.empty((batch * rows * C.MAX_KEY_SPLITS, width + 2))
        if cos is not None and sin is not None:
            step["rotary"] = rotary = cos.shape[-1]
            if rotary % 2 or rotary > width or queries != kv_shape[2]:
                raise InputError(
                    f"RoPE angles of shape {cos.shape} do not fit queries of shape {query.shape}."
                )
            for name, angles in (("cos", cos), ("sin", sin)):
                step[name] = operand(dense_floats(builder, angles, (batch, 1, queries, rotary)))
        if mask is not None:
            step |= _mask_fields(builder, mask, (batch, heads, queries), None if cache else kv_shape[2])
        builder.emit("attend", step | self._cache_fields(builder, step, kv_shape, cache))
        return output

    def _cache_fields(
        self, builder: PlanBuilder, step: Fields, shape: tuple[int, ...], cache: CacheView | None
    ) -> dict[str, object]:
        if cache is None or self.entries is None:
            if "rotary" not in step:
                return {"keys": {"rows": step["key"]}, "values": {"rows": step["value"]}}
            # Turned keys need somewhere to go.
            return {
                "append": True,
                **{side: {"rows": operand(builder.empty(shape))} for side in ("keys", "values")},
            }
        for index in self.entries:
            entry = cache.layout.entries[index]
            if shape != (cache.batch, entry.heads, cache.fresh, entry.width):
                raise InputError(f"Keys of shape {shape} do not fit a cache of {cache.batch} sequences.")
        keys, values = (cache.sides[index] for index in self.entries)
        (window,) = {cache.layout.entries[index].window for index in self.entries}
        return {"append": True, **cache.spans[window], "keys": keys, "values": values}
