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


class World:
    """With no group it is one process, and every method is trivial. All members must make the same calls."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)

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
        for tensor in tensors:
            dense = tensor.contiguous()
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


def own_device(device: torch.device) -> torch.device:
    """Where "cuda" names no GPU, each process of a machine takes its own."""
    if device.type == "cuda" and device.index is None and is_launched():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return device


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
        return World(dist.group.WORLD)
    if not isinstance(distributed, dist.ProcessGroup):
        raise ConfigError(f"distributed is {distributed!r}; it must be True, False or a process group.")
    return World(distributed)


def _start(device: torch.device) -> None:
    seconds = os.environ.get(TIMEOUT_VARIABLE, str(_DEFAULT_TIMEOUT))
    if not seconds.isdecimal() or not int(seconds):
        raise ConfigError(f"{TIMEOUT_VARIABLE} is {seconds!r}; it must be a positive whole number.")
    try:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=datetime.timedelta(seconds=int(seconds)))
    except (RuntimeError, ValueError) as error:
        raise TeamError(
            f"Cannot reach the other processes ({first_line(error)}). Check torchrun's addresses and counts."
        ) from error
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
