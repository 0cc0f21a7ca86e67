"""The keys and values of single layers of transformers' DynamicCache. Importing this does not import transformers."""

from __future__ import annotations

import copy
import sys
from types import FrameType
from typing import TYPE_CHECKING, TypeGuard

from torch import Tensor

if TYPE_CHECKING:
    from transformers import DynamicCache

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
            cache.layers[number] = library.DynamicLayer()
            if window.get_seq_length():
                write(cache, number, window.keys, window.values)


def holds_all_tokens(cache: DynamicCache, number: int) -> bool:
    """Whether that layer is a plain one, or will be when it is added."""
    return number >= len(cache.layers) or _is_plain(cache.layers[number])


def read(cache: DynamicCache, number: int) -> tuple[Tensor, Tensor] | None:
    """None before the first token."""
    layer = cache.layers[number] if number < len(cache.layers) else None
    return (layer.keys, layer.values) if layer is not None and layer.get_seq_length() else None


def write(cache: DynamicCache, number: int, keys: Tensor, values: Tensor) -> None:
    while len(cache.layers) <= number:
        cache.layers.append(sys.modules[_LIBRARY].DynamicLayer())
    layer = cache.layers[number]
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    layer.keys, layer.values = keys, values
