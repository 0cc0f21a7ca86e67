"""Makes the operators between layers native too: norms, elementwise arithmetic, pooling and views.

Most are taken only downstream of a native node, where they keep a partition from being cut.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import fx
from torch.fx.node import Argument

from fxquant.analysis.casts import holds_floats, uncast
from fxquant.analysis.rows import find_norm, row_vector
from fxquant.backends.cpu.layers import dense_indices
from fxquant.backends.cpu.nodes import Evaluate, coding_of, make_native, operator_of, pair
from fxquant.compat import torch_api
from fxquant.config.dtypes import Dtype
from fxquant.ir import ops
from fxquant.ir.layers import bias_of, weight_of
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument
from fxquant.ir.types import axis_sizes, dtype_of, infer_node, is_tensor, rank_of, samples_of, shape_of
from fxquant.kernels.elementwise import ELEMENT_TYPES, Concatenate, Curve, Map, Repeat, copy
from fxquant.kernels.experts import Reduce
from fxquant.kernels.image import Pool, Window
from fxquant.kernels.layout import C
from fxquant.kernels.linear import Epilogue, FloatLinear, Gather, Normalize
from fxquant.kernels.plan import Buffer, Operator, PlanBuilder, View
from fxquant.kernels.rounding import Coding
from fxquant.numerics.grid import Grid

# An operator and its arguments, or None to leave the node to PyTorch.
Choice = tuple[Operator, *tuple[Argument, ...]] | None

_VIEWS = (
    *(aten.transpose.int, aten.permute.default, aten.t.default, aten.expand.default, aten.movedim.int),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unflatten.int),
    *(aten.slice.Tensor, aten.select.int, aten.narrow.default, aten.unbind.int),
    *(aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default),
)
_RESHAPES = (aten.reshape.default, aten.flatten.using_ints)
_ANY_BUFFER = Buffer(0)
_ON_NUMBERS = (operator.getitem, operator.add, operator.sub, operator.mul, operator.floordiv)
# Routers and gates are this narrow. PyTorch multiplies a wider float layer faster, which pays for a cut.
_MOST_FLOAT_COLUMNS = 512
_BYTES = {torch.uint8: Dtype.uint8, torch.int8: Dtype.int8}
_CURVES = {
    aten.relu.default: Curve(C.CURVE_CLAMP, 0),
    aten.relu6.default: Curve(C.CURVE_CLAMP, 0, 6),
    aten.silu.default: Curve(C.CURVE_SILU),
    aten.sigmoid.default: Curve(C.CURVE_SIGMOID),
}


@dataclass(frozen=True)
class Relabel:
    """A view operator of PyTorch, by name. It costs no step, unless it is a reshape that has to copy."""

    name: str

    def plan(self, builder: PlanBuilder, x: View, *arguments: object) -> object:
        settings = tuple(tuple(item) if isinstance(item, list) else item for item in arguments)
        found = _relabelled(self.name, x._replace(buffer=_ANY_BUFFER), settings)
        if found is None:
            return self.plan(builder, copy(builder, x), *arguments)
        if isinstance(found, View):
            return found._replace(buffer=x.buffer)
        return [part._replace(buffer=x.buffer) for part in found]


@functools.lru_cache(maxsize=256)  # a model's blocks repeat the same few views
def _relabelled(name: str, x: View, arguments: tuple[object, ...]) -> View | list[View] | None:
    """None for a reshape that has to copy."""
    packet, overload = name.split(".")
    target = getattr(getattr(aten, packet), overload)
    if target not in _RESHAPES:
        return x.through(lambda tensor: target(tensor, *arguments))
    shape = x.through(lambda tensor: target(tensor, *arguments)).shape
    try:
        return x.through(lambda tensor: tensor.view(shape))
    except RuntimeError:
        return None


def _size(x: View, axis: int) -> int:
    return x.shape[axis]


def select(program: Program) -> None:
    signature = program.signature
    growing = set(map(signature.probed, ("past", *signature.derived))) if signature.states else set()
    for node in program.calls(*_ANYWHERE, *_DOWNSTREAM):
        is_downstream = any(operator_of(uncast(source)) for source in node.all_input_nodes)
        choose = _ANYWHERE.get(node.target) or (_DOWNSTREAM[node.target] if is_downstream else None)
        # A size that grows with the cache would need a new plan for every token.
        parts = [user for user in node.users if user.target is operator.getitem]
        tensors = filter(is_tensor, [node, *node.all_input_nodes, *parts])
        if choose is None or any(
            axis_sizes(x, axis) in growing for x in tensors for axis in range(rank_of(x))
        ):
            continue
        if (choice := choose(program, node)) is not None:
            make_native(node, *choice)
    program.prune()


def _view(program: Program, node: fx.Node) -> Choice:
    # No step copies a router's indices, which a reshape might have to.
    is_plain = (
        not node.kwargs and operator_of(uncast(node.args[0])) and dtype_of(node.args[0]) in ELEMENT_TYPES
    )
    return (Relabel(node.target.__name__), *node.args) if is_plain else None  # type: ignore[union-attr]


def _on_numbers(program: Program, node: fx.Node) -> Choice:
    picks = node.target is operator.getitem and isinstance(operator_of(node.args[0]), Relabel)
    return (Evaluate(node.target), *node.args) if picks or type(samples_of(node)[0]) is int else None  # type: ignore[arg-type]


def _byte_coding(node: Argument) -> Coding | None:
    """Codes that an operator takes as plain integers."""
    return Coding(Grid(_BYTES[dtype_of(node)]), 1.0, 0.0) if dtype_of(node) in _BYTES else None


def _curve(program: Program, node: fx.Node) -> Choice:
    x = node.args[0]
    if node.target in _CURVES:
        curve = _CURVES[node.target]
    elif node.target is aten.softplus.default:
        if (argument(node, "beta"), argument(node, "threshold")) != (1, 20):
            return None
        curve = Curve(C.CURVE_SOFTPLUS)
    elif node.target is aten.gelu.default:
        curve = Curve(C.CURVE_GELU_TANH if argument(node, "approximate") == "tanh" else C.CURVE_GELU)
    else:
        names = torch_api.parameter_names(node.target)[1:]
        low, high = [*(argument(node, name) for name in names), None][:2]
        if isinstance(low, fx.Node) or isinstance(high, fx.Node):
            return None
        curve = Curve(C.CURVE_CLAMP, -math.inf if low is None else low, math.inf if high is None else high)
    if holds_floats(x):
        return Map(curve=curve), x
    coding = _byte_coding(x) if dtype_of(x) is dtype_of(node) else None
    return (Map(curve=curve, left_coding=coding, output_coding=coding), x) if coding else None


def _arithmetic(program: Program, node: fx.Node) -> Choice:
    left, right = node.args[:2]
    if not (holds_floats(node) and holds_floats(left)) or node.kwargs or len(node.args) > 2:
        return None
    if isinstance(right, (int, float)):
        if node.target is aten.div.Tensor:
            return (Map(multiplier=1 / right), left) if right else None
        sign = -1 if node.target is aten.sub.Tensor else 1
        return Map(multiplier=right) if node.target is aten.mul.Tensor else Map(addend=sign * right), left
    if is_tensor(right) and dtype_of(right) in (torch.int64, torch.bool) and program.signature.is_causal_lm:
        right = _mask_as_floats(program, node, right)
    if not holds_floats(right):
        return None
    if node.target is aten.div.Tensor:
        return Map(combine=C.COMBINE_DIV), left, right
    if node.target is aten.sub.Tensor:
        return Map(multiplier=-1, combine=C.COMBINE_ADD), right, left
    is_product = node.target is aten.mul.Tensor
    for x, other in ((left, right), (right, left)):
        if (vector := row_vector(program, node, x, other)) is not None:
            return Normalize(weight=vector) if is_product else Normalize(bias=vector), x
    return Map(combine=C.COMBINE_MUL if is_product else C.COMBINE_ADD), left, right


def _mask_as_floats(program: Program, node: fx.Node, mask: Argument) -> fx.Node:
    """Every layer of a hybrid multiplies by the one padding mask, so they share its cast too."""
    assert isinstance(mask, fx.Node)
    for user in mask.users:
        if user.target is aten.to.dtype and user.args[1:] == (dtype_of(node),) and user < node:
            return user
    return infer_node(program, program.insert_before(node, aten.to.dtype, mask, dtype_of(node)))


def _float_linear(program: Program, node: fx.Node) -> Choice:
    weight, bias = (program.constant(uncast(x)) for x in (weight_of(node), bias_of(node)))
    if weight is None or weight.dim() != 2 or not (holds_floats(node) and program.signature.is_causal_lm):
        return None
    fits = bias_of(node) is None or (bias is not None and bias.shape == weight.shape[:1])
    if not (fits and weight.numel() and len(weight) <= _MOST_FLOAT_COLUMNS):
        return None
    return FloatLinear(weight, Epilogue(bias)), node.args[0]


def _reduction(program: Program, node: fx.Node) -> Choice:
    """Over a router's scores, or other rows of a fixed width."""
    x, is_sum = node.args[0], node.target is aten.sum.dim_IntList
    axes = list(argument(node, "dim") or ()) if is_sum else [argument(node, "dim")]
    if not (holds_floats(x) and holds_floats(node) and 0 < rank_of(x) == rank_of(node) and shape_of(x)[-1]):
        return None
    is_fit = axes in ([-1], [rank_of(x) - 1]) and program.signature.is_causal_lm
    return (Reduce(C.REDUCE_SUM if is_sum else C.REDUCE_SOFTMAX), x) if is_fit else None


def _repeat(program: Program, node: fx.Node) -> Choice:
    count, axis = argument(node, "repeats"), argument(node, "dim")
    is_fixed = isinstance(count, int) and count > 0 and axis is not None and rank_of(node.args[0])
    return (Repeat(count, axis), node.args[0]) if is_fixed and holds_floats(node) else None


def _scaling(program: Program, node: fx.Node) -> Choice:
    """A smoothing scale is worth taking even on a graph's input, as it fuses into the layer after it."""
    choice = _arithmetic(program, node)
    is_downstream = any(operator_of(uncast(source)) for source in node.all_input_nodes)
    feeds_layers = choice and isinstance(choice[0], Normalize) and all(map(operator_of, node.users))
    return choice if is_downstream or feeds_layers else None


def _norm(program: Program, node: fx.Node) -> Choice:
    if (norm := find_norm(program, node)) is None:
        return None
    return Normalize(
        C.NORM_RMS if norm.is_rms else C.NORM_LAYER, norm.epsilon, norm.weight, norm.bias
    ), node.args[0]


def _hadamard(program: Program, node: fx.Node) -> Choice:
    block = argument(node, "block")
    return (
        (Normalize(hadamard=block), node.args[0]) if holds_floats(node) and not block & (block - 1) else None
    )


def _kronecker(program: Program, node: fx.Node) -> Choice:
    left, right = (program.constant(uncast(x)) for x in node.args[1:])
    if left is None or right is None or len(left) > C.MOST_LEFT or len(right) > C.MOST_RIGHT:
        return None
    return (Normalize(factors=(left, right)), node.args[0]) if holds_floats(node) else None


def _quantize(program: Program, node: fx.Node) -> Choice:
    coding = coding_of(program, node) if holds_floats(node.args[0]) else None
    return (Map(output_coding=coding), node.args[0]) if coding else None


def _dequantize(program: Program, node: fx.Node) -> Choice:
    coding = coding_of(program, node) if holds_floats(node) else None
    return (Map(left_coding=coding), node.args[0]) if coding else None


def _concatenate(program: Program, node: fx.Node) -> Choice:
    parts: list[fx.Node] = argument(node, "tensors")
    fits = all(holds_floats(part) and rank_of(part) == rank_of(node) for part in parts)
    return (Concatenate(argument(node, "dim")), *tuple(parts)) if fits else None


def _gather(program: Program, node: fx.Node) -> Choice:
    x, picks = node.args[0], argument(node, "indices")
    if not holds_floats(x) or rank_of(x) not in (2, 3) or list(picks[:-1]) != [None] * (rank_of(x) - 2):
        return None
    is_index = is_tensor(picks[-1]) and dtype_of(picks[-1]) in (torch.int64, torch.int32)
    return (Gather(wrap=True), x, dense_indices(program, node, picks[-1])) if is_index else None


def _window(node: fx.Node) -> Window | None:
    is_max = node.target is aten.max_pool2d.default
    kernel, padding = pair(argument(node, "kernel_size")), pair(argument(node, "padding"))
    geometry = (kernel, pair(argument(node, "stride") or kernel), padding)
    if not all(isinstance(size, int) for sizes in geometry for size in sizes):
        return None
    if is_max:
        return Window(*geometry, pair(argument(node, "dilation")), bool(argument(node, "ceil_mode")))
    if argument(node, "ceil_mode"):
        return None
    counts_padding = argument(node, "count_include_pad") or padding == (0, 0)
    return Window(*geometry) if counts_padding and argument(node, "divisor_override") is None else None


def _pool(program: Program, node: fx.Node) -> Choice:
    x = node.args[0]
    if rank_of(x) != 4 or rank_of(node) != 4:
        return None
    if node.target in (aten.adaptive_avg_pool2d.default, aten.mean.dim):
        if node.target is aten.mean.dim:
            is_global = sorted(axis % 4 for axis in argument(node, "dim") or ()) == [2, 3] and not node.kwargs
        else:
            is_global = pair(argument(node, "output_size")) == (1, 1)
        return (Pool(C.POOL_MEAN, None), x) if is_global and holds_floats(x) else None
    window, is_max = _window(node), node.target is aten.max_pool2d.default
    coding = _byte_coding(x) if is_max else None
    if window is None or not (holds_floats(x) or coding):
        return None
    return Pool(
        C.POOL_MAX if is_max else C.POOL_MEAN, window, None, coding, Epilogue(output_coding=coding)
    ), x


Chooser = Callable[[Program, fx.Node], Choice]
_ANYWHERE: dict[object, Chooser] = {
    aten.rms_norm.default: _norm,
    aten.layer_norm.default: _norm,
    aten.mul.Tensor: _scaling,
    ops.hadamard: _hadamard,
    ops.kronecker: _kronecker,
    ops.quantize: _quantize,
    ops.dequantize: _dequantize,
}
_DOWNSTREAM: dict[object, Chooser] = {
    **dict.fromkeys((*_VIEWS, *_RESHAPES), _view),
    **dict.fromkeys(_ON_NUMBERS, _on_numbers),
    **dict.fromkeys((*_CURVES, aten.gelu.default, aten.hardtanh.default), _curve),
    **dict.fromkeys((aten.clamp.default, aten.clamp_min.default, aten.softplus.default), _curve),
    **dict.fromkeys((aten.add.Tensor, aten.sub.Tensor, aten.div.Tensor), _arithmetic),
    **dict.fromkeys((aten.max_pool2d.default, aten.avg_pool2d.default), _pool),
    **dict.fromkeys((aten.adaptive_avg_pool2d.default, aten.mean.dim), _pool),
    aten.neg.default: lambda _, node: (Map(multiplier=-1), node.args[0]) if holds_floats(node) else None,
    aten.sym_size.int: lambda _, node: (Evaluate(_size), node.args[0], node.args[1]),
    **dict.fromkeys((aten.softmax.int, aten.sum.dim_IntList), _reduction),
    aten.linear.default: _float_linear,
    aten.repeat_interleave.self_int: _repeat,
    aten.cat.default: _concatenate,
    aten.index.Tensor: _gather,
}
