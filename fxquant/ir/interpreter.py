"""Runs a program node by node, without generating code."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.ir.dataflow import reach
from fxquant.ir.ops import REFERENCE, aten
from fxquant.ir.program import Program
from fxquant.numerics import products


def evaluate(
    program: Program,
    node: fx.Node,
    values: dict[fx.Node, Any],
    device: torch.device,
    function: Callable[..., Any] | None = None,
) -> Any:
    """The value of one call, given the values of its inputs. Weights that `values` lacks are the program's.

    `function` is called in the operator's place.
    """

    def load(item: Any) -> Any:
        if isinstance(item, fx.Node):
            if item in values:
                return values[item]
            weight = program.constant(item)
            return program.modules[item.target] if weight is None else weight.to(device)  # type: ignore[index]
        return device if isinstance(item, torch.device) else item

    arguments: Any = fx.node.map_aggregate((node.args, node.kwargs), load)
    args, kwargs = arguments
    if function is not None:
        return function(*args, **kwargs)
    if node.op == "call_module":
        return program.modules[node.target](*args)  # type: ignore[index]
    if node.target is aten.linear.default:
        return products.linear(*args, **kwargs)
    return REFERENCE.get(node.target, node.target)(*args, **kwargs)  # type: ignore[operator]


def last_uses(nodes: Sequence[fx.Node]) -> dict[fx.Node, list[fx.Node]]:
    """For each of `nodes`, the values that none of the later ones reads."""
    last = {source: node for node in nodes for source in node.all_input_nodes}
    dying: dict[fx.Node, list[fx.Node]] = {node: [] for node in nodes}
    for source, node in last.items():
        dying[node].append(source)
    return dying


def calls_needed_for(program: Program, wanted: Iterable[fx.Node]) -> list[fx.Node]:
    wanted = list(wanted)
    needed = {*wanted, *reach(wanted, lambda node: node.all_input_nodes)}
    return [node for node in program.graph.nodes if node in needed and node.op.startswith("call_")]


def run_nodes(
    program: Program,
    inputs: Sequence[Tensor],
    wanted: Sequence[fx.Node],
    device: torch.device,
    *,
    keep: bool = True,
    visit: Callable[[fx.Node, Any], Any] | None = None,
    compute: Callable[..., Any] = evaluate,
) -> dict[fx.Node, Any]:
    """Runs what `wanted` depends on. `visit` sees each value, and returns the value to go on with."""
    values: dict[fx.Node, Any] = {}
    for node, tensor in zip(program.placeholders, inputs, strict=True):
        values[node] = tensor.to(device) if visit is None else visit(node, tensor.to(device))
    calls = calls_needed_for(program, wanted)
    dying, kept = last_uses(calls), set(wanted if keep else ())
    for node in calls:
        value = compute(program, node, values, device)
        values[node] = value if visit is None else visit(node, value)
        for source in dying[node]:
            if source not in kept:
                values.pop(source, None)
    return values


def run_program(
    program: Program, inputs: Sequence[Tensor], device: torch.device | None = None, **options: Any
) -> list[Any]:
    """`options` are those of `run_nodes`."""
    values = run_nodes(
        program, inputs, program.output_node.all_input_nodes, device or program.device, **options
    )
    return list(fx.node.map_arg(program.outputs, lambda n: values[n] if n in values else program.weight(n)))


def relative_error(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest relative L2 distance between paired outputs; infinite where they are not comparable."""
    if len(actual) != len(expected):
        return float("inf")
    worst = 0.0
    for got, want in zip(actual, expected, strict=True):
        if not isinstance(want, Tensor):
            worst = max(worst, 0.0 if got == want else float("inf"))
            continue
        if not isinstance(got, Tensor) or got.shape != want.shape:
            return float("inf")
        got, want = got.detach().cpu().double(), want.detach().cpu().double()
        finite = want.isfinite()
        if not torch.equal(got.isfinite(), finite):
            return float("inf")
        worst = max(worst, float((got - want)[finite].norm() / want[finite].norm().clamp(min=1e-30)))
    return worst
