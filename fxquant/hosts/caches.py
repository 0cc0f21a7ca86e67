"""A graph's keys and values may be rotated or scaled, and those of the model's Python are not.

So a cache is continued by whichever of the two began it, and is marked with that for each traced module.
"""

from __future__ import annotations

import traceback
from collections.abc import Iterable
from typing import Any

_MARKS = "_fxquant_in_python"
REBUILT = (
    "This model did not return this cache, so it is taken to be rebuilt from ones that it did. Its graph is "
    "rotated or smoothed, so keys and values from the float model would give wrong results."
)


def caches_in(values: Iterable[object]) -> list[Any]:
    caches = []
    for value in values:
        if isinstance(value, dict | tuple):
            caches += caches_in(value.values() if isinstance(value, dict) else value)
        elif hasattr(type(value), "get_seq_length"):
            caches.append(value)
    return caches


def mark(caches: Iterable[Any], path: str, *, in_python: bool) -> None:
    for cache in caches:
        vars(cache).setdefault(_MARKS, {})[path] = in_python


def is_filled(cache: Any) -> bool:
    from fxquant.compat.transformers_cache import length_of

    return bool(length_of(cache) if hasattr(cache, "layers") else cache.get_seq_length())


def were_begun(caches: Iterable[Any], path: str, *, in_python: bool) -> bool:
    return any(vars(cache).get(_MARKS, {}).get(path) is in_python and is_filled(cache) for cache in caches)


def holds_a_prefix() -> bool:
    """For a filled cache with no mark. Only the caller shows that peft made it, in the float model's terms."""
    return any(
        frame.f_globals.get("__name__") == "peft.peft_model" for frame, _ in traceback.walk_stack(None)
    )
