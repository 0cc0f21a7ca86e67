"""Telling, copying and adjusting transformers' DynamicCache. Importing this does not import transformers."""

from __future__ import annotations

import copy
import sys
from types import FrameType
from typing import TYPE_CHECKING, TypeGuard

from torch import Tensor

if TYPE_CHECKING:
    from transformers import DynamicCache
    from transformers.cache_utils import CacheLayerMixin

_LIBRARY = "transformers.cache_utils"


def is_cache(value: object) -> TypeGuard[DynamicCache]:
    """A subclass may store anything, and an offloading cache moves its tensors."""
    cls = getattr(sys.modules.get(_LIBRARY), "DynamicCache", None)
    return type(value) is cls and not getattr(value, "offloading", False)


def is_cache_code(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == _LIBRARY


def new_cache() -> DynamicCache:
    from transformers import DynamicCache

    return DynamicCache()


def _is_plain(layer: object) -> bool:
    return type(layer) is sys.modules[_LIBRARY].DynamicLayer


def snapshot(cache: DynamicCache) -> DynamicCache:
    """A copy that later steps leave alone. Keys and values are only ever replaced, so they are shared."""
    result = copy.copy(cache)
    result.layers = [(copy.copy if _is_plain(layer) else copy.deepcopy)(layer) for layer in cache.layers]
    return result


def keep_all_tokens(cache: DynamicCache) -> None:
    """Makes the sliding windows plain layers, unless one has dropped a token. A model's masks apply the windows too."""
    library = sys.modules[_LIBRARY]
    windows = {n: x for n, x in enumerate(cache.layers) if type(x) is library.DynamicSlidingWindowLayer}
    if all(x.get_seq_length() < x.sliding_window for x in windows.values()):
        for number, window in windows.items():
            _put_in_place(cache, number, library.DynamicLayer())
            if window.get_seq_length():
                write(cache, number, window.keys, window.values)
    hybrid = getattr(library, "LinearAttentionAndSlidingWindowAttentionLayer", None)
    for number, layer in enumerate(cache.layers):
        if type(layer) is not hybrid or layer.record_past:
            continue
        if not (layer.get_seq_length() or any(layer.is_conv_states_initialized.values())):
            _put_in_place(cache, number, library.LinearAttentionAndFullAttentionLayer(layer.number_of_states))


def _put_in_place(cache: DynamicCache, number: int, layer: CacheLayerMixin) -> None:
    layer.is_sliding = True  # by which the library finds the layer that sizes a window's mask
    cache.layers[number] = layer


def write(cache: DynamicCache, number: int, keys: Tensor, values: Tensor) -> None:
    while len(cache.layers) <= number:
        cache.layers.append(sys.modules[_LIBRARY].DynamicLayer())
    layer = cache.layers[number]
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    layer.keys, layer.values = keys, values
