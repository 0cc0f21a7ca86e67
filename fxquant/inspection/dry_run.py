"""Freezing an annotated program without its values, to see what it will hold."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from fxquant.calibration.rounding import unsolved_layers, weight_quantizer
from fxquant.compat.torch_api import storage_key
from fxquant.config.model import Config
from fxquant.ir import ops
from fxquant.ir.layers import layer_nodes, weight_of
from fxquant.ir.observer import observer_at
from fxquant.ir.program import Origin, Program
from fxquant.ir.runner import Context, run_passes
from fxquant.ir.table import LayerTable
from fxquant.ir.types import sample_shape, shape_of
from fxquant.numerics.grid import Grid
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.passes.fold_qdq import FoldQDQ
from fxquant.passes.insert_observers import InsertObservers
from fxquant.passes.quantize_constants import QuantizeConstants
from fxquant.recipes.pipeline import freezing

META = torch.device("meta")
_NEED_VALUES = (FoldQDQ, QuantizeConstants)


class AnsweringNo(TorchFunctionMode):
    """To any test of a tensor that has no values, such as freezing's of whether a bias would overflow."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        return False if function is Tensor.__bool__ and args[0].is_meta else function(*args, **(kwargs or {}))


def without_values(program: Program) -> Program:
    """A copy whose weights are on the meta device. Those that were one tensor still are."""
    copy, tensors = program.copy(), dict[object, Tensor]()
    for name, weight in program.weights.items():
        copy.weights[name] = tensors.setdefault(storage_key(weight), weight.to(META))
    copy.example = copy.scratch = None
    return copy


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
    steps = [step for step in freezing(config) if not isinstance(step, _NEED_VALUES)]
    with AnsweringNo():
        return run_passes(program, steps, context, announces=False)


def weights_shell(layers: Iterable[Program], floats: Mapping[str, Tensor], table: LayerTable) -> Program:
    """For a model with no graph, a program that only holds its weights: those of frozen layers, and float ones."""
    shell = table.empty_program()
    output = shell.output_node

    def copied(layer: Program, node: fx.Node) -> fx.Node:
        return shell.add_weight(f"{node.target}_{len(shell.weights)}", layer.weight(node), layer.origin(node))

    for layer in layers:
        if (weight := weight_of(next(layer_nodes(layer)))).target is ops.dequantize_weight:
            arguments = fx.node.map_arg(weight.args, functools.partial(copied, layer))
            shell.insert_before(output, ops.dequantize_weight, *arguments)
    for name, value in floats.items():
        shell.add_weight(name, value.to(META), Origin((name,)))
    return shell


def _observed_shape(node: fx.Node, grid: Grid) -> tuple[int | None, ...]:
    return (1,) if grid.scope == "tensor" else shape_of(node)


def _fresh(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=META)
