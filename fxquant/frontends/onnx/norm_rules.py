"""Norms, softmax and resampling."""

from __future__ import annotations

import functools

import torch

from fxquant.frontends.onnx.builder import RULES, Function, Operand, ProgramBuilder, Size, require, rule
from fxquant.frontends.onnx.layout_rules import flatten, reshape
from fxquant.frontends.onnx.loading import DTYPES
from fxquant.frontends.onnx.math_rules import add, multiply
from fxquant.ir import onnx_ops
from fxquant.ir.ops import aten

_COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
_GRID_MODES = {"linear": 0, "bilinear": 0, "nearest": 1}
_GRID_PADDINGS = ("zeros", "border", "reflection")


@rule("BatchNormalization")
def _batch_norm(
    b: ProgramBuilder,
    x: Operand,
    *statistics: Operand,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Operand:
    require(not training_mode and b.output_count == 1, "training mode")
    return b.like(
        aten.batch_norm.default, x, *(b.to(s, x.dtype) for s in statistics), False, 0.0, epsilon, False
    )


@rule("InstanceNormalization")
def _instance_norm(
    b: ProgramBuilder, x: Operand, weight: Operand, bias: Operand, *, epsilon: float = 1e-5
) -> Operand:
    return b.like(aten.group_norm.default, x, weight.samples[0].numel(), weight, bias, epsilon)


@rule("GroupNormalization")
def _group_norm(
    b: ProgramBuilder,
    x: Operand,
    weight: Operand,
    bias: Operand,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Operand:
    if b.opset < 21:  # one weight for each group
        repeats = x.samples[0].shape[1] // weight.samples[0].numel()
        weight, bias = (b.call(aten.repeat_interleave.self_int, part, repeats, 0) for part in (weight, bias))
    return b.like(aten.group_norm.default, x, num_groups, weight, bias, epsilon)


def _normed_shape(x: Operand, axis: int) -> list[Size]:
    """A size that is the same at both probes and that a weight spans is fixed by that weight."""
    first, second = (list(sample.shape[axis:]) for sample in x.samples)
    return [a if a == c else size for a, c, size in zip(first, second, x.dims[axis:], strict=True)]


@rule("LayerNormalization")
def _layer_norm(
    b: ProgramBuilder,
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Operand]:
    shape = _normed_shape(x, axis)
    if all(part is None or part.dims == shape for part in (weight, bias)):
        y = b.like(aten.layer_norm.default, x, shape, weight, bias, epsilon)
    else:
        y = multiply(b, b.like(aten.layer_norm.default, x, x.dims[axis:], None, None, epsilon), weight)
        y = y if bias is None else add(b, y, bias)
    if b.output_count == 1:
        return [y]
    wide, axes = b.to(x, DTYPES[stash_type]), list(range(axis % x.rank, x.rank))
    mean = b.call(aten.mean.dim, wide, axes, True)
    squares = b.like(aten.pow.Tensor_Scalar, b.like(aten.sub.Tensor, wide, mean), 2)
    variance = b.like(aten.add.Tensor, b.call(aten.mean.dim, squares, axes, True), epsilon)
    return [y, mean, b.like(aten.rsqrt.default, variance)]


@rule("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_norm(
    b: ProgramBuilder,
    x: Operand,
    weight: Operand,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Operand:
    shape = _normed_shape(x, axis)
    normed = b.like(aten.rms_norm.default, x, shape if weight.dims == shape else x.dims[axis:], None, epsilon)
    return multiply(b, b.to(normed, weight.dtype), weight)


def _softmax(target: Function, b: ProgramBuilder, x: Operand, *, axis: int | None = None) -> Operand:
    axis = (-1 if b.opset >= 13 else 1) if axis is None else axis
    if b.opset >= 13 or axis % x.rank == x.rank - 1:
        return b.like(target, x, axis)
    return reshape(b, b.like(target, flatten(b, x, axis=axis), 1), x.dims)  # it spanned all later axes


RULES["Softmax"] = functools.partial(_softmax, aten.softmax.int)


@rule("LogSoftmax")
def _log_softmax(b: ProgramBuilder, x: Operand, *, axis: int | None = None) -> Operand:
    wide = b.to(x, torch.promote_types(x.dtype, torch.float32))  # in float16, small results would become zero
    return b.to(_softmax(aten.log_softmax.int, b, wide, axis=axis), x.dtype)


@rule("Dropout")
def _dropout(
    b: ProgramBuilder,
    x: Operand,
    ratio: Operand | None = None,
    training: Operand | None = None,
    *,
    seed: int = 0,
) -> list[Operand]:
    require(training is None or not b.fixed(training, "a training mode")[0], "training mode")
    return [x, b.like(aten.ones_like.default, x, dtype=torch.bool)]


@rule("Resize")
def _resize(
    b: ProgramBuilder,
    x: Operand,
    roi: Operand | None = None,
    scales: Operand | None = None,
    sizes: Operand | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: list[int] | None = None,
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> Operand:
    coordinates, axes = coordinate_transformation_mode, [axis % x.rank for axis in axes or range(x.rank)]
    require(mode == "nearest" or (mode == "linear" and x.dtype.is_floating_point), f"the mode {mode}")
    require(coordinates in _COORDINATES, f"the coordinates {coordinates}")
    require(not antialias and keep_aspect_ratio_policy == "stretch", "antialiasing or a fixed aspect ratio")
    if sizes is not None and (wanted := b.numbers(sizes)):
        given = dict(zip(axes, wanted, strict=True))
        dims = [given.get(axis, size) for axis, size in enumerate(x.dims)]
        return b.call(onnx_ops.resize, x, dims, [], mode, coordinates, nearest_mode, dims=dims)
    given = dict(zip(axes, b.fixed(scales or [], "scales"), strict=True))
    factors = [given.get(axis, 1.0) for axis in range(x.rank)]
    require(
        coordinates != "align_corners" or all(f % 1 == 0 for f in factors), "aligned corners at a fraction"
    )
    kept = [size if factor == 1 else None for size, factor in zip(x.dims, factors, strict=True)]
    return b.call(onnx_ops.resize, x, [], factors, mode, coordinates, nearest_mode, dims=kept)


@rule("GridSample")
def _grid_sample(
    b: ProgramBuilder,
    x: Operand,
    grid: Operand,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Operand:
    require(mode in _GRID_MODES, f"the mode {mode}")
    options = _GRID_MODES[mode], _GRID_PADDINGS.index(padding_mode), bool(align_corners)
    return b.call(aten.grid_sampler.default, x, grid, *options, dims=[*x.dims[:2], *grid.dims[1:-1]])
