"""A quantized KV cache for transformers models in eager mode. It imports transformers."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from transformers import DynamicCache

from fxquant.analysis.quantizers import cache_quantizer
from fxquant.compat.transformers_api import CACHE_NAMES, cache_argument, cache_name
from fxquant.config.spec import QuantizationSpec
from fxquant.errors import InputError
from fxquant.ir import ops
from fxquant.ir.observer import ActivationObserver


class CacheCodec:
    """A forward pre-hook that makes the model use a `QuantizedCache`, and that cache's parameters."""

    def __init__(self, specs: tuple[QuantizationSpec, QuantizationSpec]) -> None:
        self.specs, self.is_frozen = specs, False
        # By (layer, 0 for keys or 1 for values).
        self.observers: dict[tuple[int, int], ActivationObserver] = {}

    def __call__(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        given = [kwargs.pop(name, None) for name in CACHE_NAMES]
        cache = next((cache for cache in given if cache is not None), None)
        cache = DynamicCache(config=model.config) if cache is None else cache
        if type(cache) is DynamicCache and cache.get_seq_length() == 0:
            cache.__class__, cache.codec = QuantizedCache, self  # the caller keeps a reference to this object
        if not isinstance(cache, QuantizedCache):
            raise InputError("This model's KV cache is quantized. Pass no cache, or one that it returned.")
        return args, {**kwargs, cache_argument(model) or cache_name(): cache}

    def observer(self, layer: int, side: int, x: Tensor) -> ActivationObserver:
        if (layer, side) not in self.observers:
            subject = f"the {'values' if side else 'keys'} of attention layer {layer}"
            shape = (None, x.shape[1], None, x.shape[3])
            self.observers[layer, side] = ActivationObserver(
                subject, cache_quantizer(self.specs[side], shape, x.dtype, subject)
            )
        return self.observers[layer, side]

    def encode(self, layer: int, side: int, x: Tensor) -> Tensor:
        observer = self.observer(layer, side, x)
        grid = str(observer.quantizer.grid)
        if not self.is_frozen:
            observer.observe(x)
            return x
        if observer.quantizer.is_dynamic:
            return ops.cache_encode(x, grid)
        return ops.quantize(x, grid, *observer.params().map(lambda part: part.to(x.device)))

    def decode(self, layer: int, side: int, codes: Tensor, like: Tensor) -> Tensor:
        observer = self.observers[layer, side]
        grid = str(observer.quantizer.grid)
        if not self.is_frozen:
            return codes
        if observer.quantizer.is_dynamic:
            return ops.cache_decode(codes, grid, like.shape[-1], like.dtype)
        return ops.dequantize(
            codes, grid, like.dtype, *observer.params().map(lambda part: part.to(like.device))
        )


class QuantizedCache(DynamicCache):
    codec: CacheCodec

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        codes = [self.codec.encode(layer_idx, side, x) for side, x in enumerate((keys, values))]
        all_keys, all_values = super().update(*codes, layer_idx, *args, **kwargs)
        return self.codec.decode(layer_idx, 0, all_keys, keys), self.codec.decode(
            layer_idx, 1, all_values, values
        )
