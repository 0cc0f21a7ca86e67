"""For a fully integer graph: the constant operands of quantized operators go on a grid as well."""

from __future__ import annotations

import torch
from torch import Tensor, fx

from fxquant.analysis.integer_graph import ARITHMETIC
from fxquant.ir import ops
from fxquant.ir.layers import OPERANDS, add_params
from fxquant.ir.ops import aten
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass
from fxquant.ir.types import dtype_of, is_float
from fxquant.numerics.fitting import fit_range
from fxquant.numerics.grid import Grid
from fxquant.numerics.tensor import QuantizedTensor


class QuantizeConstants(Pass):
    """Packs the float constants that quantized operators read, each under its own range.

    - A number becomes a tensor, and a constant divisor a factor.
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
                    node.replace_input_with(source, _packed(program, node, source, value, quantizer.grid))
                    count += 1
        if count:
            self.record(program, "changed", "the graph", f"{count} constant operands")


def _with_tensor_operand(program: Program, node: fx.Node) -> None:
    """A number becomes a tensor. A divisor becomes a factor, as its small entries could round to zero."""
    operand = node.args[1]
    value = program.constant(operand)
    if isinstance(operand, (int, float)):
        value = torch.tensor(operand, dtype=dtype_of(node), device=program.device)
    elif value is None or node.target is not aten.div.Tensor:
        return
    if node.target is aten.div.Tensor:
        node.target, value = aten.mul.Tensor, 1 / value
    node.update_arg(1, program.add_weight(f"{node.name}_operand", value))


def _packed(program: Program, user: fx.Node, source: fx.Node, value: Tensor, grid: Grid) -> fx.Node:
    flat = value.float().reshape(value.shape or (1,))
    codes = QuantizedTensor.from_float(flat, grid, fit_range(flat.min(), flat.max(), grid))
    name = str(source.target)
    packed = program.add_weight(name, codes.packed.to(program.device), program.origin(source))
    params = add_params(program, name, codes.params)
    return program.insert_before(
        user, ops.dequantize_weight, packed, str(grid), list(codes.shape), value.dtype, *params
    )
