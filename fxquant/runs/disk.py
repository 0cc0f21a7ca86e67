"""Room on disk for a run's weights."""

from __future__ import annotations

import collections
import shutil
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from fxquant.errors import DiskError
from fxquant.runs.paging import Scratch, is_paged

_ALIGNMENT, _PAGE, _LARGEST_FILE = 64, 1 << 16, 1 << 30


def require_room(purpose: str, needs: Iterable[tuple[Path, int]]) -> None:
    """Refuses, before the work, to put so many bytes into each folder. Those on one disk add up."""
    totals = collections.Counter[int]()
    for folder, size in needs:
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        totals[disk := existing.stat().st_dev] += size
        if totals[disk] > (free := shutil.disk_usage(existing).free):
            raise DiskError(
                f"{purpose} needs {totals[disk] / 1e6:,.0f} MB on the disk of {folder}, which has {free / 1e6:,.0f} MB "
                "free. Free some space, or choose another folder with --work-dir (in Python, work_dir=)."
            )


class Spool:
    """Keeps tensors that all last equally long. They share a few files, as a process may map only some 65,000."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch, self._used = scratch, 0
        self._free = torch.empty(0, dtype=torch.uint8)

    def keep(self, tensor: Tensor) -> Tensor:
        if is_paged(tensor):
            return tensor
        size = tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        if size > len(self._free):
            pages = -(-max(size, min(self._used, _LARGEST_FILE)) // _PAGE)
            self._free = self._scratch.joined([torch.zeros(_PAGE, dtype=torch.uint8)] * pages)
        place, self._free, self._used = self._free[: tensor.nbytes], self._free[size:], self._used + size
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor)
