"""Gives each computation one form, so that later passes need to know only that one."""

from __future__ import annotations

import dataclasses
import math
import operator

import torch
from torch import fx
from torch.fx.node import Argument, Target

from fxquant.analysis.layers import is_recurrences_own
from fxquant.compat import torch_api
from fxquant.ir import ops
from fxquant.ir.dataflow import MATMULS, reach, value_users
from fxquant.ir.interpreter import Interpreter
from fxquant.ir.layers import LAYER_OPS
from fxquant.ir.ops import aten
from fxquant.ir.pattern import Const, Op, Rule, match, rewrite
from fxquant.ir.program import Origin, Program, argument
from fxquant.ir.runner import Context, Pass
from fxquant.ir.types import (
    dtype_of,
    infer_node,
    is_float,
    is_tensor,
    rank_of,
    same_type,
    sample_shape,
    samples_of,
    shape_of,
)

_IDENTITIES = (aten.alias.default, aten.detach.default, aten.lift_fresh_copy.default)
_COPIES = (aten.clone.default, aten.contiguous.default)
_DROPOUTS = (
    aten.dropout.default,
    aten.alpha_dropout.default,
    aten.feature_dropout.default,
    aten.feature_alpha_dropout.default,
)
# What these give, or whether they run, depends on their input's strides.
_STRIDE_READERS = (
    aten.as_strided.default,
    aten.as_strided_copy.default,
    aten.as_strided_scatter.default,
    aten.sym_stride.int,
    aten.view.dtype,
    aten.view_as_complex.default,
)
_CASTS = (aten.to.device, aten.to.dtype_layout, aten.to.other, aten.type_as.default, aten._to_copy.default)
# These do nothing when their result has their input's type at every size.
_IDENTITIES_IF_SAME_TYPE = (aten.to.dtype, aten.reshape.default, aten.expand.default)
_TRANSPOSES = (
    aten.t.default,
    aten.numpy_T.default,
    aten.mT.default,
    aten.transpose.int,
    aten.permute.default,
)
_GATHERS = (aten.index.Tensor, aten.index_select.default, aten.select.int)
_MUL, _ADD, _POW = aten.mul.Tensor, aten.add.Tensor, aten.pow.Tensor_Scalar


class Canonicalize(Pass):
    """Its rules, in order:

    - Identities, copies, idle dropout and idle casts go, and views become reshapes.
    - RMS norm, GELU and SiLU become one operator each, with the norm's weight apart.
    - A product with a constant matrix becomes a linear layer, and one with a stack of them a layer of experts.
    - Equal calls are merged, and calls on constants are folded.
    - A linear layer absorbs the bias that follows it, and the reshapes around it.
    """

    name = "canonicalize"
    preserves_outputs = True

    def run(self, program: Program, context: Context) -> None:
        before = len(program.graph.nodes)
        rewrite(program, _CLEAN_UP)
        rewrite(program, [*_CLEAN_UP, *_FUSIONS, *_linear_rules()])
        _mark_gathered_experts(program)
        rewrite(program, _CLEAN_UP)
        _merge_duplicates(program)
        _fold_constants(program, keeps_architecture=not context.config.runs_online_ops)
        rewrite(program, _AFTER_FOLDING)
        self.record(program, "changed", "the graph", f"{before} nodes became {len(program.graph.nodes)}")


def _is_constant(node: object) -> bool:
    pending, seen = [node], set()
    while pending:  # no recursion: a graph may be thousands of nodes deep
        node = pending.pop()
        if not isinstance(node, fx.Node) or not (node.op == "get_attr" or _passes_constants(node)):
            return False
        if node not in seen:
            seen.add(node)
            pending += reversed(node.all_input_nodes)
    return True


def _passes_constants(node: fx.Node) -> bool:
    is_layer = node.target is ops.dequantize_weight or node.target in LAYER_OPS
    return node.op == "call_function" and bool(node.all_input_nodes) and not is_layer and not _is_random(node)


def _is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _swaps_last_axes(node: object) -> bool:
    if not (isinstance(node, fx.Node) and node.target in _TRANSPOSES) or (rank := rank_of(node)) < 2:
        return False
    if node.target is aten.transpose.int:
        return {argument(node, name) % rank for name in ("dim0", "dim1")} == {rank - 2, rank - 1}
    if node.target is aten.permute.default:
        return [axis % rank for axis in argument(node, "dims")] == [*range(rank - 2), rank - 1, rank - 2]
    return rank == 2 or node.target is aten.mT.default


def _transposed(program: Program, place: fx.Node, weight: fx.Node) -> fx.Node:
    if _swaps_last_axes(weight):
        return weight.all_input_nodes[0]
    return program.insert_before(place, aten.transpose.int, weight, -2, -1)


def _is_view(node: fx.Node) -> bool:
    return node.target in (operator.getitem, *_DROPOUTS) or torch_api.returns_view(node.target)


def _has_strides_read(node: fx.Node) -> bool:
    """Whether an operator reads the node's memory, directly or through views."""
    readers = reach([node], lambda x: x.users, lambda x: x.target in _COPIES or not _is_view(x))
    return any(reader.target in _STRIDE_READERS for reader in readers)


def _plain_view_as(program: Program, node: fx.Node, x: fx.Node, other: fx.Node) -> fx.Node:
    shape = [
        program.insert_before(node, aten.sym_size.int, other, axis) if size is None else size
        for axis, size in enumerate(shape_of(other))
    ]
    return program.insert_before(node, aten.reshape.default, x, shape)


def _whole_slice(program: Program, node: fx.Node, x: fx.Node) -> fx.Node | None:
    start, end, step = (argument(node, name) for name in ("start", "end", "step"))
    return x if start in (0, None) and step == 1 and (end is None or end == 2**63 - 1) else None


def _without_empty_parts(program: Program, node: fx.Node, parts: list[fx.Node]) -> fx.Node | None:
    kept = [part for part in parts if shape_of(part) != (0,)]
    if len(kept) == 1 and same_type(kept[0], node):
        return kept[0]
    is_shorter = 0 < len(kept) < len(parts) and all(dtype_of(part) is dtype_of(node) for part in kept)
    return program.insert_before(node, aten.cat.default, kept, argument(node, "dim")) if is_shorter else None


def _plain_batch_norm(program: Program, node: fx.Node, norm: fx.Node) -> fx.Node:
    *tensors, momentum, eps = norm.args
    return program.insert_before(norm, aten.batch_norm.default, *tensors, False, momentum, eps, False)


def _plain_convolution(program: Program, node: fx.Node) -> fx.Node:
    x, weight, bias, stride, padding, dilation, transposed, output_padding, groups = node.args[:9]
    spatial = rank_of(weight) - 2
    if not transposed:
        target = getattr(aten, f"conv{spatial}d").default
        return program.insert_before(node, target, x, weight, bias, stride, padding, dilation, groups)
    target = getattr(getattr(aten, f"conv_transpose{spatial}d"), "default" if spatial == 1 else "input")
    return program.insert_before(
        node, target, x, weight, bias, stride, padding, output_padding, groups, dilation
    )


def _product_with_vector(program: Program, node: fx.Node, x: fx.Node, weight: fx.Node) -> fx.Node | None:
    """With no axis of outputs, it is no layer."""
    if rank_of(weight) != 1:
        return None
    product, bias = program.insert_before(node, aten.matmul.default, x, weight), argument(node, "bias")
    return product if bias is None else program.insert_before(node, _ADD, product, bias)


_CLEAN_UP: list[Rule] = [
    (Op(aten.linear.default, "x", "weight"), _product_with_vector),
    (Op(_IDENTITIES, "x"), lambda p, node, x: x),
    (Op(_COPIES, "x"), lambda p, node, x: None if _has_strides_read(node) else x),
    (Op(_DROPOUTS, "x"), lambda p, node, x: None if argument(node, "train") and argument(node, "p") else x),
    (Op(_CASTS, "x"), lambda p, node, x: p.insert_before(node, aten.to.dtype, x, dtype_of(node))),
    # A view depends on strides, which rewrites and kernels are free to change.
    (
        Op((aten.view.default, aten._unsafe_view.default), "x", "shape"),
        lambda p, node, x, shape: p.insert_before(node, aten.reshape.default, x, shape),
    ),
    (Op(aten.view_as.default, "x", "other"), _plain_view_as),
    (Op(_IDENTITIES_IF_SAME_TYPE, "x"), lambda p, node, x: x if same_type(x, node) else None),
    (Op((_MUL, aten.div.Tensor), "x", 1), lambda p, node, x: x if same_type(x, node) else None),
    (
        Op(aten.reshape.default, Op(aten.reshape.default, "x"), "shape"),
        lambda p, node, x, shape: p.insert_before(node, aten.reshape.default, x, shape),
    ),
    (Op(aten.slice.Tensor, "x"), _whole_slice),
    (
        Op(aten.unsqueeze.default, Op(aten.squeeze.dim, "x")),
        lambda p, node, x: x if same_type(x, node) else None,
    ),
    (Op(aten.cat.default, "parts"), _without_empty_parts),
    (
        Op(operator.getitem, Op(aten.tensor_split.indices, "x"), 0),
        lambda p, node, x: x if same_type(x, node) else None,
    ),
    (
        Op(operator.getitem, Op(aten._native_batch_norm_legit_no_training.default, name="norm"), 0),
        _plain_batch_norm,
    ),
    (Op((aten.convolution.default, aten._convolution.default)), _plain_convolution),
    (
        Op(_TRANSPOSES, Op(_TRANSPOSES, "x", name="inner")),
        lambda p, node, x, inner: x if _swaps_last_axes(node) and _swaps_last_axes(inner) else None,
    ),
]


def _rms_norm(
    program: Program, node: fx.Node, x: Argument, squared: fx.Node, axes: list[int] | None, eps: Argument
) -> fx.Node | None:
    is_same = x is squared or (squared.target is aten.to.dtype and squared.args[0] is x)
    width = shape_of(squared)[-1]
    over_last = [axis % rank_of(squared) for axis in axes or ()] == [rank_of(squared) - 1]
    if not (is_same and over_last and width and isinstance(eps, (int, float)) and same_type(squared, node)):
        return None
    return program.insert_before(node, aten.rms_norm.default, squared, [width], None, float(eps))


def _separate_norm_weight(
    program: Program, node: fx.Node, x: fx.Node, shape: Argument, weight: fx.Node | None
) -> fx.Node | None:
    if weight is None or dtype_of(weight) is not dtype_of(x):
        return None
    norm = program.insert_before(node, aten.rms_norm.default, x, shape, None, argument(node, "eps"))
    return program.insert_before(node, _MUL, norm, weight)


def _tanh_gelu(program: Program, node: fx.Node, x: fx.Node, factor: Argument) -> fx.Node | None:
    is_gelu = isinstance(factor, float) and math.isclose(factor, math.sqrt(2 / math.pi), rel_tol=1e-6)
    return program.insert_before(node, aten.gelu.default, x, approximate="tanh") if is_gelu else None


_MEAN_SQUARE = Op(_ADD, Op(aten.mean.dim, Op(_POW, "squared", 2), "axes", True), "eps")
_GELU_CUBIC = Op(_ADD, "x", Op(_MUL, Op(_POW, "x", 3), 0.044715))
_FUSIONS: list[Rule] = [
    (Op(_MUL, "x", Op(aten.rsqrt.default, _MEAN_SQUARE), commutes=True), _rms_norm),
    (Op(_MUL, "x", Op(_POW, _MEAN_SQUARE, -0.5), commutes=True), _rms_norm),
    (Op(aten.div.Tensor, "x", Op(aten.sqrt.default, _MEAN_SQUARE)), _rms_norm),
    (Op(aten.rms_norm.default, "x", "shape", "weight"), _separate_norm_weight),
    (
        Op(_MUL, Op(_MUL, "x", 0.5), Op(_ADD, Op(aten.tanh.default, Op(_MUL, _GELU_CUBIC, "factor")), 1)),
        _tanh_gelu,
    ),
    (
        Op(_MUL, "x", Op(aten.sigmoid.default, "x"), commutes=True),
        lambda p, n, x: p.insert_before(n, aten.silu.default, x),
    ),
]


def _from_matmul(program: Program, node: fx.Node, x: fx.Node, weight: fx.Node) -> fx.Node | None:
    if _is_constant(x) and not _is_constant(weight) and rank_of(x) == 2 and rank_of(weight) >= 2:
        product = program.insert_before(node, aten.linear.default, _transposed(program, node, weight), x)
        return program.insert_before(node, aten.transpose.int, product, -2, -1)
    if not _is_constant(weight) or _is_constant(x) or not is_float(weight) or rank_of(weight) not in (2, 3):
        return None
    target = aten.linear.default if rank_of(weight) == 2 else ops.expert_linear
    return program.insert_before(node, target, x, _transposed(program, node, weight))


def _from_addmm(
    program: Program, node: fx.Node, bias: fx.Node, x: fx.Node, weight: fx.Node
) -> fx.Node | None:
    beta, alpha = argument(node, "beta"), argument(node, "alpha")
    product = _from_matmul(program, node, x, weight)
    if product is None:
        return None
    product = product if alpha == 1 else program.insert_before(node, _MUL, product, alpha)
    bias = bias if beta == 1 else program.insert_before(node, _MUL, bias, beta)
    return program.insert_before(node, _ADD, product, bias) if beta else product


def _from_einsum(program: Program, node: fx.Node, equation: str, operands: list[fx.Node]) -> fx.Node | None:
    if len(operands) != 2 or "->" not in equation or sum(map(_is_constant, operands)) != 1:
        return None
    terms, result = equation.replace(" ", "").split("->")
    pairs = sorted(zip(terms.split(","), operands, strict=True), key=lambda pair: _is_constant(pair[1]))
    (letters, x), (weight_letters, weight) = pairs
    summed, kept = letters[-1], result[-1:]
    experts = weight_letters[:-2]
    is_product = result == letters[:-1] + kept and kept not in letters and summed not in result
    if not is_product or (experts and not (len(letters) == 3 and experts == letters[0])):
        return None
    if weight_letters[-2:] == kept + summed:
        weight = _transposed(program, node, weight)
    elif weight_letters[-2:] != summed + kept:
        return None
    return _from_matmul(program, node, x, infer_node(program, weight))


def _from_grouped(
    program: Program, node: fx.Node, x: fx.Node, weight: fx.Node, ends: Argument
) -> fx.Node | None:
    has_options = any(item is not None for item in (*node.args[3:], *node.kwargs.values()))
    if has_options or not _is_constant(weight) or rank_of(weight) != 3 or rank_of(x) != 2:
        return None
    return program.insert_before(node, ops.expert_linear, x, _transposed(program, node, weight), ends)


def _linear_rules() -> list[Rule]:
    grouped = [aten._grouped_mm.default]
    if hasattr(torch.ops.transformers, "grouped_mm_fallback"):  # registered when an expert model is imported
        grouped.append(torch.ops.transformers.grouped_mm_fallback.default)
    return [
        (Op(MATMULS, "x", "weight"), _from_matmul),
        (Op((aten.addmm.default, aten.baddbmm.default), "bias", "x", "weight"), _from_addmm),
        (Op(aten.einsum.default, "equation", "operands"), _from_einsum),
        (Op(grouped, "x", "weight", "ends"), _from_grouped),
    ]


def _absorb_bias(program: Program, node: fx.Node, layer: fx.Node, bias: fx.Node) -> fx.Node | None:
    fits = sample_shape(bias) == sample_shape(layer)[-1:] and same_type(layer, node) and not node.kwargs
    if not fits or len(layer.users) > 1 or argument(layer, "bias") is not None:
        return None
    if is_recurrences_own(program, bias):
        return None
    return program.insert_before(layer, aten.linear.default, *layer.args[:2], bias)


def _unflatten_linear(program: Program, node: fx.Node, x: fx.Node, layer: fx.Node) -> fx.Node | None:
    samples = zip(samples_of(x), samples_of(node), strict=True)
    fits = all(a.shape[:-1] == b.shape[:-1] for a, b in samples) and shape_of(node)[-1] == shape_of(layer)[-1]
    if not fits or len(layer.users) > 1:
        return None
    return program.insert_before(layer, aten.linear.default, x, *layer.args[1:])


_AFTER_FOLDING: list[Rule] = [
    (Op(_ADD, Op(aten.linear.default, name="layer"), Const("bias"), commutes=True), _absorb_bias),
    (
        Op(aten.reshape.default, Op(aten.linear.default, Op(aten.reshape.default, "x"), name="layer")),
        _unflatten_linear,
    ),
]


def _mark_gathered_experts(program: Program) -> None:
    """Finds stacks of matrices that reach a product through a gather or an einsum, and marks them as layers."""
    for node in list(program.graph.find_nodes(op="get_attr")):
        if not (is_float(node) and rank_of(node) == 3 and min(sample_shape(node)) > 1):
            continue
        axes = {_contracted_axis(node, user) for user in node.users}
        if axes not in ({-1}, {-2}):
            continue
        users, place = list(node.users), min(node.users)
        stack = node if axes == {-1} else _transposed(program, place, node)
        marked = program.insert_before(place, ops.expert_weights, stack)
        marked = infer_node(
            program, marked if axes == {-1} else _transposed(program, place, infer_node(program, marked))
        )
        for user in users:
            user.replace_input_with(node, marked)


def _contracted_axis(value: fx.Node, user: fx.Node) -> int | None:
    """Which of the last two axes of `value` a matrix product sums over, looking through gathers."""
    if user.target is aten.einsum.default and "->" in (equation := argument(user, "equation")):
        terms, result = equation.replace(" ", "").split("->")
        letters = terms.split(",")[argument(user, "tensors").index(value)]
        summed = [axis for axis in (-1, -2) if letters[axis] not in result]
        return summed[0] if len(summed) == 1 else None
    if user.target in MATMULS:
        return -1 if user.args[0] is value else -2
    if user.target is aten.linear.default:
        return -1 if user.args[1] is value else None
    picks = user.args[1] if user.target in _GATHERS else None
    picks_experts = picks == 0 or (isinstance(picks, list) and len(picks) == 1)
    if not _swaps_last_axes(user) and (not picks_experts or _is_constant(user)):
        return None
    axes = {_contracted_axis(user, later) for later in user.users}
    axis = axes.pop() if len(axes) == 1 else None
    return -3 - axis if axis and _swaps_last_axes(user) else axis


def _merge_duplicates(program: Program) -> None:
    seen: dict[tuple[Target, str], fx.Node] = {}
    for node in list(program.graph.nodes):
        if node.op == "call_function" and not _is_random(node) and node.target not in LAYER_OPS:
            first = seen.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if first is not node:
                program.replace(node, first)


def _is_needed_whole(program: Program, weight: fx.Node, keeps_architecture: bool) -> bool:
    """Whether a checkpoint needs the parameter itself, such as attention's sinks, and nothing needs a function of it.

    A layer needs a constant weight. So does a norm that rewrites may change, unless the model is meant for an export.
    """
    if is_recurrences_own(program, weight):
        return True
    origin = program.origin(weight)
    if origin is None or not origin.is_parameter or program.metadata.hf_config is None:
        return False
    readers = {node.target for node in reach([weight], value_users, lambda node: not _is_constant(node))}
    return readers.isdisjoint(LAYER_OPS) and (keeps_architecture or readers.isdisjoint((_MUL, _ADD)))


def _fold_constants(program: Program, *, keeps_architecture: bool) -> None:
    for node in list(program.graph.nodes):
        is_part = match(Op(operator.getitem), node) is not None
        call = node.all_input_nodes[0] if is_part else node
        sources = call.all_input_nodes
        if node.op != "call_function" or not is_tensor(node):
            continue
        if any(program.constant(source) is None for source in sources) or not _is_constant(call):
            continue
        if math.prod(sample_shape(node)) > sum(program.weight(source).numel() for source in sources):
            continue  # an expansion is smaller as an operator
        main = max(sources, key=lambda source: program.weight(source).numel())
        origin = _derived_origin(program.origin(main), node)
        if origin and origin.part is not None and _is_needed_whole(program, main, keeps_architecture):
            continue
        value = Interpreter(program).evaluate(call, {})
        value = value[node.args[1]] if is_part else value
        folded = program.add_weight(main.target, value.contiguous(), origin)
        program.replace(node, infer_node(program, folded))
    program.prune()


def _derived_origin(origin: Origin | None, node: fx.Node) -> Origin | None:
    if origin is None or node.target is aten.to.dtype:
        return origin
    if _swaps_last_axes(node):
        return dataclasses.replace(origin, transposed=not origin.transposed)
    if node.target is _ADD and isinstance(node.args[1], (int, float)) and not node.kwargs:
        return dataclasses.replace(origin, offset=origin.offset + node.args[1])
    index = node.args[-1] if node.target in (operator.getitem, aten.select.int) else ""
    return dataclasses.replace(origin, part=(origin.part or "") + (f".{index}" if index != "" else ""))
