"""The Triton kernels, on plain tensors. Only the submodules import Triton, which GPU builds of PyTorch bring along.

A caller asks `works` first, and otherwise computes the same with PyTorch's operators.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Hashable

import torch

from fxquant.errors import first_line, warn

_verdicts: dict[tuple[str, torch.device, Hashable], bool] = {}


def runs_on(device: torch.device) -> bool:
    """Whether Triton compiles for the device. ROCm's devices are called "cuda" too."""
    return device.type == "cuda" and importlib.util.find_spec("triton") is not None


def works(kernel: str, device: torch.device, variant: Hashable, agrees: Callable[[], bool]) -> bool:
    """Whether a kernel can be used. `agrees` runs it on a small input and compares it with the simulation.

    That is done once for each device and variant, since a compiler or a driver can fail on any of them.
    """
    if not runs_on(device):
        return False
    key = (kernel, device, variant)
    if key not in _verdicts:
        _verdicts[key] = _passes(kernel, device, agrees)
    return _verdicts[key]


def _passes(kernel: str, device: torch.device, agrees: Callable[[], bool]) -> bool:
    try:
        if agrees():
            return True
        cause = "its results differ from the simulation's"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compilers raise many kinds
        cause = first_line(error)
    warn(
        f"The kernel {kernel} does not work on {device} ({cause}). Slower operators of PyTorch take its place."
    )
    return False
