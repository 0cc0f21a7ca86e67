"""A graph's keys and values may be rotated or scaled, and those of the model's Python are not.

So a cache is continued by whichever of the two began it, and is marked with that for each traced module.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

_MARKS = "_fxquant_in_python"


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


def were_begun(caches: Iterable[Any], path: str, *, in_python: bool) -> bool:
    return any(
        vars(cache).get(_MARKS, {}).get(path) is in_python and cache.get_seq_length() for cache in caches
    )
