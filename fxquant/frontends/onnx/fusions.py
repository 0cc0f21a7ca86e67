"""Norms, GELU and parts of attention, which exporters write as many small nodes, as one operator each."""

from __future__ import annotations

import math

import torch
from torch import fx

from fxquant.ir.dataflow import sole_user
from fxquant.ir.ops import aten
from fxquant.ir.pattern import Const, Op, Rule, rewrite
from fxquant.ir.program import Program, argument, set_argument
from fxquant.ir.types import dtype_of, infer_node, rank_of, same_type, sample_shape, shape_of

_MUL, _ADD, _DIV, _POW = aten.mul.Tensor, aten.add.Tensor, aten.div.Tensor, aten.pow.Tensor_Scalar


class _Near:
    """Matches a number that went through float32, or was typed with a few digits."""

    def __init__(self, value: float) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (int, float)) and math.isclose(other, self.value, rel_tol=2e-5)


def fuse(program: Program) -> None:
    """The program must be typed."""
    rewrite(program, _VARIANTS)
    for node in program.calls(aten.mean.dim):  # some exporters take the mean and subtract it twice
        for repeat in [user for user in node.all_input_nodes[0].users if user > node]:
            if repeat.target is node.target and repeat.args == node.args:
                program.replace(repeat, node)
    rewrite(program, _LAYER_NORMS + _GELUS)
    rewrite(program, _AFFINE + _ATTENTION)


def _times(x: object, y: object) -> Op:
    return Op(_MUL, x, y, commutes=True)


# One form for squares, roots and quotients. `canonicalize` then finds RMS norms.
_VARIANTS: list[Rule] = [
    (Op(_MUL, "x", "x"), lambda p, node, x: p.insert_before(node, _POW, x, 2)),
    (_times("x", Op(_POW, "x", 2)), lambda p, node, x: p.insert_before(node, _POW, x, 3)),
    (
        Op(aten.reciprocal.default, Op(aten.sqrt.default, "x")),
        lambda p, node, x: p.insert_before(node, aten.rsqrt.default, x),
    ),
    (Op(_MUL, "x", 1), lambda p, node, x: x if same_type(x, node) else None),
]


def _layer_norm(program: Program, node: fx.Node, x: fx.Node, axes: list[int], eps: object) -> fx.Node | None:
    rank = rank_of(x)
    shape = list(shape_of(x)[rank - len(axes) :])
    is_trailing = sorted(axis % rank for axis in axes) == list(range(rank - len(axes), rank))
    if not (is_trailing and None not in shape and isinstance(eps, float) and same_type(x, node)):
        return None
    return program.insert_before(node, aten.layer_norm.default, x, shape, None, None, eps)


_CENTRED = Op(aten.sub.Tensor, "x", Op(aten.mean.dim, "x", "axes", True))
_VARIANCE = Op(_ADD, Op(aten.mean.dim, Op(_POW, _CENTRED, 2), "axes", True), "eps")
_LAYER_NORMS: list[Rule] = [
    (Op(_DIV, _CENTRED, Op(aten.sqrt.default, _VARIANCE)), _layer_norm),
    (_times(_CENTRED, Op(aten.rsqrt.default, _VARIANCE)), _layer_norm),
]


def _absorb(part: str, program: Program, node: fx.Node, norm: fx.Node, value: fx.Node) -> fx.Node | None:
    shape = tuple(argument(norm, "normalized_shape"))
    fits = sample_shape(value)[-len(shape) :] == shape and math.prod(sample_shape(value)) == math.prod(shape)
    is_open = argument(norm, "bias") is None and (argument(norm, "weight") is None) == (part == "weight")
    if not (fits and is_open and same_type(norm, node) and sole_user(norm) is node):
        return None
    if dtype_of(value) is not dtype_of(norm):
        return None
    own = program.add_weight(str(value.target), program.weight(value).reshape(shape), program.origin(value))
    set_argument(norm, part, infer_node(program, own))
    return norm


_NORM = Op(aten.layer_norm.default, name="norm")
_AFFINE: list[Rule] = [
    (_times(_NORM, Const("value")), lambda p, node, **bound: _absorb("weight", p, node, **bound)),
    (
        Op(_ADD, _NORM, Const("value"), commutes=True),
        lambda p, node, **bound: _absorb("bias", p, node, **bound),
    ),
]


def _gelu_rules(curve: Op, approximate: str) -> list[Rule]:
    def build(program: Program, node: fx.Node, x: fx.Node) -> fx.Node:
        return program.insert_before(node, aten.gelu.default, x, approximate=approximate)

    gate = Op(_ADD, curve, 1)
    orders = [
        Op(_MUL, _times("x", gate), 0.5),
        _times(Op(_MUL, "x", 0.5), gate),
        _times("x", Op(_MUL, gate, 0.5)),
    ]
    return [(pattern, build) for pattern in orders]


_CUBIC = Op(_ADD, "x", Op(_MUL, Op(_POW, "x", 3), _Near(0.044715)), commutes=True)
_GELUS = [
    *_gelu_rules(Op(aten.erf.default, Op(_DIV, "x", _Near(math.sqrt(2)))), "none"),
    *_gelu_rules(Op(aten.erf.default, Op(_MUL, "x", _Near(math.sqrt(0.5)))), "none"),
    *_gelu_rules(Op(aten.tanh.default, Op(_MUL, _CUBIC, _Near(math.sqrt(2 / math.pi)))), "tanh"),
]


def _swap_last_axes(program: Program, node: fx.Node, x: fx.Node, merged: fx.Node) -> fx.Node | None:
    """Keys are transposed with their batch and head axes merged, and then split again."""
    for probe in range(len(program.signature.probes)):
        *leading, rows, columns = sample_shape(x, probe) if rank_of(x) > 2 else (0, 0)
        if sample_shape(merged, probe)[1:] != (rows, columns) or sample_shape(node, probe) != (
            *leading,
            columns,
            rows,
        ):
            return None
    return program.insert_before(
        node, aten.permute.default, x, [*range(len(leading)), len(leading) + 1, len(leading)]
    )


def _drop_nan_guard(
    program: Program, node: fx.Node, weights: fx.Node, condition: fx.Node, **fills: fx.Node
) -> fx.Node | None:
    """The guard is for rows that a mask fills with -inf. A finite float32 mask cannot make one."""
    is_finite = all(bool(program.weight(fill).isfinite().all()) for fill in fills.values())
    return weights if is_finite and dtype_of(weights) is torch.float32 and same_type(weights, node) else None


_MASK = Op(aten.where.self, "condition", Const("seen"), Const("hidden"))
_WEIGHTS = Op(aten.softmax.int, Op(_ADD, Op(aten.matmul.default), _MASK), name="weights")
_ATTENTION: list[Rule] = [
    (
        Op(
            aten.reshape.default,
            Op(aten.permute.default, Op(aten.reshape.default, "x", name="merged"), [0, 2, 1]),
        ),
        _swap_last_axes,
    ),
    (Op(aten.where.self, Op(aten.isnan.default, _WEIGHTS), Const("zero"), "weights"), _drop_nan_guard),
    (
        Op(aten.permute.default, Op(aten.permute.default, "x", "first"), "then"),
        lambda p, node, x, first, then: p.insert_before(
            node, aten.permute.default, x, [first[i] for i in then]
        ),
    ),
]
