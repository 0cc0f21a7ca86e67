"""Casts between float types, which a kernel that computes in float32 can look through."""

from __future__ import annotations

from collections.abc import Collection
from typing import TypeVar

import torch
from torch import fx

from fxquant.ir.annotations import Annotation
from fxquant.ir.ops import aten
from fxquant.ir.program import Program
from fxquant.ir.types import dtype_of, is_tensor

Operand = TypeVar("Operand")
_ROUNDS = Annotation[bool]("rounds")
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def holds_floats(node: fx.node.Argument) -> bool:
    return isinstance(node, fx.Node) and is_tensor(node) and dtype_of(node) in _FLOATS


def mark_roundings(program: Program, compute_dtypes: Collection[torch.dtype]) -> None:
    """A cast to a narrow type in which no layer computes is there to round, and must stay."""
    for node in program.calls(aten.to.dtype):
        _ROUNDS.set(node, dtype_of(node) not in (torch.float32, *compute_dtypes))


def uncast(value: Operand) -> Operand | fx.Node:
    """What `value` was before any such casts."""
    if not isinstance(value, fx.Node) or value.target is not aten.to.dtype or _ROUNDS.get(value):
        return value
    source = value.all_input_nodes[0]
    return uncast(source) if holds_floats(value) and holds_floats(source) else value
