"""A quantized KV cache for transformers models in eager mode. It imports transformers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import DynamicCache

from fxquant.compat.transformers_api import CACHE_NAMES, cache_argument, cache_name
from fxquant.errors import InputError
from fxquant.ir import ops
from fxquant.ir.observer import ActivationObserver
from fxquant.ir.table import ActivationType, CacheEntry


class CachedTensor(NamedTuple):
    name: str
    value: ActivationType
    producers: list[str]


class CacheCodec:
    """A forward pre-hook that makes the model use a `QuantizedCache`, and that cache's parameters."""

    def __init__(self, caches: Mapping[tuple[int, int], CacheEntry]) -> None:
        """`caches` are by (layer, 0 for keys or 1 for values)."""
        self.is_frozen = False
        self.caches = {
            place: CachedTensor(cache.name, cache.value, [entry.name for entry in cache.producers])
            for place, cache in caches.items()
        }
        self.observers = {
            place: ActivationObserver(cache.name, cache.quantizer)
            for place, cache in caches.items()
            if cache.quantizer
        }

    def __call__(
        self, model: nn.Module, args: tuple[object, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        given = [kwargs.pop(name, None) for name in CACHE_NAMES]
        cache = next((cache for cache in given if cache is not None), None)
        cache = DynamicCache(config=model.config) if cache is None else cache
        if type(cache) is DynamicCache and cache.get_seq_length() == 0:
            cache.__class__, cache.codec = QuantizedCache, self  # the caller keeps a reference to this object
        if not isinstance(cache, QuantizedCache):
            raise InputError("This model's KV cache is quantized. Pass no cache, or one that it returned.")
        return args, {**kwargs, cache_argument(model) or cache_name(): cache}

    def encode(self, place: tuple[int, int], x: Tensor) -> Tensor:
        if (observer := self.observers.get(place)) is None:
            return x
        if not self.is_frozen:
            observer.observe(x)
            return x
        grid = str(observer.quantizer.grid)
        if observer.quantizer.is_dynamic:
            return ops.cache_encode(x, grid)
        return ops.quantize(x, grid, *observer.params().map(lambda part: part.to(x.device)))

    def decode(self, place: tuple[int, int], codes: Tensor, like: Tensor) -> Tensor:
        if (observer := self.observers.get(place)) is None or not self.is_frozen:
            return codes
        grid = str(observer.quantizer.grid)
        if observer.quantizer.is_dynamic:
            return ops.cache_decode(codes, grid, like.shape[-1], like.dtype)
        return ops.dequantize(
            codes, grid, like.dtype, *observer.params().map(lambda part: part.to(like.device))
        )


class QuantizedCache(DynamicCache):
    codec: CacheCodec

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        codes = [self.codec.encode((layer_idx, side), x) for side, x in enumerate((keys, values))]
        all_keys, all_values = super().update(*codes, layer_idx, *args, **kwargs)
        decode = self.codec.decode
        return decode((layer_idx, 0), all_keys, keys), decode((layer_idx, 1), all_values, values)
