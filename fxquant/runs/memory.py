"""How much of a GPU's memory the work may take, and what is done when it runs out all the same."""

from __future__ import annotations

import contextlib
import gc
import re
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import torch

from fxquant.errors import FxQuantError, first_line, warn
from fxquant.runs.devices import CPU
from fxquant.runs.distributed import World

Result = TypeVar("Result")
_FIRST_SHARE, _SECOND_SHARE = 1 / 2, 1 / 4
# Libraries that allocate for themselves, such as cuBLAS, raise a plain RuntimeError.
_SHORTAGE = re.compile("out of memory|_STATUS_ALLOC_FAILED")


class Holder(Protocol):
    def release(self) -> None:
        """Takes what it holds off the GPU."""


holders: weakref.WeakSet[Holder] = weakref.WeakSet()


@dataclass
class Allowance:
    """It only shrinks, so that later work does not run out in the same way."""

    share: float = _FIRST_SHARE  # of the spare memory, for what is only kept there to save time
    rows: int | None = None  # the most that a batch may have
    notes: list[str] = field(default_factory=list)

    def shrink(self, rows: Callable[[], int]) -> str | None:
        """Says how, if it can. `rows` gives the size of the largest batch that can be split."""
        if self.share > _SECOND_SHARE:
            self.share = _SECOND_SHARE
            return "with fewer activations and weights kept there"
        if self.share:
            self.share = 0
            return "with the activations in host memory, and one layer's weights at a time"
        if (largest := self.rows or rows()) > 1:
            self.share, self.rows = _SECOND_SHARE, (largest + 1) // 2
            return f"in batches of at most {self.rows}"
        return None


_allowance: ContextVar[Allowance] = ContextVar("allowance")


def allowance() -> Allowance:
    return _allowance.get(Allowance())


@contextlib.contextmanager
def one_allowance() -> Iterator[Allowance]:
    """All the work inside learns from each shortage."""
    token = _allowance.set(allowance())
    try:
        yield allowance()
    finally:
        _allowance.reset(token)


def spare_memory(device: torch.device) -> int:
    """The bytes that this process can still allocate on a GPU; 0 on one that does not tell."""
    backend = torch.get_device_module(device)
    if not hasattr(backend, "mem_get_info"):
        return 0
    free, total = backend.mem_get_info(device)
    fraction = torch.cuda.get_per_process_memory_fraction(device) if device.type == "cuda" else 1
    return max(
        min(free + backend.memory_reserved(device), int(fraction * total)) - backend.memory_allocated(device),
        0,
    )


def room_on(device: torch.device) -> int:
    """The bytes that may now be filled with what could as well wait in host memory."""
    return int(allowance().share * spare_memory(device)) if is_gpu(device) else 0


def is_gpu(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also where it was wrapped in another error."""
    if error is None or isinstance(error, _ExhaustedError):
        return False
    is_said = isinstance(error, RuntimeError) and _SHORTAGE.search(str(error)) is not None
    return is_said or isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error.__cause__)


class _ExhaustedError(FxQuantError):
    """No way is left."""


def within_memory(
    subject: str,
    device: torch.device,
    work: Callable[[torch.device], Result],
    undo: Callable[[], None] = lambda: None,
    rows: Callable[[], int] = lambda: 1,
    world: World | None = None,
) -> Result:
    """Whenever the GPU runs out, the work is undone and done again with a smaller allowance, and at last on the CPU.

    All the processes of `world` do so together.
    """
    if not is_gpu(device):
        return work(device)
    world = world or World()
    world.poll()  # a process that failed before it came here will not join in what is done again here
    with one_allowance() as own:
        start, place = (own.share, own.rows), device
        while True:
            try:
                with world.failing_together(is_out_of_memory):
                    return work(place)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if place == CPU:
                    raise _ExhaustedError(
                        f"{device} has no room for what must stay beside the model ({first_line(error)}). Give the "
                        "model by its folder, or move it to the CPU, and pass device=: it then goes block by block."
                    ) from error
            # Only here are the failed work's tensors no longer held by its traceback.
            undo()
            if (way := own.shrink(rows)) is None:
                (own.share, own.rows), place, way = start, CPU, "on the CPU, which is far slower"
            own.notes.append(f"{device} ran out of memory in {subject}, which goes on {way}")
            warn(f"{own.notes[-1]}.")
            gc.collect()
            for holder in list(holders):
                holder.release()
