"""Freezing an annotated program without its values, to see what it will hold."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxquant.calibration.rounding import unsolved_layers, weight_quantizer
from fxquant.compat import torch_api
from fxquant.config.model import Config
from fxquant.ir.layers import weight_of
from fxquant.ir.observer import observer_at
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, run_passes
from fxquant.ir.types import sample_shape, shape_of
from fxquant.numerics.grid import Grid
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.passes.freeze import Freeze
from fxquant.passes.insert_observers import InsertObservers
from fxquant.passes.insert_qdq import InsertQDQ

META = torch.device("meta")


class _NothingOverflows(TorchFunctionMode):
    """Freezing asks whether a bias would overflow. With no values to look at, the answer is no."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return False if function is Tensor.__bool__ and args[0].is_meta else function(*args, **(kwargs or {}))


def without_values(program: Program) -> Program:
    """A copy whose weights are on the meta device. Those that were one tensor still are."""
    hollow, tensors = program.copy(), {}  # type: ignore[var-annotated]
    for name, weight in program.weights.items():
        hollow.weights[name] = tensors.setdefault(storage_key(weight), weight.to(META))
    hollow.example = hollow.scratch = None
    return hollow


def storage_key(weight: Tensor) -> object:
    """Equal for weights that are stored once."""
    place = torch_api.storage_identity(weight) if weight.is_meta else weight.data_ptr() or id(weight)
    return place, weight.dtype, weight.shape, weight.stride()


@functools.lru_cache(maxsize=256)
def _meta_codes(grid: Grid, shape: tuple[int, ...]) -> QuantizedTensor:
    return QuantizedTensor.from_float(torch.empty(shape, device=META), grid)


def stored_bytes(grid: Grid, shape: tuple[int, ...]) -> int:
    """Codes, scales and zero points."""
    return _meta_codes(grid, shape).nbytes


def frozen_shell(annotated: Program, config: Config) -> Program:
    """The program as `convert` would leave it, with empty tensors of the right types, and no QDQ folded."""
    program, context = without_values(annotated), Context(config, device=META)
    run_passes(program, [InsertObservers()], context, announces=False)
    for node in program.graph.nodes:
        if observer := observer_at(program, node):
            observer.observe(torch.ones([size or 1 for size in _observed_shape(node, observer.watched)]))
    for node in unsolved_layers(program, program.solved):
        codes = _meta_codes(weight_quantizer(node).grid, sample_shape(weight_of(node)))
        program.solved[weight_of(node).target] = QuantizedTensor(
            codes.grid, codes.shape, _fresh(codes.packed), codes.params.map(_fresh)
        )
    with _NothingOverflows():
        return run_passes(program, [InsertQDQ(), Freeze()], context, announces=False)


def _observed_shape(node: Any, grid: Grid) -> tuple[int | None, ...]:
    return (1,) if grid.scope == "tensor" else shape_of(node)


def _fresh(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=META)
