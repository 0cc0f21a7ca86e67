"""Counts of what a solver launches on the simulated device."""

from unittest import mock

import pytest
import second_device
import torch
import triton_kit
from torch import nn

import fxquant as fq
from fxquant import triton_kernels
from fxquant.calibration import engine
from fxquant.numerics import inner_loops
from fxquant.numerics.grid import Affine, Grid

SWEEPS = {"gptq": 1, "refit": 3}  # how often each solver goes through the columns


def solver_usage(device, width, algorithm):
    """The launches and syncs from a layer's moments to its codes. The kernels are counted, and not run."""
    solve = engine.solve_layers

    def counted(*arguments):
        with (
            second_device.watch() as usage,
            triton_kit.launches(run=False) as kernels,
            mock.patch.object(triton_kernels, "works", return_value=True),
        ):
            solve(*arguments)
        counts.extend([usage.launches.total() + len(kernels), usage.syncs.total()])
        raise KeyboardInterrupt

    counts, config = [], fq.preset("w4a16", algorithms=[algorithm])
    with mock.patch.object(engine, "solve_layers", counted), pytest.raises(KeyboardInterrupt):
        fq.quantize(nn.Linear(width, 8, bias=False), config, [torch.randn(16, width)], device=device)
    return counts


def column_loop_launches(device, width):
    """Of one sweep in PyTorch's operators."""
    x = torch.ones(1, 128, 128, device=device)
    with second_device.watch() as usage:
        inner_loops.round_block(x, x, x, Grid(fq.Dtype.uint4, symmetric=False), Affine(x, x))
    return usage.launches.total() * width // 128
