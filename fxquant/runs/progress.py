"""Progress, with the time left: a bar on a terminal or in a notebook, and otherwise a line in the log now and then."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")
LOG_SECONDS = 30.0
_log = logging.getLogger("fxquant")


def progress(items: Iterable[Item], label: str, total: int | None = None) -> Iterable[Item]:
    if os.environ.get("RANK", "0") != "0":  # the first process speaks for all
        return items
    total = len(items) if total is None and isinstance(items, Sized) else total
    bar = tqdm(items, desc=label, total=total, delay=1, leave=False, disable=None)
    return _logged(items, label, total) if bar.disable else bar


def _logged(items: Iterable[Item], label: str, total: int | None) -> Iterator[Item]:
    start = since = time.monotonic()
    before = 0
    for done, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if now - start < 1:  # such as work that was read from checkpoints, which says nothing of the rest
            before = done
        if now - since >= LOG_SECONDS and done != total:
            since, each = now, (now - start) / max(done - before, 1)
            rest = f" of {total}, about {tqdm.format_interval(each * (total - done))} left" if total else ""
            _log.info("%s: %d%s", label, done, rest)
