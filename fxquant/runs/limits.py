"""The cores and the memory that this process may use, which in a container are less than the machine's."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# With these, OpenMP sizes its pool by the affinity, and then pins the main thread to one core.
_PINNING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def cpu_count() -> int:
    """Within the affinity and the quota."""
    counts = [os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity") and not any(map(os.environ.get, _PINNING)):
        counts = [len(os.sched_getaffinity(0))]
    for group in _groups("cpu"):
        quota = _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:
            counts.append(math.ceil(quota[0] / quota[1]))
    return min(counts)


def free_memory() -> int:
    """In bytes. A group's usage counts files that the system can drop, so only this process is taken off its limit."""
    sizes = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        for limit in _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes"):
            sizes.append(max(limit - psutil.Process().memory_info().rss, 0))
    return min(sizes)


def _groups(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, of version 2 or 1."""
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(name.lstrip("/"))
            yield from (_ROOT / controllers / part for part in (path, *path.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """No limit is written as "max" or as -1, which are left out."""
    return [int(word) for name in names for word in _text(group / name).split() if word.isdecimal()]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
