"""Conditions on the sizes of a call, outside which a graph is not its model.

A formula is a number, the name of a dimension, or a tuple of an operator's name and its operands. It is data, so
it can be saved, and reading one runs nothing but the arithmetic of `OPERATORS`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fxquant.errors import InputError

Formula = int | float | str | tuple[Any, ...]

UNARY: dict[str, Callable[..., Any]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "not": operator.not_,
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **UNARY,
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "/": operator.truediv,
    "**": math.pow,  # in floats, so that no power can take long
    "min": min,
    "max": max,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    "and": lambda a, b: a and b,
    "or": lambda a, b: a or b,
}


@dataclass(frozen=True)
class Guard:
    condition: Formula
    where: str = ""  # the file and line of the model that tested it, if the model did

    def holds(self, sizes: Mapping[str, int]) -> bool:
        try:
            return bool(evaluate(self.condition, sizes))
        except (ArithmeticError, ValueError):
            return False

    def __str__(self) -> str:
        match self.condition:
            case ("<=", str(name), int(bound)):
                return f"{name} is at most {bound}"
            case ("<=", int(bound), str(name)):
                return f"{name} is at least {bound}"
        return _text(self.condition).removeprefix("(").removesuffix(")")


def _text(formula: Formula) -> str:
    if not isinstance(formula, tuple):
        return str(formula)
    name, *operands = formula
    if name in ("min", "max", *UNARY):
        return f"({name}({', '.join(map(_text, operands))}))"
    return f"({_text(operands[0])} {name} {_text(operands[1])})"


def evaluate(
    formula: Formula, sizes: Mapping[str, Any], operators: Mapping[str, Callable[..., Any]] = OPERATORS
) -> Any:
    if isinstance(formula, tuple):
        return operators[formula[0]](*[evaluate(operand, sizes, operators) for operand in formula[1:]])
    return sizes[formula] if isinstance(formula, str) else formula


def atoms(formula: Formula) -> list[Any]:
    """The numbers and names in a formula."""
    return [atom for part in formula[1:] for atom in atoms(part)] if isinstance(formula, tuple) else [formula]


def dimensions(formula: Formula) -> list[str]:
    return list(dict.fromkeys(atom for atom in atoms(formula) if isinstance(atom, str)))


def substitute(formula: Formula, values: Mapping[str, Formula]) -> Formula:
    if isinstance(formula, tuple):
        return (formula[0], *(substitute(operand, values) for operand in formula[1:]))
    return values.get(formula, formula) if isinstance(formula, str) else formula


def joined(name: str, operands: Iterable[Formula]) -> Formula:
    """One or more operands under an associative operator, nested no deeper than they must be."""
    parts = list(operands)
    half = len(parts) // 2
    return (name, joined(name, parts[:half]), joined(name, parts[half:])) if half else parts[0]


def enforce(guards: Iterable[Guard], sizes: Mapping[str, int]) -> None:
    for guard in guards:
        if not guard.holds(sizes):
            given = " and ".join(f"a {name} of {sizes[name]}" for name in dimensions(guard.condition))
            cause = f" The model tests that in {guard.where}." if guard.where else ""
            raise InputError(
                f"This call has {given}, but the graph holds only where {guard}.{cause} If the float model "
                "takes this call, capture it with such an example, or use QuantizationMode.eager_mode."
            )
