"""Lowers a frozen program on a CUDA or ROCm device onto PyTorch's own matrix kernels."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from fxquant.backends import lowering, torch_kernels
from fxquant.ir.program import Program
from fxquant.models import as_module
from fxquant.models.module import ProgramModule


def lower(module: Any, **options: Any) -> nn.Module:
    lowering.check_options(lower_program, options)
    return lowering.inherit(_lowered(module.program, **options), module)


def _lowered(frozen: Program, **options: Any) -> ProgramModule:
    on_kernels = functools.partial(lower_program, **options)
    return lowering.lowered_module(frozen, on_kernels, as_module, functools.partial(_lowered, **options))


@torch.no_grad()
def lower_program(frozen: Program, *, round_activations: bool = True) -> Program:
    """`round_activations` allows the 4-bit kernel, which computes in bfloat16 whatever the model's type."""
    program = lowering.working_copy(frozen)
    torch_kernels.replace_layers(program, round_activations=round_activations)
    lowering.report_simulations(program)
    lowering.own_codes(program)
    return program
