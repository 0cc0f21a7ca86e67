"""Activation functions, norms, attention and the Hadamard transform."""

from __future__ import annotations

import math

import torch

from fxquant.backends.onnx.aten_math import log1p
from fxquant.backends.onnx.builder import BOOL, FLOAT, INT64, Size, Value
from fxquant.backends.onnx.fusions import precedes_fp8
from fxquant.backends.onnx.translation import RULES, NodeTranslation, rule
from fxquant.ir import ops
from fxquant.ir.dataflow import ATTENTION, SOFTMAXES, value_users
from fxquant.ir.ops import aten
from fxquant.ir.types import sample_shape, samples_of
from fxquant.numerics.hadamard import hadamard_matrix

# Below any real score, yet far from overflowing when one is added to it.
_MASKED = -1e30
_WIDEST_DENSE_HADAMARD = 128
_EXACT_SOFTPLUS = 20  # from here on, softplus(x) is x in float32


@rule(aten.relu.default)
def _relu(call: NodeTranslation, x: Value) -> Value:
    return x.then("Max", 0) if not x.is_float or precedes_fp8(call.node) else x.then("Relu")


RULES[aten.silu.default] = lambda call, x: x * x.then("Sigmoid")
RULES[aten.gelu.default] = lambda call, x, approximate: x.then("Gelu", approximate=approximate)
RULES[aten.leaky_relu.default] = lambda call, x, slope: x.then("LeakyRelu", alpha=float(slope))
RULES[aten.hardsigmoid.default] = lambda call, x: x.then("HardSigmoid", alpha=1 / 6)
RULES[aten._prelu_kernel.default] = lambda call, x, slope: x.then("PRelu", slope)
RULES[aten.celu.default] = lambda call, x, alpha: x.then("Celu", alpha=float(alpha))
RULES[aten.log_softmax.int] = lambda call, x, axis, _: call.cast(x).then("LogSoftmax", axis=axis)
rule(*SOFTMAXES)(lambda call, x, axis, _: call.cast(x).then("Softmax", axis=axis))


@rule(aten.softplus.default)
def _softplus(call: NodeTranslation, x: Value, beta: float, threshold: float) -> Value:
    if beta == 1 and threshold >= _EXACT_SOFTPLUS:
        return x.then("Softplus")
    return (x * beta > threshold).where(x, (x * beta).then("Softplus") / beta)


@rule(aten.sigmoid.default)
def _sigmoid(call: NodeTranslation, x: Value) -> Value:
    """ONNX Runtime's kernel is off by up to 1e-7, which a gate or a quantizer does not notice but a log does."""
    if call.graph.is_plain or all(
        u.target in (aten.mul.Tensor, ops.quantize) for u in value_users(call.node)
    ):
        return call.cast(x).then("Sigmoid")
    return ((-call.cast(x)).then("Exp") + 1).then("Reciprocal")


@rule(aten.log_sigmoid.default)
def _log_sigmoid(call: NodeTranslation, x: Value) -> Value:
    return x.then("Min", 0) - log1p((-abs(x)).then("Exp"))


@rule(aten.elu.default)
def _elu(call: NodeTranslation, x: Value, alpha: float, scale: float, input_scale: float) -> Value | None:
    if input_scale != 1:
        return None
    if scale == 1:
        return x.then("Elu", alpha=float(alpha))
    return x.then("Selu", alpha=float(alpha), gamma=float(scale))


@rule(aten.grid_sampler.default)
def _grid_sample(
    call: NodeTranslation, x: Value, grid: Value, mode: int, padding: int, aligned: bool
) -> Value:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return x.then(
        "GridSample", grid, mode=modes[mode], padding_mode=paddings[padding], align_corners=int(aligned)
    )


@rule(aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec)
def _nearest(
    call: NodeTranslation, x: Value, sizes: list[Size] | None, factors: list[float] | None
) -> Value | None:
    """Resize divides by the ratio where PyTorch multiplies by its inverse, and so picks other pixels at some sizes."""
    pairs = zip(samples_of(call.node), samples_of(call.source), strict=True)
    if not sizes or all(
        new % old == 0 for y, z in pairs for new, old in zip(y.shape[2:], z.shape[2:], strict=True)
    ):
        return _resize(x, sizes, factors, "nearest", "asymmetric")
    for axis, size in enumerate(sizes, 2):
        length = x.size(axis)
        places = call.graph.range(size).to(FLOAT) * (length.to(FLOAT) / call.cast(size, FLOAT))
        x = x.then("Gather", places.then("Floor").to(INT64).then("Min", length - 1), axis=axis)
    return x


@rule(aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_bicubic2d.vec)
def _interpolate(
    call: NodeTranslation,
    x: Value,
    sizes: list[Size] | None,
    aligns_corners: bool,
    factors: list[float] | None,
) -> Value | None:
    mode = "cubic" if call.node.target is aten.upsample_bicubic2d.vec else "linear"
    return _resize(x, sizes, factors, mode, "align_corners" if aligns_corners else "half_pixel")


def _resize(
    x: Value, sizes: list[Size] | None, factors: list[float] | None, mode: str, places: str
) -> Value | None:
    """A factor that is no whole number may round to another size there."""
    if x.dtype != FLOAT or not (
        sizes or all(isinstance(f, int | float) and f % 1 == 0 for f in factors or ())
    ):
        return None
    target = (
        (None, [x.sizes(0, 2), *sizes]) if sizes else (x.graph.constant([1, 1, *(factors or ())], FLOAT),)
    )
    rounding = "floor" if mode == "nearest" else None
    return x.then(
        "Resize", None, *target, mode=mode, coordinate_transformation_mode=places, nearest_mode=rounding
    )


@rule(aten.group_norm.default)
def _group_norm(
    call: NodeTranslation,
    x: Value,
    groups: int,
    weight: Value | None,
    bias: Value | None,
    eps: float,
    *_: object,
) -> Value:
    """As an instance norm, for which every runtime has a kernel."""
    if 0 in x.shape:
        return x
    if x.rank > 2 and groups == x.shape[1] and weight and bias:
        return x.then("InstanceNormalization", weight, bias, epsilon=float(eps))
    ones, zeros = (call.graph.constant([fill] * groups, x.dtype) for fill in (1, 0))
    y = x.then("Reshape", [0, groups, -1]).then("InstanceNormalization", ones, zeros, epsilon=float(eps))
    y, shape = y.reshape(x.sizes()), [-1, *[1] * (x.rank - 2)]
    y = y if weight is None else y * weight.reshape(*shape)
    return y if bias is None else y + bias.reshape(*shape)


@rule(aten.layer_norm.default)
def _layer_norm(
    call: NodeTranslation,
    x: Value,
    shape: list[Size],
    weight: Value | None,
    bias: Value | None,
    eps: float,
    *_: object,
) -> Value:
    weight = call.cast(1).then("Expand", shape) if weight is None else weight
    return x.then("LayerNormalization", weight, bias, axis=-len(shape), epsilon=float(eps))


@rule(aten.rms_norm.default)
def _rms_norm(
    call: NodeTranslation, x: Value, shape: list[Size], weight: Value | None, eps: float | None
) -> Value:
    if eps is None:
        eps = torch.finfo(torch.float32 if x.dtype == FLOAT else torch.float64).eps
    mean_square = x.then("Pow", 2).then("ReduceMean", list(range(-len(shape), 0)))
    normed = x / (mean_square + eps).then("Sqrt")
    return normed if weight is None else normed * weight


@rule(aten.batch_norm.default)
def _batch_norm(
    call: NodeTranslation,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    *_: object,
) -> Value:
    if 0 in x.shape:
        return x
    if call["training"]:
        others = [0, *range(2, x.rank)]
        mean = x.then("ReduceMean", others)
        variance = ((x - mean) * (x - mean)).then("ReduceMean", others, keepdims=0)
        mean = mean.reshape(-1)
    assert mean is not None
    weight = call.cast(1).then("Expand", mean.sizes()) if weight is None else weight
    bias = call.cast(0).then("Expand", mean.sizes()) if bias is None else bias
    return x.then("BatchNormalization", weight, bias, mean, variance, epsilon=float(call["eps"]))


@rule(ATTENTION)
def _attention(
    call: NodeTranslation, query: Value, key: Value, value: Value, mask: Value | None, *_: object
) -> Value | None:
    rank, graph, scale = key.rank, call.graph, call["scale"]
    if call["dropout_p"]:
        return None
    if scale is None:
        scale = (
            1 / call.cast(query.size(-1)).then("Sqrt") if query.shape[-1] is None else query.shape[-1] ** -0.5
        )
    if call["enable_gqa"]:
        heads = graph.range(query.size(-3))
        key, value = (
            part.then("Gather", heads * part.size(-3) / query.size(-3), axis=-3) for part in (key, value)
        )
    if call["is_causal"]:
        mask = graph.range(key.size(-2)) <= graph.range(query.size(-2)).reshape(-1, 1)
    scores = (query @ key.swap(-2, -1, rank)) * call.cast(scale)
    if mask is None:
        return scores.then("Softmax", axis=-1) @ value
    if mask.dtype == BOOL:
        seen, added = mask, call.cast(mask.where(0.0, _MASKED))
    else:
        seen, added = mask > -math.inf, mask.then("Max", _MASKED)
    # As in PyTorch, a query that may see nothing gives zeros, where a plain softmax would give NaN.
    sees_any = call.cast(seen).then("ReduceMax", [-1])
    return ((scores + added).then("Softmax", axis=-1) @ value) * sees_any


@rule(ops.kronecker)
def _kronecker(call: NodeTranslation, x: Value, left: Value, right: Value) -> Value:
    rows, columns = (sample_shape(factor)[0] for factor in call.node.args[1:])
    return (left @ (x.reshape(-1, columns) @ right).reshape(-1, rows, columns)).reshape(x.sizes())


@rule(ops.hadamard)
def _hadamard(call: NodeTranslation, x: Value, block: int) -> Value:
    """A wide transform is the Kronecker product of two small ones, which are all that the file holds."""
    inner = block if block <= _WIDEST_DENSE_HADAMARD else min(block & -block, 64)
    y = x.reshape(-1, inner) @ call.graph.constant(hadamard_matrix(inner), x.dtype)
    if inner < block:
        y = call.graph.constant(hadamard_matrix(block // inner), x.dtype) @ y.reshape(
            -1, block // inner, inner
        )
    return y.reshape(x.sizes())
