"""Lowers a frozen program on a CUDA or ROCm device onto PyTorch's own matrix kernels."""

from __future__ import annotations

import torch

from fxquant.backends import lowering
from fxquant.backends.lowering import torch_kernels
from fxquant.backends.lowering.target import KernelTarget
from fxquant.ir.program import Program


class GpuTarget(KernelTarget):
    name = "gpu"
    device_type = "cuda"

    @torch.no_grad()
    def lower_program(self, frozen: Program, *, round_activations: bool = True) -> Program:
        """`round_activations` allows the 4-bit kernel, which computes in bfloat16 whatever the model's type."""
        program = lowering.working_copy(frozen)
        torch_kernels.replace_layers(program, round_activations=round_activations)
        lowering.report_simulations(program)
        lowering.own_codes(program)
        return program
