"""Lowers a frozen program onto the native CPU kernels.

`attention`, `layers` and `glue` replace graph nodes by kernel operators, `fuse` merges neighbours, and
`stretch` hands each run of them to native code as one call. Whatever they do not know is left to PyTorch.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fxquant.backends import lowering, torch_kernels
from fxquant.backends.cpu import (
    attention,
    elementwise,
    fuse,
    layers,
    layouts,
    nodes,
    outlier_channels,
    partition,
)
from fxquant.errors import ConfigError, InputError
from fxquant.ir.program import Program
from fxquant.kernels import build
from fxquant.models import as_module
from fxquant.models.module import ProgramModule

CACHE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Shared:
    """What the stages of one model hold together, so that a weight which both read is stored once."""

    matrices: layers.Matrices = field(default_factory=dict)
    constants: partition.Constants = field(default_factory=dict)


def lower(module: Any, **options: Any) -> nn.Module:
    """A module that is called like `module`, a frozen program's, and runs on real kernels."""
    lowering.check_options(lower_program, options)
    return lowering.inherit(_lowered(module.program, **options), module)


def _lowered(frozen: Program, **options: Any) -> ProgramModule:
    on_kernels = functools.partial(lower_program, shared=Shared(), **options)
    return lowering.lowered_module(frozen, on_kernels, _as_module, functools.partial(_lowered, **options))


def _as_module(program: Program) -> ProgramModule:
    if not program.signature.is_causal_lm:
        return as_module(program)
    from fxquant.backends.cpu.generate import LoweredCausalLM  # imports transformers, which is slow

    return LoweredCausalLM(program)


@torch.no_grad()
def lower_program(
    frozen: Program,
    shared: Shared | None = None,
    *,
    round_activations: bool = True,
    cache_dtype: torch.dtype | None = None,
) -> Program:
    """`round_activations` lets weight-only layers round their inputs to int8 where that is harmless, and multiply
    in integers. `cache_dtype` is the type of a KV cache that is not quantized; by default it is the model's.
    Each quantized layer gets a "kernel" or a "simulation" event in the result's `events`.
    """
    shared = shared or Shared()
    if cache_dtype is not None and cache_dtype not in CACHE_DTYPES:
        raise ConfigError(
            f"cache_dtype is {cache_dtype!r}; choose from {', '.join(map(str, CACHE_DTYPES))}. "
            "An 8-bit cache is part of the recipe: use fq.preset(..., kv_cache=)."
        )
    if frozen.device.type != "cpu":
        raise InputError(f"The CPU backend cannot lower a model on {frozen.device}. Move it with .to('cpu').")
    # Without the norm before it, a head's loud channels cannot be found and rounded apart.
    round_activations = round_activations and not frozen.metadata.is_lone_head
    program, library = lowering.working_copy(frozen), build.library()
    if library is None:
        torch_kernels.replace_layers(program, round_activations=round_activations)
    else:
        nodes.mark_roundings(program)
        layouts.expose(program)
        attention.select(program, cache_dtype)
        if round_activations:
            outlier_channels.split_heads(program)
        layers.select(program, library, shared.matrices, round_activations=round_activations)
        elementwise.select(program)
        fuse.fuse(program)
        layouts.shield_pools(program)
    lowering.report_simulations(program)
    if library is not None:
        partition.partition(program, library, shared.constants)
    lowering.own_codes(program)
    return program
