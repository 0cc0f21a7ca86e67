"""Spellings that keep ONNX Runtime's optimizer from changing what a graph computes.

All are standard ONNX, and mean the same as the usual spelling to any other runtime.
"""

from __future__ import annotations

from typing import Any

from torch import fx

from fxquant.backends.onnx.builder import Value
from fxquant.ir import ops
from fxquant.ir.dataflow import LAYOUT_OPS, MAX_POOLS, reach
from fxquant.ir.layers import grid_of, same_params
from fxquant.ir.ops import aten
from fxquant.ir.program import Program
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


def is_quantized(node: Any) -> bool:
    """Whether the optimizer will find the activation `node` to come from codes."""
    return _source(node).target in (ops.dequantize, ops.fake_quantize)


def changes_grid(program: Program, quantize: fx.Node) -> bool:
    """Whether a quantize node rounds values that lie on another grid."""
    source = _source(quantize.args[0])
    return is_quantized(source) and not (
        source.target is ops.dequantize and same_params(program, source, quantize)
    )


def _source(node: Any) -> fx.Node:
    while node.target in _TRANSPARENT:
        node = node.args[0]
    return node


def may_lose_relu(node: fx.Node) -> bool:
    """The optimizer deletes a Relu before a QuantizeLinear to FP8, though negative values then pass."""
    readers = reach([node], lambda step: step.users, lambda step: step.target not in _TRANSPARENT)
    return any(user.target is ops.quantize and not grid_of(user).format.is_integer for user in readers)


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
    return a.then("Sum", b)


def fence(x: Value) -> Value:
    """An identity that the optimizer does not look through.

    It would round the float weights of a layer that stands between quantized tensors, merge two quantizations
    in a row into one on a third grid, and choose integer kernels for grids that they cannot read.
    """
    return x.then("Sum")
