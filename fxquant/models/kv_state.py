"""The state of a graph that stands for a part of a decoder. It lives in the model's own cache."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from torch import Tensor

from fxquant.compat import kv_layers
from fxquant.errors import InputError
from fxquant.ir.signature import GROWING_AXES, Signature, State
from fxquant.models import trees

if TYPE_CHECKING:
    from transformers import DynamicCache

    from fxquant.compat.transformers_cache import CacheWriter


def _library() -> ModuleType:
    from fxquant.compat import transformers_cache  # it imports transformers

    return transformers_cache


@functools.lru_cache(1024)
def _writer(states: tuple[State, ...]) -> CacheWriter:
    """Each block needs its own at every step."""
    return _library().CacheWriter(states)


def states_after(cache: DynamicCache, call: Callable[[], object]) -> list[tuple[State, Tensor]]:
    """What the cache holds once `call` has used it. It is of no further use."""
    _library().note_groups(cache)
    call()
    found, seen = [], Counter[tuple[int, str]]()
    for place, tensor in _library().contents(cache):
        layer, kind, stream = place
        name, group_size = (
            f"past_{layer}_{kind}{seen[layer, kind] or ''}",
            _library().group_size(cache, place),
        )
        seen[layer, kind] += 1
        found.append((State(name, layer, kind, GROWING_AXES.get(kind), None, stream, group_size), tensor))
    return found


def has_room(cache: DynamicCache, states: Sequence[State]) -> bool:
    return all(_library().has_room(cache, state.place) for state in states)


def new_cache(signature: Signature) -> DynamicCache:
    cache = kv_layers.new_cache()
    _writer(signature.states).clear(cache)
    return cache


def cached_tokens(signature: Signature, past: Sequence[Tensor]) -> int:
    """Only keys and values show how many there are."""
    pairs = zip(signature.states, past, strict=False)
    return next((x.shape[state.axis] for state, x in pairs if state.axis is not None), 0)


def cache_for(signature: Signature, named: Mapping[str, object]) -> DynamicCache | None:
    """The call's cache. A whole decoder starts one, as `use_cache` or else its config says."""
    given = (named.get(name) for name, tree in signature.arguments.items() if tree == trees.CACHE)
    if (cache := next(given, None)) is not None:
        if kv_layers.is_cache(cache):
            kv_layers.keep_all_tokens(cache)
            if has_room(cache, signature.states):
                return cache
        raise InputError(
            "The graph needs a DynamicCache that holds every token and is never rolled back, not this "
            f"{type(cache).__name__}."
        )
    if not signature.states or "use_cache" not in signature.defaults:
        return None
    if signature.defaults["use_cache"] if (wanted := named.get("use_cache")) is None else wanted:
        return new_cache(signature)
    positions = named.get("position_ids")
    if (
        named.get("attention_mask") is None
        and isinstance(positions, Tensor)
        and (positions.diff() != 1).any()
    ):
        raise InputError(
            "These position_ids pack several texts into a row, which the graph cannot keep apart."
        )
    return None


def load(signature: Signature, cache: DynamicCache | None) -> list[Tensor]:
    """Nothing before the first token."""
    return [] if cache is None else read(cache, signature.states)


def read(cache: DynamicCache, states: Sequence[State]) -> list[Tensor]:
    places, held = {state.place for state in states}, _library().layer_contents
    layers = sorted({state.layer for state in states if state.layer < len(cache.layers)})
    found = [x for layer in layers for place, x in held(cache, layer) if place in places]
    return found if any(x.numel() for x in found) else []


def store(signature: Signature, cache: DynamicCache, present: Sequence[Tensor], tokens: int) -> None:
    """`present` is the state after so many more `tokens`."""
    _writer(signature.states).advance(cache, present, tokens)
