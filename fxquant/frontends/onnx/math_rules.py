"""Element-wise operators, activation functions and reductions."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from fxquant.frontends.onnx.builder import (
    RULES,
    Dims,
    Function,
    Operand,
    ProgramBuilder,
    broadcast,
    require,
    rule,
)
from fxquant.ir import onnx_ops
from fxquant.ir.ops import aten

_SAME_NAMES = """Abs Neg Sqrt Exp Log Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Tanh Sigmoid Erf
Reciprocal Sign Floor Ceil Round Relu Softplus Mish HardSwish IsNaN"""
_UNARY = {name: name.lower() for name in _SAME_NAMES.split()}
_UNARY |= {"Not": "logical_not", "BitwiseNot": "bitwise_not"}
_BINARY = {
    "And": aten.logical_and.default,
    "Or": aten.logical_or.default,
    "Xor": aten.logical_xor.default,
    "BitwiseAnd": aten.bitwise_and.Tensor,
    "BitwiseOr": aten.bitwise_or.Tensor,
    "BitwiseXor": aten.bitwise_xor.Tensor,
    "Equal": aten.eq.Tensor,
    "Less": aten.lt.Tensor,
    "LessOrEqual": aten.le.Tensor,
    "Greater": aten.gt.Tensor,
    "GreaterOrEqual": aten.ge.Tensor,
    "Max": aten.maximum.default,
    "Min": aten.minimum.default,
}
_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875
ELEMENTWISE = {*_UNARY, *_BINARY, "Add", "Sub", "Mul", "Div", "Pow"}
ELEMENTWISE |= {"Where", "Clip", "Gelu", "LeakyRelu", "Elu"}


def _unary(target: Function, b: ProgramBuilder, x: Operand) -> Operand:
    return b.like(target, x)


def _combine(target: Function, b: ProgramBuilder, *operands: Operand) -> Operand:
    if operands[0].dtype is torch.uint16:  # neither PyTorch nor ONNX Runtime has every kernel for it
        result = _combine(target, b, *(b.to(x, torch.int32) for x in operands))
        return result if result.dtype is torch.bool else b.to(result, torch.uint16)
    return functools.reduce(lambda x, y: b.call(target, x, y, dims=broadcast([x.dims, y.dims])), operands)


RULES.update({name: functools.partial(_unary, getattr(aten, op).default) for name, op in _UNARY.items()})
RULES.update({name: functools.partial(_combine, target) for name, target in _BINARY.items()})


def scalar(x: Operand, beside: Operand) -> Operand | float:
    """A lone constant as a number, which is how traced graphs have it and what patterns look for."""
    is_lone = x.constant is not None and x.constant.numel() == 1 and x.rank <= beside.rank
    return x.samples[0].item() if is_lone else x


def _commuting(target: Function, b: ProgramBuilder, x: Operand, y: Operand) -> Operand:
    x, y = (y, x) if x.constant is not None and y.constant is None else (x, y)
    return b.call(target, x, scalar(y, x))


add, multiply = (functools.partial(_commuting, target) for target in (aten.add.Tensor, aten.mul.Tensor))
RULES.update(Add=add, Mul=multiply)


@rule("Sum")
def total(b: ProgramBuilder, *parts: Operand) -> Operand:
    return functools.reduce(functools.partial(add, b), parts)


RULES["Mean"] = lambda b, *parts: b.call(aten.div.Tensor, total(b, *parts), len(parts))
RULES["Sub"] = lambda b, x, y: b.call(aten.sub.Tensor, x, scalar(y, x))
RULES["Where"] = lambda b, condition, x, y: b.call(aten.where.self, condition, x, y)


@rule("Div")
def _divide(b: ProgramBuilder, x: Operand, y: Operand) -> Operand:
    if not x.dtype.is_floating_point:
        return b.call(aten.div.Tensor_mode, x, y, rounding_mode="trunc")
    return (
        b.like(aten.reciprocal.default, y) if scalar(x, y) == 1 else b.call(aten.div.Tensor, x, scalar(y, x))
    )


@rule("Mod")
def _modulo(b: ProgramBuilder, x: Operand, y: Operand, *, fmod: int = 0) -> Operand:
    return b.call(aten.fmod.Tensor if fmod else aten.remainder.Tensor, x, y)


@rule("Pow")
def _power(b: ProgramBuilder, x: Operand, y: Operand) -> Operand:
    exponent = scalar(y, x)
    target = aten.pow.Tensor_Tensor if exponent is y else aten.pow.Tensor_Scalar
    return b.to(b.call(target, x, exponent), x.dtype)


@rule("IsInf")
def _is_infinite(
    b: ProgramBuilder, x: Operand, *, detect_negative: int = 1, detect_positive: int = 1
) -> Operand:
    require(detect_negative or detect_positive, "neither sign to detect")
    if detect_negative and detect_positive:
        return b.like(aten.isinf.default, x)
    return b.like(aten.eq.Scalar, x, torch.inf if detect_positive else -torch.inf)


@rule("Clip")
def _clip(b: ProgramBuilder, x: Operand, low: Operand | None = None, high: Operand | None = None) -> Operand:
    least, most = (None if bound is None else scalar(bound, bound) for bound in (low, high))
    if not isinstance(least, Operand) and not isinstance(most, Operand):
        if least is not None and most is not None and least <= most and x.dtype.is_floating_point:
            return b.like(aten.hardtanh.default, x, least, most)
        return x if least is None and most is None else b.like(aten.clamp.default, x, least, most)
    x = x if low is None else b.call(aten.maximum.default, x, low)
    return x if high is None else b.call(aten.minimum.default, x, high)


@rule("HardSigmoid")
def _hard_sigmoid(b: ProgramBuilder, x: Operand, *, alpha: float = 0.2, beta: float = 0.5) -> Operand:
    if abs(alpha - 1 / 6) < 1e-7 and beta == 0.5:
        return b.like(aten.hardsigmoid.default, x)
    return b.like(aten.clamp.default, b.like(aten.add.Tensor, b.like(aten.mul.Tensor, x, alpha), beta), 0, 1)


@rule("Swish")
def _swish(b: ProgramBuilder, x: Operand, *, alpha: float = 1.0) -> Operand:
    return multiply(
        b, x, b.like(aten.sigmoid.default, x if alpha == 1 else b.like(aten.mul.Tensor, x, alpha))
    )


@rule("ThresholdedRelu")
def _thresholded(b: ProgramBuilder, x: Operand, *, alpha: float = 1.0) -> Operand:
    return b.like(aten.masked_fill.Scalar, x, b.like(aten.le.Scalar, x, alpha), 0)


@rule("Softsign")
def _softsign(b: ProgramBuilder, x: Operand) -> Operand:
    return b.like(aten.div.Tensor, x, b.like(aten.add.Tensor, b.like(aten.abs.default, x), 1))


RULES["LeakyRelu"] = lambda b, x, alpha=0.01: b.like(aten.leaky_relu.default, x, alpha)
RULES["PRelu"] = lambda b, x, slope: b.like(aten._prelu_kernel.default, x, slope)
RULES["Elu"] = lambda b, x, alpha=1.0: b.like(aten.elu.default, x, alpha)
RULES["Selu"] = lambda b, x, alpha=_SELU_ALPHA, gamma=_SELU_GAMMA: b.like(aten.elu.default, x, alpha, gamma)
RULES["Celu"] = lambda b, x, alpha=1.0: b.like(aten.celu.default, x, alpha)
RULES["Gelu"] = lambda b, x, approximate="none": b.like(aten.gelu.default, x, approximate=approximate)


def _sum(b: ProgramBuilder, x: Operand, axes: list[int], keep: bool, dims: Dims) -> Operand:
    return b.to(b.call(aten.sum.dim_IntList, x, axes, keep, dims=dims), x.dtype)


def _product(b: ProgramBuilder, x: Operand, axes: list[int], keep: bool, dims: Dims) -> Operand:
    result = x
    for axis in sorted(axes, reverse=True):
        result = b.call(aten.prod.dim_int, result, axis, keep)
    return b.to(result, x.dtype)


def _plain(
    target: Function, b: ProgramBuilder, x: Operand, axes: list[int], keep: bool, dims: Dims
) -> Operand:
    return b.call(target, x, axes, keep, dims=dims)


def _greatest(b: ProgramBuilder, x: Operand, axes: list[int], keep: bool, dims: Dims) -> Operand:
    if x.dtype is torch.bool:  # unlike amax, this takes an empty tensor
        return b.to(b.call(aten.sum.dim_IntList, x, axes, keep, dims=dims), torch.bool)
    return b.call(aten.amax.default, x, axes, keep, dims=dims)


def _log_sum_exp(b: ProgramBuilder, x: Operand, axes: list[int], keep: bool, dims: Dims) -> Operand:
    wide = b.to(x, torch.promote_types(x.dtype, torch.float32))  # the sum would overflow float16
    return b.to(b.call(aten.logsumexp.default, wide, axes, keep, dims=dims), x.dtype)


def _reduction(
    reduce: Callable[..., Operand],
    before: Callable[[ProgramBuilder, Operand], Operand] | None = None,
    after: Function | None = None,
) -> Callable[..., Operand]:
    def apply(
        b: ProgramBuilder,
        x: Operand,
        axes: Operand | list[int] | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Operand:
        axes = [axis % x.rank for axis in ([] if axes is None else b.fixed(axes, "axes"))]
        axes = axes or ([] if noop_with_empty_axes else list(range(x.rank)))
        dims = [1 if i in axes else size for i, size in enumerate(x.dims) if keepdims or i not in axes]
        y = x if before is None else before(b, x)
        y = reduce(b, y, axes, bool(keepdims), dims) if axes else y
        return y if after is None else b.to(b.like(after, y), x.dtype)

    return apply


def _square(b: ProgramBuilder, x: Operand) -> Operand:
    return b.like(aten.pow.Tensor_Scalar, x, 2)


RULES.update(
    ReduceSum=_reduction(_sum),
    ReduceProd=_reduction(_product),
    ReduceMean=_reduction(functools.partial(_plain, aten.mean.dim)),
    ReduceMax=_reduction(_greatest),
    ReduceMin=_reduction(functools.partial(_plain, aten.amin.default)),
    ReduceLogSumExp=_reduction(_log_sum_exp),
    ReduceL1=_reduction(_sum, functools.partial(_unary, aten.abs.default)),
    ReduceL2=_reduction(_sum, _square, aten.sqrt.default),
    ReduceSumSquare=_reduction(_sum, _square),
    ReduceLogSum=_reduction(_sum, None, aten.log.default),
)


def _position(
    target: Function,
    b: ProgramBuilder,
    x: Operand,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Operand:
    if not select_last_index:
        return b.call(target, x, axis, bool(keepdims))
    from_end = b.call(target, b.like(aten.flip.default, x, [axis]), axis, bool(keepdims))
    return b.call(
        aten.sub.Tensor, b.like(aten.sub.Tensor, b.from_items([x.dims[axis]], [], torch.int64), 1), from_end
    )


RULES["ArgMax"] = functools.partial(_position, aten.argmax.default)
RULES["ArgMin"] = functools.partial(_position, aten.argmin.default)


@rule("CumSum")
def _cumulative_sum(
    b: ProgramBuilder, x: Operand, axis: Operand, *, exclusive: int = 0, reverse: int = 0
) -> Operand:
    require(not (exclusive or reverse), "the exclusive or the reverse mode")
    return b.to(b.like(aten.cumsum.default, x, b.fixed(axis, "an axis")[0]), x.dtype)


@rule("TopK")
def _top_k(
    b: ProgramBuilder, x: Operand, k: Operand, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Operand]:
    return b.results(onnx_ops.top_k, x, b.numbers(k)[0], axis, bool(largest))
