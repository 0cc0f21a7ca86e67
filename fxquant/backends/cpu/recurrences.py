"""Makes a hybrid's recurrent layers native: the recurrence, the convolution before it, and their small operators."""

from __future__ import annotations

import operator
from dataclasses import replace

import torch
from torch import fx

from fxquant.analysis.casts import holds_floats, uncast
from fxquant.backends.cpu.nodes import index_of, insert_native, make_native, make_result, operator_of, pair
from fxquant.compat.torch_api import operator_name
from fxquant.ir import ops
from fxquant.ir.layers import bias_of, weight_of
from fxquant.ir.ops import aten
from fxquant.ir.pattern import Op, match
from fxquant.ir.program import Program, StateNodes, argument, replaced_states
from fxquant.ir.types import SAMPLES, axis_sizes, infer_node, rank_of, samples_of, shape_of
from fxquant.kernels.image import Pool, Window
from fxquant.kernels.layout import C
from fxquant.kernels.linear import Epilogue, Normalize
from fxquant.kernels.recurrences import Recurrence, Slide

_CURVES = (aten.silu.default, aten.relu.default, aten.gelu.default, aten.to.dtype)
_FOLDED = (aten.exp.default, aten.neg.default, aten.to.dtype, aten.unsqueeze.default)
_SQUARES = Op(aten.sum.dim_IntList, Op(aten.mul.Tensor, "x", "x"), [-1], True)
_INVERSE_LENGTH = Op(aten.rsqrt.default, Op(aten.add.Tensor, _SQUARES, "epsilon", name="total"))
_UNIT = Op(aten.mul.Tensor, "x", _INVERSE_LENGTH, commutes=True)


def select(program: Program) -> None:
    """Runs after the layers are chosen, and before the elementwise operators."""
    for state in replaced_states(program):
        _read_batch_from_ids(program, state.past)
        _select_convolution(program, state)
    recurrences = list(program.calls(ops.delta_rule, ops.selective_scan))
    for node in recurrences:
        if all(map(holds_floats, node.args)) and all(user.target is operator.getitem for user in node.users):
            *rows, past = node.args
            no_beta = [None] if node.target is ops.selective_scan else []
            make_native(node, Recurrence(), *rows, *no_beta, past)
            for part in list(node.users):
                make_result(part, node, index_of(part))
    if recurrences:
        _fold_rates(program)
        _select_unit_norms(program)
    program.prune()


def _read_batch_from_ids(program: Program, past: fx.Node) -> None:
    """Masks that took their size from a state could not be computed ahead of it."""
    ids = program.placeholders[0]
    for user in list(past.users):
        if user.target is aten.sym_size.int and axis_sizes(past, index_of(user)) == axis_sizes(ids, 0):
            user.args = (ids, 0)


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _takes_tokens(node: fx.Node, like: fx.Node) -> bool:
    """Whether a node takes a run of as many of a sequence's tokens as `like` has."""
    if node.target is not aten.slice.Tensor or argument(node, "dim") not in (2, -1):
        return False
    return argument(node, "step") == 1 and axis_sizes(node, 2) == axis_sizes(like, 2)


def _is_tail(node: fx.Node, like: fx.Node) -> bool:
    return _takes_tokens(node, like) and argument(node, "end") in (None, torch.iinfo(torch.int64).max)


def _is_head(node: fx.Node, like: fx.Node) -> bool:
    return _takes_tokens(node, like) and argument(node, "start") in (None, 0)


def _depthwise(program: Program, node: fx.Node) -> Pool | None:
    """The kernel of a depthwise convolution along a sequence, quantized or not."""
    if isinstance(kernel := operator_of(node), Pool):
        return kernel if kernel.pooling == C.POOL_DEPTHWISE and kernel.input_coding is None else None
    if node.target is not aten.conv1d.default or not holds_floats(node):
        return None
    weight, bias = program.constant(weight_of(node)), program.constant(bias_of(node))
    if weight is None or (bias is None) != (bias_of(node) is None):
        return None
    if weight.shape[:2] != (argument(node, "groups"), 1):
        return None
    stride, padding, dilation = (pair(argument(node, name)) for name in ("stride", "padding", "dilation"))
    window = Window(pair(weight.shape[2]), stride, padding, dilation).along_width()
    return Pool(C.POOL_DEPTHWISE, window, weight.permute(1, 2, 0), after=Epilogue(bias))


def _select_convolution(program: Program, state: StateNodes) -> None:
    """The graph convolves the state and the new tokens with padding, and then cuts away all but the new outputs."""
    present = uncast(state.present)
    joined = present.args[0] if _is_tail(present, state.past) else None
    if not isinstance(joined, fx.Node) or joined.target is not aten.cat.default or rank_of(joined) != 3:
        return
    parts, users = argument(joined, "tensors"), [user for user in joined.users if user is not present]
    if len(parts) != 2 or uncast(parts[0]) is not state.past or argument(joined, "dim") not in (2, -1):
        return
    convolution = (_only_user(users[0]) if users[0].target is aten.to.dtype else users[0]) if users else None
    kernel = _depthwise(program, convolution) if convolution and len(users) == 1 else None
    if not (convolution and kernel and kernel.window and all(map(holds_floats, parts))):
        return
    reach = kernel.window.kernel[1] - 1
    is_causal = kernel.window == Window((1, reach + 1), padding=(0, reach))
    if not is_causal or uncast(convolution.args[0]) is not joined or reach > (shape_of(state.past)[2] or 0):
        return
    head, curves = _only_user(convolution), []
    tail = _only_user(head) if head and _is_head(head, joined) else None
    while tail and tail.target in _CURVES:
        curves.append(tail)
        tail = _only_user(tail)
    if not (head and tail and _is_tail(tail, parts[1])):
        return
    slide = insert_native(program, joined, Slide(reach), *parts)
    make_result(joined, slide, 0)
    make_result(present, slide, 1)
    make_native(convolution, replace(kernel, window=Window((1, reach + 1))), joined)
    program.replace(head, convolution)
    pairs = zip(samples_of(convolution), samples_of(tail), strict=True)
    SAMPLES.set(convolution, tuple(own._replace(shape=cut.shape) for own, cut in pairs))
    for curve in curves:
        infer_node(program, curve)
    program.replace(tail, tail.all_input_nodes[0])


def _fold_rates(program: Program) -> None:
    """The rates of decay are functions of weights alone, such as -exp(A)."""
    for exponential in program.calls(aten.exp.default):
        chain = [exponential]
        while (source := chain[0].all_input_nodes[0]) != uncast(source):
            chain.insert(0, source)
        if (value := program.constant(source)) is None:
            continue
        while (user := _only_user(chain[-1])) and user.target in _FOLDED:
            chain.append(user)
        for node in chain:
            value = node.target(value, *node.args[1:], **node.kwargs)  # type: ignore[operator]
        name = "_".join([str(source.target), *(operator_name(node.target) for node in chain)])
        program.replace(chain[-1], infer_node(program, program.add_weight(name, value)))


def _select_unit_norms(program: Program) -> None:
    """Dividing a row by its length is an RMS norm with a constant weight."""
    for node in program.calls(aten.mul.Tensor):
        found = match(_UNIT, node)
        if not found or not holds_floats(found["x"]) or found["total"].kwargs:
            continue
        if isinstance(found["epsilon"], float) and (width := shape_of(node)[-1]):
            weight = torch.full([width], width**-0.5, dtype=torch.float32, device="cpu")
            make_native(node, Normalize(C.NORM_RMS, found["epsilon"] / width, weight), found["x"])
