"""A small pattern matcher for local rewrites.

A pattern is a tree of `Op`s. In it a string binds whatever stands there to that name (the same name twice
means the same value), `Const` binds a weight, and anything else must be equal. A rule pairs a pattern with a
function that gets the program, the matched node and the bindings, and returns the replacement, or None.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from torch import fx
from torch.fx.node import Target

from fxquant.ir.program import Program
from fxquant.ir.types import infer_node

Bindings = dict[str, Any]


@dataclass(frozen=True)
class Const:
    name: str


class Op:
    """A call to one of `targets` whose first arguments match `arguments`."""

    def __init__(
        self,
        targets: Target | Collection[Target],
        *arguments: object,
        name: str | None = None,
        commutes: bool = False,
    ) -> None:
        self.targets = (targets,) if callable(targets) or isinstance(targets, str) else tuple(targets)
        self.orders = [arguments, arguments[::-1]] if commutes else [arguments]
        self.name = name


Rule = tuple[Op, Callable[..., fx.Node | None]]


def match(pattern: object, value: object, bound: Bindings | None = None) -> Bindings | None:
    bound = bound or {}
    if isinstance(pattern, str):
        return {**bound, pattern: value} if bound.get(pattern, value) == value else None
    if isinstance(pattern, Const):
        is_weight = isinstance(value, fx.Node) and value.op == "get_attr"
        return match(pattern.name, value, bound) if is_weight else None
    if not isinstance(pattern, Op):
        return bound if pattern == value else None
    if not (isinstance(value, fx.Node) and value.op == "call_function" and value.target in pattern.targets):
        return None
    for arguments in pattern.orders:
        found = bound if len(arguments) <= len(value.args) else None
        for part, actual in zip(arguments, value.args, strict=False):
            found = None if found is None else match(part, actual, found)
        if found is not None:
            return match(pattern.name, value, found) if pattern.name else found
    return None


def rewrite(program: Program, rules: Iterable[Rule]) -> int:
    """Applies the rules until none fires, and returns how often they did."""
    by_target: dict[Target, list[Rule]] = {}
    for rule in rules:
        for target in rule[0].targets:
            by_target.setdefault(target, []).append(rule)
    total = 0
    while fired := sum(_apply(program, node, by_target[node.target]) for node in program.calls(*by_target)):
        total += fired
        program.prune()
    return total


def _apply(program: Program, node: fx.Node, rules: list[Rule]) -> bool:
    for pattern, build in rules:
        bound = match(pattern, node)
        replacement = None if bound is None else build(program, node, **bound)
        if replacement is not None:
            if replacement.op != "placeholder":
                infer_node(program, replacement)
            if replacement is not node:  # a rule returns the node itself when it edited it in place
                program.replace(node, replacement)
            return True
    return False
