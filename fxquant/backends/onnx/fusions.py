"""Operator variants that keep ONNX Runtime's optimizer from changing what a graph computes.

All are standard ONNX, and mean the same as the usual form to any other runtime.
"""

from __future__ import annotations

from torch import fx
from torch.fx.node import Argument

from fxquant.backends.onnx.builder import Value
from fxquant.backends.onnx.translation import source_of
from fxquant.ir import ops
from fxquant.ir.dataflow import CLAMPS, LAYOUT_OPS, MAX_POOLS, reach
from fxquant.ir.layers import grid_of, same_params
from fxquant.ir.ops import aten
from fxquant.ir.program import Program
from fxquant.ir.types import rank_of
from fxquant.numerics.grid import Grid

# The optimizer moves QuantizeLinear and DequantizeLinear across these, or they vanish in translation.
_TRANSPARENT = {
    *LAYOUT_OPS,
    *MAX_POOLS,
    aten.view.default,
    aten.view_copy.default,
    aten.broadcast_to.default,
    aten.to.dtype,
    aten.clone.default,
    aten.contiguous.default,
    aten.dropout.default,
}
# Without VNNI, two products of an 8-bit activation and a signed weight are summed in 16 bits, with
# saturation. 2 * 255 * 64 still fits. Unsigned weights take another kernel, which is exact.
LARGEST_SAFE_SIGNED_WEIGHT = 64
_KERNEL_BLOCKS, _USUAL_BLOCK = (16, 32, 64, 128, 256), 32


def is_quantized(node: fx.Node) -> bool:
    """Whether the optimizer will find the activation `node` to come from codes."""
    return _behind_layout(node).target in (ops.dequantize, ops.fake_quantize)


def is_static(node: Argument) -> bool:
    return isinstance(node, fx.Node) and _behind_layout(node).target is ops.dequantize


def has_row_scales(source: fx.Node) -> bool:
    """Whether a quantized input is bytes whose scale can be applied after the product."""
    if source.target not in (ops.dequantize, ops.fake_quantize):
        return False
    grid, rank = grid_of(source), rank_of(source)
    is_byte = grid.format.is_integer and grid.format.bits <= 8 and not grid.float_offset
    per_token = grid.scope == "token" and [axis % rank for axis in grid.axes] == [rank - 1]
    return is_byte and (grid.scope == "tensor" or per_token)


def is_integer_input(source: Argument, weight: Grid) -> bool:
    """Whether a layer multiplies codes by codes, which needs bytes with one scale for each output or for all."""
    is_byte = weight.format.is_integer and 4 < weight.format.bits <= 8 and not weight.float_offset
    per_output = weight.scope == "tensor" or (weight.scope == "channel" and weight.axes in ((0,), (0, 1)))
    return is_byte and per_output and isinstance(source, fx.Node) and has_row_scales(source)


def rounded_block(weight: Grid) -> int:
    """How many inputs share a scale in MatMulNBits; 0 for a weight that it does not take."""
    if not weight.format.is_integer or weight.format.bits > 8:
        return 0
    if weight.scope != "group":
        return _USUAL_BLOCK
    return weight.group_size if weight.group_size in _KERNEL_BLOCKS else 0


def changes_grid(program: Program, quantize: fx.Node) -> bool:
    """Whether a quantize node rounds values that lie on another grid."""
    source = _behind_layout(source_of(quantize))
    return is_quantized(source) and not (
        source.target is ops.dequantize and same_params(program, source, quantize)
    )


def _behind_layout(node: fx.Node) -> fx.Node:
    while node.target in _TRANSPARENT:
        node = source_of(node)
    return node


def precedes_fp8(node: fx.Node) -> bool:
    """Before a QuantizeLinear to FP8 the optimizer deletes a Relu, which is wrong, and fails on a Clip."""
    readers = reach([node], lambda step: step.users, lambda step: step.target not in _TRANSPARENT)
    formats = (grid_of(user).format for user in readers if user.target is ops.quantize)
    return any(format.is_scaled and not format.is_integer for format in formats)


def is_clamped(node: fx.Node) -> bool:
    """A MatMul right before a Relu or a Clip does not become MatMulNBits, and decodes its weight on every call."""
    return any(user.target in CLAMPS for user in node.users)


def invites_wrong_kernel(grid: Grid) -> bool:
    """Integer kernels take one scale for an activation, but are chosen for those with several too."""
    return grid.format.is_integer and grid.scope != "tensor"


def misreads_two_bits(outputs: int) -> bool:
    """The fusion to MatMulNBits scrambles 2-bit weights whose rows do not fill whole bytes."""
    return outputs % 4 != 0


def is_integer_product(value: Value) -> bool:
    return value.op_type == "MatMul" and all(x and x.op_type == "DequantizeLinear" for x in value.inputs)


def add_apart(a: Value, b: Value) -> Value:
    """An Add would merge with the MatMul before it into a Gemm, which then runs in float or fails to load."""
    return a + b if a.graph.is_plain else a.then("Sum", b)


def held_locally(x: Value, rank: int) -> Value:
    """The fusion to MatMulNBits fails to load where a subgraph's weight lies outside it, as a shared one must.

    The optimizer first folds this identity, and that gives the subgraph a copy.
    """
    is_needed = x.graph.is_in_subgraph and not x.graph.is_plain
    return x.then("Transpose", perm=list(range(rank)) or None) if is_needed else x


def fence(x: Value) -> Value:
    """An identity that the optimizer does not look through.

    It would round the float weights of a layer that stands between quantized tensors, merge two quantizations
    in a row into one on a third grid, and choose integer kernels for grids that they cannot read.
    """
    return x if x.graph.is_plain else x.then("Sum")
