"""Native nodes: calls whose `OPERATOR` is an object with a `plan` method, as in fxquant.kernels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import fx

from fxquant.ir.annotations import Annotation
from fxquant.ir.layers import grid_of, params_of
from fxquant.ir.ops import aten
from fxquant.ir.program import Program
from fxquant.ir.types import dtype_of, is_tensor
from fxquant.kernels.rounding import Coding, code_type
from fxquant.models.module_state import compute_dtypes

OPERATOR = Annotation[Any]("operator")
ROUNDS = Annotation[bool]("rounds")

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def native(*arguments: Any) -> NoReturn:
    """The target of every native node."""
    raise RuntimeError("A native node runs only as part of a stretch.")


def make_native(node: fx.Node, operator: Any, *arguments: Any) -> None:
    node.target, node.args, node.kwargs = native, tuple(map(uncast, arguments)), {}
    OPERATOR.set(node, operator)


def operator_of(node: Any) -> Any:
    return OPERATOR.of(node) if isinstance(node, fx.Node) and node.target is native else None


def native_nodes(program: Program, kind: Any = object) -> Iterator[Any]:
    """The nodes whose operator is a `kind` when their turn comes. The graph may be edited meanwhile."""
    return (node for node in program.calls(native) if isinstance(operator_of(node), kind))


def holds_floats(node: Any) -> bool:
    return is_tensor(node) and dtype_of(node) in FLOATS


def mark_roundings(program: Program) -> None:
    """A cast to a narrow type in which no layer computes is there to round, and must stay."""
    usual = {torch.float32, *compute_dtypes(program)}
    for node in program.calls(aten.to.dtype):
        ROUNDS.set(node, dtype_of(node) not in usual)


def uncast(node: Any) -> Any:
    """Kernels compute in float32 whatever the model's type, so they look through casts between floats."""
    while isinstance(node, fx.Node) and node.target is aten.to.dtype and holds_floats(node):
        if not holds_floats(node.args[0]) or ROUNDS.get(node):
            break
        node = node.args[0]
    return node


def coding_of(program: Program, node: fx.Node) -> Coding | None:
    """The grid of a quantize or dequantize node, if kernels can hold its codes."""
    grid = grid_of(node)
    return None if code_type(grid) is None else Coding.of(grid, params_of(program, node))


def pair(value: Any) -> tuple[int, int]:
    items = list(value) if isinstance(value, (list, tuple)) else [value]
    return items[0], items[-1]


def named_sizes(program: Program, name: str) -> tuple[int, ...]:
    return tuple(probe[name] for probe in program.signature.probes)
