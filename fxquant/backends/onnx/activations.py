"""Quantized activations and KV caches.

Static codes travel in the type that QuantizeLinear gives them where the operators on their way accept it,
as bytes where they are cached, and otherwise as floats that hold the elements.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from onnx import TensorProto
from torch import Tensor, fx

from fxquant.backends.onnx import rounding
from fxquant.backends.onnx.builder import FLOAT, INT8, INT32, INT64, UINT8, Value
from fxquant.backends.onnx.fusions import changes_grid, fence, invites_wrong_kernel
from fxquant.backends.onnx.rounding import FLOAT32, FP8_TYPES, GraphAffine
from fxquant.backends.onnx.translation import NodeTranslation, Translation, node_rule, rule
from fxquant.config.dtypes import Dtype, RoundType
from fxquant.errors import ExportError
from fxquant.ir import ops
from fxquant.ir.dataflow import reach, value_users
from fxquant.ir.layers import grid_of, params_of
from fxquant.ir.ops import aten
from fxquant.ir.program import argument
from fxquant.ir.types import dtype_of, sample_shape
from fxquant.numerics import formats
from fxquant.numerics.grid import Grid, QParams

UNSIGNED_SHIFT = 128
_WIDE_TYPES = {Dtype.int16.format: TensorProto.INT16, Dtype.uint16.format: TensorProto.UINT16, **FP8_TYPES}
_BYTE_PLACES = [256**index for index in range(4)]


def _carrier(call: NodeTranslation, grid: Grid) -> int:
    format = grid.format
    if format.is_integer and format.bits <= 8:
        return INT8 if format.is_signed and call.translation.options.keep_int8 else UINT8
    if format in _WIDE_TYPES and all(user.target is ops.dequantize for user in value_users(call.node)):
        return _WIDE_TYPES[format]
    readers = reach([call.node], value_users, lambda node: node.target is ops.dequantize)
    is_cached = format.bits <= 8 and any(reader.op == "output" for reader in readers)
    return UINT8 if is_cached else rounding.exact_type(format)


def _shift(grid: Grid, carrier: int) -> int:
    """What is added to signed codes to carry them as unsigned ones."""
    return UNSIGNED_SHIFT if carrier == UINT8 and grid.format.is_integer and grid.format.is_signed else 0


def codes_from_carrier(carried: Tensor, grid: Grid) -> Tensor:
    """The program's codes, from the file's."""
    if carried.dtype is not torch.uint8:
        return formats.encode(carried if grid.format.is_integer else carried.float(), grid.format)
    return (carried ^ _shift(grid, UINT8)).view(formats.code_dtype(grid.format))


def _is_standard(grid: Grid, carrier: int) -> bool:
    """Whether DequantizeLinear reads such codes."""
    is_native = carrier in (INT8, UINT8) if grid.format.bits <= 8 and grid.format.is_integer else False
    return (is_native or carrier == _WIDE_TYPES.get(grid.format)) and not grid.float_offset


def _stored_params(call: NodeTranslation) -> QParams:
    params = params_of(call.translation.program, call.node)
    if any(part is None and argument(call.node, name) is not None for name, part in params._asdict().items()):
        raise ExportError(
            f"The scales of {call.node.name} are computed by the model, and ONNX export needs constants. "
            "Use a spec with is_dynamic=True for scales that follow the data."
        )
    return params


def _constant_affine(call: NodeTranslation, grid: Grid) -> GraphAffine:
    exact = rounding.exact_type(grid.format)
    scale, *shifts = _stored_params(call).spread(grid, sample_shape(call.node))
    zero_point, offset = (None if part is None else call.graph.constant(part, exact) for part in shifts)
    return GraphAffine(call.graph.constant(scale, exact), zero_point, offset)


def _linear(op_type: str, call: NodeTranslation, x: Value, grid: Grid, carrier: int) -> Value:
    scale, zero_point, _ = _stored_params(call).affine(grid)
    zero_point = (scale * 0 if zero_point is None else zero_point) + _shift(grid, carrier)
    if grid.scope == "channel":
        scale, zero_point = scale.flatten(), zero_point.flatten()
    return x.then(
        op_type,
        call.graph.constant(scale, FLOAT),
        call.graph.constant(zero_point, carrier),
        dtype=carrier if op_type == "QuantizeLinear" else FLOAT,
        axis=grid.axes[0] % len(call.shape) if grid.axes else None,
        block_size=grid.group_size or None,
    )


@node_rule(ops.quantize)
def _quantize(call: NodeTranslation) -> Value:
    if call.node in call.translation.values:  # the layer before it wrote these codes
        return call.translation.values[call.node]
    return quantize(call, call["x"].to(FLOAT))


def quantize(call: NodeTranslation, x: Value) -> Value:
    """What the quantize node of `call` makes of `x`, which may be its input in another shape."""
    grid = grid_of(call.node)
    if not grid.format.is_scaled:
        return _narrowed(x, grid) if call.graph.is_plain else rounding.to_float(x, grid.format)
    carrier = _carrier(call, grid)
    shift = _shift(grid, carrier)
    if _is_standard(grid, carrier) and grid.rounding is RoundType.half_even:
        x = fence(x) if changes_grid(call.translation.program, call.node) or invites_wrong_kernel(grid) else x
        codes = _linear("QuantizeLinear", call, x, grid, carrier)
        if not grid.format.is_integer or (grid.format.bits >= 8 and not grid.reduce_range):
            return codes
        wide = codes if grid.format.bits <= 8 else codes.to(INT32)
        return wide.then("Clip", grid.lowest + shift, grid.highest + shift).to(carrier)
    elements = rounding.snap(x, grid, _constant_affine(call, grid))
    if carrier == UINT8 and not grid.format.is_integer:
        return rounding.bit_patterns(elements, grid.format).to(UINT8)
    return (elements + shift if shift else elements).to(carrier)


def _narrowed(x: Value, grid: Grid) -> Value:
    """Compilers look for a pair of casts, with nothing between them."""
    return x.to(TensorProto.FLOAT16 if grid.element is Dtype.float16 else TensorProto.BFLOAT16)


@node_rule(ops.dequantize)
def _dequantize(call: NodeTranslation) -> Value:
    return dequantize(call, call["codes"])


def dequantize(call: NodeTranslation, codes: Value) -> Value:
    """What the dequantize node of `call` makes of `codes`, which may be some rows of its own."""
    grid = grid_of(call.node)
    if not grid.format.is_scaled:
        return call.cast(codes)
    if _is_standard(grid, codes.dtype):
        values = _linear("DequantizeLinear", call, codes, grid, codes.dtype)
        return call.cast(fence(values) if invites_wrong_kernel(grid) else values)
    if codes.dtype == UINT8 and not grid.format.is_integer:
        elements = rounding.from_bit_patterns(codes, grid.format)
    else:
        elements = codes.to(rounding.exact_type(grid.format))
    shift = _shift(grid, codes.dtype)
    return call.cast(_constant_affine(call, grid).value(elements - shift if shift else elements))


@node_rule(aten.clamp_min.default)
def _relu_of_codes(call: NodeTranslation) -> Value | None:
    codes, low = call["self"], call["min"]
    if codes.dtype == call.dtype or dtype_of(call.node) is not dtype_of(call.node.args[0]):
        return None
    return codes.then("Clip", low + UNSIGNED_SHIFT if codes.dtype == UINT8 else low)


class DynamicCodes(NamedTuple):
    """A dynamically quantized tensor. With groups, the grouped axis comes last, cut into [groups, size]."""

    elements: Value
    affine: GraphAffine


def round_dynamically(translation: Translation, node: fx.Node) -> DynamicCodes:
    """For a fake_quantize or cache_encode node."""
    grid, source = grid_of(node), translation.read(node.args[0])
    x, outer_scale = source.to(FLOAT), None
    if grid.scope == "group":
        x = x.swap(grid.axes[0], -1, source.rank)
    if node.target is ops.fake_quantize and grid.scale_type.name == Dtype.fp8_e4m3.name:
        outer_scale = translation.read(argument(node, "outer_scale"))
        outer_scale = outer_scale or rounding.outer_scale_of(x, grid).then("Unsqueeze", [-1])
    axes: list[int] | None = rounding.spanned_axes(grid, source.rank)
    if node in translation.of_any_rank:
        axes = list(grid.axes) or None
    if grid.scope == "group":
        x, axes = rounding.split_groups(x, source.shape[grid.axes[0]], grid.group_size), [-1]
    affine = rounding.fit(x, axes, grid, outer_scale)
    return DynamicCodes(rounding.snap(x, grid, affine), affine)


@rule(ops.fake_quantize)
def _fake_quantize(call: NodeTranslation, x: Value, *_: object) -> Value:
    grid = grid_of(call.node)
    if not grid.format.is_scaled:
        return call.cast(rounding.to_float(x.to(FLOAT), grid.format))
    elements, affine = round_dynamically(call.translation, call.node)
    values = call.cast(affine.value(elements))
    if grid.scope != "group":
        return values
    axis = grid.axes[0]
    return rounding.join_groups(values, x.shape[axis] or x.size(axis), grid.group_size).swap(axis, -1, x.rank)


@rule(ops.cache_encode)
def _cache_encode(call: NodeTranslation, x: Value, *_: object) -> Value:
    """The same bytes as `numerics.cache_rows`."""
    grid, leading = grid_of(call.node), x.sizes(0, -1)
    elements, affine = round_dynamically(call.translation, call.node)
    if grid.scope == "group":
        elements = rounding.join_groups(elements, x.shape[-1] or x.size(-1), grid.group_size)
    parts = [
        elements.to(INT64) % 256 if grid.format.is_integer else rounding.bit_patterns(elements, grid.format)
    ]
    for param in affine[: 1 + grid.has_zero_point]:
        assert param is not None
        bits = rounding.bit_patterns(param, FLOAT32).then("Unsqueeze", [-1])
        parts.append((bits / _BYTE_PLACES % 256).reshape(leading, -1))
    return call.graph.op("Concat", *(part.to(UINT8) for part in parts), axis=-1)


@rule(ops.cache_decode)
def _cache_decode(call: NodeTranslation, rows: Value, _: str, width: int, *__: object) -> Value:
    grid, codes = grid_of(call.node), rows.slice(-1, 0, width)
    if not grid.format.is_integer:
        elements = rounding.from_bit_patterns(codes, grid.format)
    else:
        elements = (codes.to(INT8) if grid.format.is_signed else codes).to(FLOAT)
    trailer = rows.slice(-1, width).to(INT64).reshape(rows.sizes(0, -1), -1, len(_BYTE_PLACES))
    params = rounding.from_bit_patterns((trailer * _BYTE_PLACES).then("ReduceSum", [-1], keepdims=0), FLOAT32)
    count = grid.param_shape((1, width))[-1]
    owners = [column // (grid.group_size or width) for column in range(width if count > 1 else 1)]
    scale = params.then("Gather", owners, axis=-1)
    zero_point = params.slice(-1, count).then("Gather", owners, axis=-1) if grid.has_zero_point else None
    return call.cast(GraphAffine(scale, zero_point).value(elements))
