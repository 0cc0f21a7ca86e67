"""For a fully integer graph: the constant operands of quantized operators go on a grid as well."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor, fx

from fxquant.analysis.integer_graph import ARITHMETIC
from fxquant.config.dtypes import Dtype, ScaleType
from fxquant.config.model import Config
from fxquant.config.targets import get_target
from fxquant.ir import ops
from fxquant.ir.layers import OPERANDS, add_params
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument
from fxquant.ir.runner import Context, Pass
from fxquant.ir.types import dtype_of, is_float
from fxquant.numerics.fitting import fit_range
from fxquant.numerics.grid import Grid
from fxquant.numerics.tensor import QuantizedTensor


class QuantizeConstants(Pass):
    """Packs the float constants that quantized operators read, each under its own range.

    - A number becomes a tensor.
    - Batch norm's stay float, since a small variance would become 0.
    """

    name = "quantize_constants"
    requires = ("annotations",)

    def run(self, program: Program, context: Context) -> None:
        count = 0
        for node in list(program.graph.nodes):
            quantizer = OPERANDS.pop(node)
            if quantizer is None or node.target is aten.batch_norm.default:
                continue
            if node.target in ARITHMETIC:
                _with_tensor_operand(program, node)
            for source in node.all_input_nodes:
                value = program.constant(source)
                if value is not None and value.is_floating_point() and value.numel() and is_float(node):
                    grid = _grid_for(node, source, quantizer.grid, context.config)
                    node.replace_input_with(source, _packed(program, node, source, value, grid))
                    count += 1
        if count:
            self.record(program, "changed", "the graph", f"{count} constant operands")


def _with_tensor_operand(program: Program, node: fx.Node) -> None:
    if isinstance(operand := node.args[1], (int, float)):
        value = torch.tensor(operand, dtype=dtype_of(node), device=program.device)
        node.update_arg(1, program.add_weight(f"{node.name}_operand", value))


def _grid_for(node: fx.Node, operand: fx.Node, grid: Grid, config: Config) -> Grid:
    """Qualcomm's compiler takes an instance norm's bias only in 32 bits. Ryzen AI's shifts want 8."""
    is_bias = node.target is aten.group_norm.default and operand is argument(node, "bias")
    has_free_scale = grid.format.is_integer and grid.scale_type is not ScaleType.pof2
    if is_bias and has_free_scale and get_target(config.target).is_integer_accelerator:
        return dataclasses.replace(grid, element=Dtype.int32, symmetric=True)
    return grid


def _packed(program: Program, user: fx.Node, source: fx.Node, value: Tensor, grid: Grid) -> fx.Node:
    flat = value.float().reshape(value.shape or (1,))
    # Zeros alone would get the least scale there is, on which compilers for NPUs fail.
    high = flat.max() if flat.any() else flat.new_ones(())
    codes = QuantizedTensor.from_float(flat, grid, fit_range(flat.min(), high, grid))
    name = str(source.target)
    packed = program.add_weight(name, codes.packed.to(program.device), program.origin(source))
    params = add_params(program, name, codes.params)
    return program.insert_before(
        user, ops.dequantize_weight, packed, str(grid), list(codes.shape), value.dtype, *params
    )
