"""The arithmetic of `numerics`, written with plain ONNX operators, for what QuantizeLinear cannot do."""

from __future__ import annotations

import math
from typing import NamedTuple

from onnx import TensorProto

from fxquant.backends.onnx.builder import DOUBLE, FLOAT, INT64, Value
from fxquant.config.dtypes import Dtype, Format, RoundType, ScaleRule, ScaleType
from fxquant.numerics import formats
from fxquant.numerics.fitting import LEAST_SCALE, symmetric_steps, top_exponent
from fxquant.numerics.grid import E8M0_BIAS, Grid

FLOAT32 = Format(32, -(2 - 2**-23) * 2.0**127, (2 - 2**-23) * 2.0**127, 8)
FP8_TYPES = {
    Dtype.fp8_e4m3.format: TensorProto.FLOAT8E4M3FN,
    Dtype.fp8_e5m2.format: TensorProto.FLOAT8E5M2,
}
_LEAST_POWER = 2.0**-E8M0_BIAS


class GraphAffine(NamedTuple):
    """value = (element - zero_point) * scale + offset"""

    scale: Value
    zero_point: Value | None = None
    offset: Value | None = None

    def value(self, elements: Value) -> Value:
        if self.zero_point is not None:
            elements = elements - self.zero_point.to(elements.dtype)
        values = elements * self.scale.to(elements.dtype)
        return values if self.offset is None else values + self.offset.to(elements.dtype)


def exact_type(format: Format) -> int:
    """A float type that holds every element of the format."""
    return DOUBLE if format.bits > 24 else FLOAT


def _exponent(magnitude: Value) -> Value:
    """floor(log2(magnitude)), exactly: the logarithm only has to come within a half."""
    nearest = (magnitude.then("Log") * (1 / math.log(2))).then("Round").then("Min", E8M0_BIAS)
    return nearest - (_power(nearest) > magnitude).to(FLOAT)


def _power(exponent: Value) -> Value:
    return exponent.graph.op("Pow", 2.0, exponent)


def _step(x: Value, format: Format) -> Value:
    """The distance between the values of a float format around `x`."""
    return _power(_exponent(abs(x).then("Max", 2.0**format.min_exponent)) - format.mantissa_bits)


def _to_integer(x: Value, method: RoundType) -> Value:
    if method is not RoundType.round:
        return x.then("Round" if method is RoundType.half_even else "Floor")
    whole = abs(x).then("Floor")
    return (whole + (abs(x) - whole >= 0.5).to(x.dtype)) * x.then("Sign")


def to_float(x: Value, format: Format, method: RoundType = RoundType.half_even) -> Value:
    """The nearest values of a float format. Overflow saturates."""
    if format in FP8_TYPES and method is RoundType.half_even:
        return x.to(FP8_TYPES[format]).to(FLOAT)
    x = x.then("Clip", format.lowest, format.highest)
    if not format.is_scaled:
        return x.to(TensorProto.FLOAT16 if format.exponent_bits == 5 else TensorProto.BFLOAT16).to(FLOAT)
    step = _step(x, format)
    return _to_integer(x / step, method) * step


def snap(x: Value, grid: Grid, affine: GraphAffine) -> Value:
    """The elements nearest to `x`, as floats."""
    x = x.to(exact_type(grid.format))
    if affine.offset is not None:
        x = x - affine.offset.to(x.dtype)
    x = x / affine.scale.to(x.dtype)
    if not grid.format.is_integer:
        return to_float(x, grid.format, grid.rounding)
    x = _to_integer(x, grid.rounding)
    if affine.zero_point is not None:
        x = x + affine.zero_point.to(x.dtype)
    return x.then("Clip", grid.lowest, grid.highest)


def bit_patterns(elements: Value, format: Format) -> Value:
    """The int64 codes of values that a float format holds exactly."""
    exponent = _exponent(abs(elements).then("Max", 2.0**format.min_exponent))
    steps = (abs(elements) / _power(exponent) * 2.0**format.mantissa_bits).to(INT64)
    code = (exponent.to(INT64) - format.min_exponent) * 2**format.mantissa_bits + steps
    return code + (elements < 0).to(INT64) * 2 ** (format.bits - 1)


def from_bit_patterns(codes: Value, format: Format) -> Value:
    codes = codes.to(INT64)
    if format.bits <= 8:
        return codes.graph.constant(formats.float_values(format), FLOAT).then("Gather", codes)
    sign, unit = 2 ** (format.bits - 1), 2**format.mantissa_bits
    binades = (codes % sign / unit - 1).then("Max", 0)
    significand = (codes % sign - binades * unit).to(FLOAT) / unit
    magnitude = significand * _power((binades + format.min_exponent).to(FLOAT))
    return (codes >= sign).where(-magnitude, magnitude)


def split_groups(x: Value, length: int | None, size: int, mode: str = "edge") -> Value:
    """Cuts the last axis into [groups, size]. By default a short last group repeats its last value."""
    size = min(size, length or size)
    total = x.size(-1) if length is None else length
    if length is None or length % size:
        none = x.sizes() * 0
        x = x.then("Pad", none.then("Concat", none.slice(0, 1), [-total % size], axis=0), mode=mode)
    return x.reshape(x.sizes(0, -1), (length + size - 1) // size if length else -1, size)


def join_groups(grouped: Value, length: int | Value, size: int) -> Value:
    if isinstance(length, int) and length % min(size, length) == 0:
        return grouped.reshape(grouped.sizes(0, -2), length)
    return grouped.reshape(grouped.sizes(0, -2), grouped.size(-2) * size).slice(-1, 0, length)


def spanned_axes(grid: Grid, rank: int) -> list[int]:
    """The axes along which parameters are shared, unless the grid has groups."""
    named = [axis % rank for axis in grid.axes]
    return [axis for axis in range(rank) if (axis in named) == (grid.scope == "token")]


def fit(x: Value, axes: list[int] | None, grid: Grid, outer_scale: Value | None = None) -> GraphAffine:
    """`numerics.fitting.fit`: parameters that cover `x` along `axes`, or along all."""
    is_idle = int(axes is not None)
    low, high = (
        x.then(op_type, axes, noop_with_empty_axes=is_idle) for op_type in ("ReduceMin", "ReduceMax")
    )
    if not grid.float_offset:
        low, high = low.then("Min", 0), high.then("Max", 0)
    scale = _ideal_scale(low, high, grid)
    if grid.scale_type is ScaleType.fp8_e4m3:
        assert outer_scale is not None
        fp8 = Dtype.fp8_e4m3.format
        inner = to_float((scale / outer_scale).then("Max", formats.float_values(fp8)[1]), fp8)
        return GraphAffine(inner * outer_scale)
    stored = Dtype[grid.scale_type.name].format if grid.scale_type.name in Dtype.__members__ else FLOAT32
    if grid.scale_type is ScaleType.pof2:
        scale = _power_of_two(scale, (-low).then("Max", high), grid)
    else:
        scale = _stored_scale(scale, stored, grid.signed_scale)
    if grid.float_offset:
        return GraphAffine(scale, offset=low if stored is FLOAT32 else to_float(low, stored))
    if not grid.has_zero_point:
        return GraphAffine(scale)
    exact = exact_type(grid.format)
    if grid.symmetric:
        return GraphAffine(
            scale, x.graph.constant((grid.highest + 1) // 2, exact).then("Expand", scale.sizes())
        )
    zero_point = (grid.lowest - low.to(exact) / scale.to(exact)).then("Round")
    return GraphAffine(scale, zero_point.then("Clip", grid.lowest, grid.highest))


def outer_scale_of(x: Value, grid: Grid) -> Value:
    """The uncalibrated scale above FP8 block scales, for each run along the last axis."""
    reach = grid.highest * Dtype.fp8_e4m3.format.highest
    return (abs(x).then("ReduceMax", [-1]) / reach).then("Max", LEAST_SCALE)


def _ideal_scale(low: Value, high: Value, grid: Grid) -> Value:
    if not grid.symmetric:
        return (high - low) / (grid.highest - grid.lowest)
    up, down = symmetric_steps(grid)
    if grid.signed_scale:
        return (high > -low).where(high, low) / -down
    return (high / up).then("Max", low / -down)


def _stored_scale(scale: Value, format: Format, is_signed: bool) -> Value:
    least = max(LEAST_SCALE, 2.0 ** (format.min_exponent - format.mantissa_bits))
    magnitude = (abs(scale) if is_signed else scale).then("Clip", least, format.highest)
    if format is not FLOAT32:
        step = _step(magnitude, format)
        magnitude = (magnitude / step).then("Ceil") * step
    return (scale < 0).where(-magnitude, magnitude) if is_signed else magnitude


def _power_of_two(ideal: Value, largest: Value, grid: Grid) -> Value:
    rule, format = grid.scale_rule, grid.format
    source = abs(ideal if rule is ScaleRule.rceil else largest).then("Max", 2 * _LEAST_POWER)
    exponent = _exponent(source)
    significand = source / _power(exponent)
    if rule is ScaleRule.even:
        exponent = exponent + (significand >= 2 - 2.0 ** -min(format.mantissa_bits + 1, 23)).to(FLOAT)
    elif rule is not ScaleRule.floor:
        exponent = exponent + (significand > 1).to(FLOAT)
    if rule is not ScaleRule.rceil:
        exponent = exponent - top_exponent(grid)
    return _power(exponent.then("Clip", -E8M0_BIAS, E8M0_BIAS))
