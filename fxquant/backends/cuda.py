"""Lowers a frozen program on a CUDA or ROCm device onto PyTorch's own matrix kernels."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from fxquant.backends import lowering, torch_kernels
from fxquant.capture import as_module
from fxquant.ir.program import Program


def lower(module: Any, *, round_activations: bool = True) -> nn.Module:
    """`round_activations` allows the 4-bit kernel, which computes in bfloat16 whatever the model's type."""
    on_kernels = functools.partial(lower_program, round_activations=round_activations)
    return lowering.inherit(as_module(lowering.in_stages(module.program, on_kernels)), module)


@torch.no_grad()
def lower_program(frozen: Program, *, round_activations: bool = True) -> Program:
    program = lowering.working_copy(frozen)
    torch_kernels.replace_layers(program, round_activations=round_activations)
    lowering.report_simulations(program)
    return program
