"""The processes that share a run. Each has the whole program, and a share of the data and of the solving."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import io
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from fxquant.errors import ConfigError, TeamError, first_line
from fxquant.runs import values

TIMEOUT_VARIABLE = "FXQUANT_TIMEOUT_SECONDS"
_DEFAULT_TIMEOUT = 1800
Distributed: TypeAlias = "bool | dist.ProcessGroup | None"
Item = TypeVar("Item")
Result = TypeVar("Result")

# For the default group, if it was started here: the one to work in.
_started: dict[dist.ProcessGroup | None, dist.ProcessGroup] = {}


class _FailedElsewhereError(torch.OutOfMemoryError):
    pass


class World:
    """With no group it is one process, and every method is trivial. All members must make the same calls."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)
        self._is_polling = False

    def share(self, count: int) -> range:
        """Which of `count` items are this process's."""
        return range(self.rank, count, self.size)

    def gather(self, value: Item, device: torch.device | str = "cpu") -> list[Item]:
        """Each process's value, by rank. The others' tensors arrive on `device`."""
        if self.size == 1:
            return [value]
        buffer = io.BytesIO()
        values.write(value, buffer)
        messages: list[bytes] = [b""] * self.size
        self.poll()
        with self._talking():
            dist.all_gather_object(messages, buffer.getvalue(), self.group)
        return [
            value if rank == self.rank else values.read(io.BytesIO(message), device)
            for rank, message in enumerate(messages)
        ]

    def agree(self, value: Item, device: torch.device | str = "cpu") -> Item:
        """The first process's value. Unlike machines round differently, and must not drift apart."""
        return self.gather(None if self.rank else value, device)[0]  # type: ignore[return-value]

    def add_up(self, *tensors: Tensor) -> None:
        """Sums each tensor over the processes, in place."""
        if self.size == 1:
            return
        kinds = [entry.partition(":")[0] for entry in dist.get_backend_config(self.group).split(",")]
        for tensor in tensors:
            dense = tensor.to(tensor.device if tensor.device.type in kinds else kinds[0]).contiguous()
            self.poll()
            with self._talking():
                dist.all_reduce(dense, group=self.group)
            if dense is not tensor:
                tensor.copy_(dense)

    def map(
        self, work: Callable[[Item], Result], items: Sequence[Item], device: torch.device | str = "cpu"
    ) -> list[Result]:
        """Each item is worked on by one process, and all get every result."""
        shares = self.gather([work(items[index]) for index in self.share(len(items))], device)
        return [shares[index % self.size][index // self.size] for index in range(len(items))]

    @contextlib.contextmanager
    def failing_together(self, is_out_of_memory: Callable[[Exception], bool]) -> Iterator[None]:
        """Where one process runs out of memory inside, so do the others, when they next need it."""
        was_polling, self._is_polling = self._is_polling, self.size > 1
        try:
            yield
            self.poll()
        except Exception as error:
            if is_out_of_memory(error) and not isinstance(error, _FailedElsewhereError):
                self.poll(has_failed=True)
            raise
        finally:
            self._is_polling = was_polling

    def poll(self, *, has_failed: bool = False) -> None:
        """It comes before every exchange, so that a process which has failed knows what the others will do next."""
        if not self._is_polling:
            return
        failed = [False] * self.size
        with self._talking():
            dist.all_gather_object(failed, has_failed, self.group)
        if any(failed) and not has_failed:
            raise _FailedElsewhereError(f"Rank {failed.index(True)} is out of memory.")

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise TeamError(
                f"Rank {self.rank} lost another process of the run ({first_line(error)}). Start all again to "
                f"resume; if it was only slow, raise {TIMEOUT_VARIABLE}."
            ) from error


def is_launched() -> bool:
    """Whether torchrun started this process as one of several."""
    return os.environ.get("WORLD_SIZE", "1") != "1" and "RANK" in os.environ


def local_rank() -> int | None:
    """This process's number on its machine, if it was launched."""
    return int(os.environ.get("LOCAL_RANK", 0)) if is_launched() else None


def local_processes() -> int:
    """How many share this machine's memory."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def join(distributed: Distributed, device: torch.device) -> World:
    """`distributed` is a process group, or True for the default one, which is started if it must be."""
    if distributed is None or distributed is False:
        return World()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if distributed is True:
        if not dist.is_available() or not (dist.is_initialized() or "RANK" in os.environ):
            raise ConfigError("distributed=True needs several processes. Start the program with torchrun.")
        if not dist.is_initialized():
            _start(device)
        return World(_started.get(dist.group.WORLD, dist.group.WORLD))
    if not isinstance(distributed, dist.ProcessGroup):
        raise ConfigError(f"distributed is {distributed!r}; it must be True, False or a process group.")
    return World(distributed)


def _start(device: torch.device) -> None:
    seconds = os.environ.get(TIMEOUT_VARIABLE, str(_DEFAULT_TIMEOUT))
    if not seconds.isdecimal() or not int(seconds):
        raise ConfigError(f"{TIMEOUT_VARIABLE} is {seconds!r}; it must be a positive whole number.")
    timeout = datetime.timedelta(seconds=int(seconds))
    try:
        dist.init_process_group("gloo", timeout=timeout)
        if _have_own_gpus(World(dist.group.WORLD), device):
            _started[dist.group.WORLD] = dist.new_group(timeout=timeout, backend="cpu:gloo,cuda:nccl")
    except (RuntimeError, ValueError) as error:
        raise TeamError(
            f"Cannot reach the other processes ({first_line(error)}). Check torchrun's addresses and counts."
        ) from error
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def _have_own_gpus(world: World, device: torch.device) -> bool:
    """NCCL takes no two processes on one GPU."""
    has_nccl = device.type == "cuda" and dist.is_nccl_available()
    gpus = world.gather(str(torch.cuda.get_device_properties(device).uuid) if has_nccl else None)
    return None not in gpus and len(set(gpus)) == world.size
