"""Lowers a frozen program onto the native CPU kernels.

`attention`, `layers` and `glue` replace graph nodes by kernel operators, `fuse` merges neighbours, and
`stretch` hands each run of them to native code as one call. Whatever they do not know is left to PyTorch.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from fxquant.backends import lowering, torch_kernels
from fxquant.backends.cpu import attention, fuse, glue, layers, loud_channels, stretch
from fxquant.capture import as_module
from fxquant.errors import ConfigError, InputError
from fxquant.ir.program import Program
from fxquant.kernels import build

CACHE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def lower(
    module: Any, *, round_activations: bool = True, cache_dtype: torch.dtype | None = None
) -> nn.Module:
    """A module that is called like `module`, a frozen program's, and runs on real kernels.

    `round_activations` lets weight-only layers round their inputs to int8, in runs of up to 64, and multiply
    in integers. `cache_dtype` is the type of a KV cache that is not quantized; by default it is the model's.
    Each quantized layer gets a "kernel" or a "simulation" event in the result's `program.events`.
    """
    on_kernels = functools.partial(
        lower_program, round_activations=round_activations, cache_dtype=cache_dtype, matrices={}
    )
    program = lowering.in_stages(module.program, on_kernels)
    if not program.signature.is_causal_lm:
        return lowering.inherit(as_module(program), module)
    from fxquant.backends.cpu.generate import LoweredCausalLM  # imports transformers, which is slow

    return lowering.inherit(LoweredCausalLM(program), module)


@torch.no_grad()
def lower_program(
    frozen: Program,
    *,
    round_activations: bool = True,
    cache_dtype: torch.dtype | None = None,
    matrices: layers.Matrices | None = None,
) -> Program:
    """The stages of one model are given the same `matrices`, so that a weight which both read is packed once."""
    if cache_dtype is not None and cache_dtype not in CACHE_DTYPES:
        raise ConfigError(
            f"cache_dtype is {cache_dtype!r}; choose from {', '.join(map(str, CACHE_DTYPES))}. "
            "An 8-bit cache is part of the recipe: use fq.preset(..., kv_cache=)."
        )
    if frozen.device.type != "cpu":
        raise InputError(f"The CPU backend cannot lower a model on {frozen.device}. Move it with .to('cpu').")
    program, library = lowering.working_copy(frozen), build.library()
    if library is None:
        torch_kernels.replace_layers(program, round_activations=round_activations)
    else:
        attention.select(program, cache_dtype)
        if round_activations:
            loud_channels.split_heads(program)
        layers.select(
            program, library, {} if matrices is None else matrices, round_activations=round_activations
        )
        glue.select(program)
        fuse.fuse(program)
    lowering.report_simulations(program)
    if library is not None:
        stretch.partition(program, library)
    lowering.release_files(program)
    return program
