"""Recognizes what acts on each row of a tensor alone, with constant weights."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.node import Argument

from fxquant.analysis.casts import holds_floats, uncast
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument
from fxquant.ir.types import rank_of, shape_of


class Norm(NamedTuple):
    is_rms: bool
    epsilon: float
    weight: Tensor | None
    bias: Tensor | None


def find_norm(program: Program, node: fx.Node) -> Norm | None:
    is_rms = node.target is aten.rms_norm.default
    if not (is_rms or node.target is aten.layer_norm.default):
        return None
    vectors = [argument(node, "weight"), None if is_rms else argument(node, "bias")]
    weight, bias = constants = [program.constant(uncast(vector)) for vector in vectors]
    is_constant = all((a is None) == (b is None) for a, b in zip(vectors, constants, strict=True))
    if not (holds_floats(node.args[0]) and is_constant and len(argument(node, "normalized_shape")) == 1):
        return None
    epsilon = argument(node, "eps")
    return Norm(is_rms, torch.finfo(torch.float32).eps if epsilon is None else epsilon, weight, bias)


def row_vector(program: Program, node: fx.Node, x: Argument, other: Argument) -> Tensor | None:
    """`other`, if it is a constant with one value for each column of `x`, and `node` combines the two."""
    vector = program.constant(uncast(other))
    if vector is None or not vector.dim() or not rank_of(x) or shape_of(x) != shape_of(node):
        return None
    return vector.flatten() if vector.numel() == vector.shape[-1] == shape_of(x)[-1] else None
