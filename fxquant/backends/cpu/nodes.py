"""Native nodes: calls whose `OPERATOR` is one of fxquant.kernels, or plans as they do."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import NoReturn, TypeVar

from torch import fx
from torch.fx.node import Argument

from fxquant.analysis import casts
from fxquant.ir.annotations import Annotation
from fxquant.ir.layers import grid_of, params_of
from fxquant.ir.program import Program
from fxquant.ir.types import SAMPLES
from fxquant.kernels.plan import Operator, PlanBuilder
from fxquant.kernels.rounding import Coding, code_type
from fxquant.models.module_state import compute_dtypes

Kind = TypeVar("Kind", bound=Operator)
OPERATOR = Annotation[Operator]("operator")


def native(*arguments: object) -> NoReturn:
    """The target of every native node."""
    raise RuntimeError("A native node runs only as part of a partition.")


def make_native(node: fx.Node, operator: Operator, *arguments: Argument) -> None:
    """Kernels compute in float32 whatever the model's type, so they look through casts between floats."""
    node.target, node.args, node.kwargs = native, tuple(map(casts.uncast, arguments)), {}
    OPERATOR.set(node, operator)


@dataclass(frozen=True)
class Evaluate:
    """Arithmetic on sizes, or picking from a list. It happens while planning."""

    function: Callable[..., object]

    def plan(self, builder: PlanBuilder, *arguments: object) -> object:
        return self.function(*arguments)


def insert_native(program: Program, place: fx.Node, operator: Operator, *arguments: Argument) -> fx.Node:
    """A new native node before `place`. It has no type, so it must not leave its partition."""
    node = program.insert_before(place, native)
    make_native(node, operator, *arguments)
    SAMPLES.set(node, (None,) * len(program.signature.probes))
    return node


def index_of(item: fx.Node) -> int:
    """The second argument of a `getitem` or a `sym_size`."""
    assert isinstance(item.args[1], int)
    return item.args[1]


def make_result(node: fx.Node, results: fx.Node, index: int) -> None:
    """Makes `node` one of the results of a native node that has several."""
    make_native(node, Evaluate(getitem), results, index)


def operator_of(node: Argument) -> Operator | None:
    return OPERATOR.of(node) if isinstance(node, fx.Node) and node.target is native else None


def native_nodes(program: Program, *kinds: type[Kind]) -> Iterator[tuple[fx.Node, Kind]]:
    """The nodes whose operator is one of `kinds` when their turn comes. The graph may be edited meanwhile."""
    for node in program.calls(native):
        if isinstance(operator := operator_of(node), kinds):
            yield node, operator


def mark_roundings(program: Program) -> None:
    casts.mark_roundings(program, compute_dtypes(program))


def coding_of(program: Program, node: fx.Node) -> Coding | None:
    """The grid of a quantize or dequantize node, if kernels can hold its codes."""
    grid = grid_of(node)
    return None if code_type(grid) is None else Coding.of(grid, params_of(program, node))


def pair(value: int | Sequence[int]) -> tuple[int, int]:
    return (value[0], value[-1]) if isinstance(value, Sequence) else (value, value)
