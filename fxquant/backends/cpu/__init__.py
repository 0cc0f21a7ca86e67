"""Lowers a frozen program onto the native CPU kernels.

`attention`, `layers`, `experts`, `recurrences` and `elementwise` replace graph nodes by kernel operators, `fuse`
merges neighbours, and `partition` hands each run of them to native code as one call. Whatever they do not know is
left to PyTorch.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxquant.backends import lowering
from fxquant.backends.cpu import (
    attention,
    elementwise,
    experts,
    fuse,
    kept_rows,
    layers,
    layouts,
    nodes,
    outlier_channels,
    partition,
    recurrences,
)
from fxquant.backends.lowering import torch_kernels
from fxquant.backends.lowering.target import KernelTarget, LowerProgram
from fxquant.config.runtimes import Hardware, ModelKind
from fxquant.errors import ConfigError
from fxquant.ir.program import Program
from fxquant.kernels import build
from fxquant.models.module import ProgramModule

CACHE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Shared:
    """What the stages of one model hold together, so that a weight which both read is stored once."""

    matrices: layers.Matrices = field(default_factory=dict)
    constants: partition.Constants = field(default_factory=dict)


class CpuTarget(KernelTarget):
    name = "cpu"
    device_type = "cpu"

    def accelerated(self, runtime: str, hardware: Hardware, model: ModelKind) -> Sequence[str]:
        if runtime not in ("cpu", "transformers") or hardware.kind != "cpu":
            return ()
        return {
            "decoder": ("w4a16", "w8a16", "w4a8", "w8a8-dynamic", "w3a16"),
            "convolutional": ("w8a8",),
            "other": ("w8a8-dynamic", "w8a8", "w8a16", "w4a16"),
        }[model]

    def stage_lowering(self, options: dict[str, Any]) -> LowerProgram:
        return functools.partial(self.lower_program, shared=Shared(), **options)

    def as_module(self, lowered: Program) -> ProgramModule:
        if not lowered.signature.is_causal_lm:
            return super().as_module(lowered)
        from fxquant.backends.cpu.generate import LoweredCausalLM  # imports transformers, which is slow

        return LoweredCausalLM(lowered)

    @torch.no_grad()
    def lower_program(
        self,
        frozen: Program,
        shared: Shared | None = None,
        *,
        round_activations: bool = True,
        cache_dtype: torch.dtype | None = None,
    ) -> Program:
        """`round_activations` lets weight-only layers round their inputs to int8 where that is harmless, and
        multiply in integers. `cache_dtype` is the type of a KV cache that is not quantized; by default it is the
        model's. Each quantized layer gets a "kernel" or a "simulation" event in the result's `events`.
        """
        shared = shared or Shared()
        if cache_dtype is not None and cache_dtype not in CACHE_DTYPES:
            raise ConfigError(
                f"cache_dtype is {cache_dtype!r}; choose from {', '.join(map(str, CACHE_DTYPES))}. "
                "An 8-bit cache is part of the recipe: use fq.preset(..., kv_cache=)."
            )
        round_activations = round_activations and not outlier_channels.has_lone_head(frozen)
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
            experts.select(program)
            recurrences.select(program)
            elementwise.select(program)
            fuse.fuse(program)
            kept_rows.pick_early(program)
            layouts.shield_pools(program)
        lowering.report_simulations(program)
        if library is not None:
            partition.partition(program, library, shared.constants)
        lowering.own_codes(program)
        return program
