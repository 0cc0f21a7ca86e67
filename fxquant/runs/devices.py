"""From what the user names as the device to one that works."""

from __future__ import annotations

import torch

from fxquant.errors import ConfigError, first_line, warn
from fxquant.runs.distributed import local_rank
from fxquant.runs.modes import plain_modes

Device = torch.device | str | None
AUTO = "auto"
CPU = torch.device("cpu")
# Apple's GPUs have no FP8 types, so they are taken only by name.
_NEVER_AUTOMATIC = ("mps",)


@plain_modes()
def resolve_device(device: Device, default: torch.device = CPU) -> torch.device:
    """`default` is where the model computes. "auto" is that if it is a GPU, else this process's GPU, else the CPU."""
    if device is None:
        return default
    if device == AUTO:
        return default if default.type != "cpu" else _automatic()
    try:
        return _tried(_own(torch.device(device)))
    except Exception as error:  # each absent backend fails in its own way
        choices = ", ".join(repr(name) for name in (AUTO, "cpu", *map(str, _gpus())))
        raise ConfigError(
            f"Cannot use the device {device!r} ({first_line(error)}). This machine has {choices}."
        ) from error


def _gpus() -> list[torch.device]:
    kind = torch.accelerator.current_accelerator(check_available=True)
    return (
        [torch.device(kind.type, index) for index in range(torch.accelerator.device_count())] if kind else []
    )


def _automatic() -> torch.device:
    gpus = _gpus()
    if not gpus or gpus[0].type in _NEVER_AUTOMATIC:
        return CPU
    try:
        return _tried(_own(torch.device(gpus[0].type)))
    except (RuntimeError, AssertionError) as error:
        warn(f"The GPU cannot be used ({first_line(error)}), so the work is done on the CPU.")
        return CPU


def _own(device: torch.device) -> torch.device:
    """Where it names no index, the processes of a machine take its GPUs in turn."""
    gpus, rank = _gpus(), local_rank()
    if device.index is None and rank is not None and gpus and device.type == gpus[0].type:
        return gpus[rank % len(gpus)]
    return device


def _tried(device: torch.device) -> torch.device:
    probe = torch.ones(1, device=device)
    probe.add(1).item()  # a GPU that this build has no kernels for fails only here
    return probe.device
