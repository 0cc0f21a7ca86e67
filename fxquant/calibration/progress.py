"""Progress bars. They appear on a terminal or in a notebook, once a step has taken a second."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")


def progress(items: Iterable[Item], label: str, total: int | None = None) -> Iterable[Item]:
    return tqdm(items, desc=label, total=total, delay=1, leave=False, disable=None)
