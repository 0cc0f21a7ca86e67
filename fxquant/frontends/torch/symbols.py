"""What tracing knew about sizes, as formulas over the signature's dimensions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram

from fxquant.compat import torch_api
from fxquant.frontends.torch import blame
from fxquant.frontends.torch.tracing import traced_inputs
from fxquant.ir import guards
from fxquant.ir.guards import Formula, Guard

# By the names of sympy's and PyTorch's classes.
_BINARY = {
    "Add": "+",
    "Mul": "*",
    "Min": "min",
    "Max": "max",
    "And": "and",
    "Or": "or",
    "Equality": "==",
    "Unequality": "!=",
    "StrictLessThan": "<",
    "LessThan": "<=",
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "//"),
    **dict.fromkeys(("Mod", "PythonMod"), "%"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "/"),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), "**"),
}
_UNARY = {
    "Not": "not",
    **dict.fromkeys(("FloorToInt", "floor"), "floor"),
    **dict.fromkeys(("CeilToInt", "ceiling"), "ceil"),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), "trunc"),
}
_DEEPEST = 32  # a saved description may be nested little more
# PyTorch's Python that runs above its operators, where tracing keeps one arm of a test as it does in a model.
_ABOVE_OPERATORS = tuple(
    str(Path(torch.__file__).with_name(n)) for n in ("nn", "_tensor.py", "functional.py")
)
_MODULE_CALL = (
    torch.nn.modules.module.__file__
)  # it tests no size, but a second trace names it for operators' tests


class Symbols:
    """`dims` says what each axis of each input is: a size, a name, or a sum or quotient of those."""

    def __init__(self, exported: ExportedProgram, dims: Sequence[Sequence[Formula]]) -> None:
        self.exported = exported
        inputs = traced_inputs(exported)
        self.fake = inputs[0]
        self.axes = [
            (_expression(size), _meaning(dim))
            for tensor, names in zip(inputs, dims, strict=True)
            for size, dim in zip(tensor.shape, names, strict=True)
        ]
        self.meanings = {size: meaning for size, meaning in reversed(self.axes) if size.is_Symbol}

    def _named(self, expression: sympy.Basic) -> sympy.Basic:
        return torch_api.simplified(self.fake, expression).xreplace(self.meanings)

    def views(self) -> list[tuple[Formula, ...] | None]:
        """The offset and strides of each result, where formulas can say them."""
        results = self.exported.graph.output_node().args[0]
        return [self._view(getattr(node, "meta", {}).get("val")) for node in results]

    def _view(self, value: object) -> tuple[Formula, ...] | None:
        if not isinstance(value, Tensor) or value.layout is not torch.strided:
            return None
        numbers = (value.storage_offset(), *value.stride())
        formulas = [_formula(self._named(_expression(number))) for number in numbers]
        return None if None in formulas else tuple(formula for formula in formulas if formula is not None)

    def guards(self, traced: dict[str, int]) -> list[Guard]:
        """All that tracing assumed. A guard has no `where` if only an operator tested it."""
        tests = [(sympy.Eq(size, meaning), "") for size, meaning in self.axes]
        tests += [(test, _place(frame)) for test, frame in torch_api.recorded_guards(self.fake)]
        found: dict[Formula, str] = {}
        for expression, where in tests:
            named = self._named(expression if where else _as_difference(expression))
            if named is sympy.true:
                continue
            condition = _formula(named)
            names = sorted({str(symbol) for symbol in named.free_symbols} & traced.keys())
            is_too_deep = condition is not None and _depth(condition) > _DEEPEST
            if names and (is_too_deep or (condition is None and where)):
                # It holds at least at the sizes that were traced.
                condition = guards.joined("and", (("==", name, traced[name]) for name in names))
            if condition is not None:
                found[condition] = found.get(condition) or where
        return [Guard(condition, where) for condition, where in found.items()]

    def sizes(self) -> list[Formula]:
        """Each size and whole number in the graph that may vary."""
        expressions = dict.fromkeys(map(_expression, self._numbers()))
        formulas = dict.fromkeys(_formula(self._named(expression)) for expression in expressions)
        return [formula for formula in formulas if formula is not None and guards.dimensions(formula)]

    def _numbers(self) -> Iterator[torch.SymInt]:
        graphs = (
            m.graph for m in self.exported.graph_module.modules() if isinstance(m, torch.fx.GraphModule)
        )
        for node in (node for graph in graphs for node in graph.nodes):
            value = node.meta.get("val")
            for item in value if isinstance(value, (list, tuple)) else [value]:
                sizes = item.shape if isinstance(item, Tensor) else [item]
                yield from (size for size in sizes if isinstance(size, torch.SymInt))


def _as_difference(test: sympy.Basic) -> sympy.Basic:
    """Operators put strides in order. That one is less than a multiple of it says only that the two differ."""
    if isinstance(test, sympy.StrictLessThan | sympy.StrictGreaterThan) and test.lts != 0:
        factors = set(sympy.Mul.make_args(test.lts)) - {sympy.S.One}
        if factors <= set(sympy.Mul.make_args(test.gts)):
            return sympy.Ne(test.lts, test.gts, evaluate=False)
    return test


def _depth(formula: Formula) -> int:
    return 1 + max(map(_depth, formula[1:])) if isinstance(formula, tuple) else 0


def _expression(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


class _Dimension(sympy.Symbol):
    """Tells our names from tracing's."""


def _meaning(dim: Formula) -> sympy.Expr:
    if isinstance(dim, tuple):
        return (sympy.Add if dim[0] == "+" else torch_api.floor_division)(*map(_meaning, dim[1:]))
    return _Dimension(dim, integer=True, nonnegative=True) if isinstance(dim, str) else sympy.Integer(dim)


def _place(frame: Any) -> str:
    if not hasattr(frame, "filename"):
        return ""
    is_above = frame.filename.startswith(_ABOVE_OPERATORS) and frame.filename != _MODULE_CALL
    is_model = is_above or blame.is_model_code(frame.filename)
    return blame.short_place(frame.filename, frame.lineno) if is_model else ""


def _formula(expression: sympy.Basic) -> Formula | None:
    if isinstance(expression, _Dimension):
        return str(expression)
    if isinstance(expression, sympy.logic.boolalg.BooleanAtom) or expression.is_Integer:
        return int(bool(expression)) if expression.is_Boolean else int(expression)
    if expression.is_Rational:
        return ("/", expression.p, expression.q)
    if expression.is_Float:
        return float(expression)
    if isinstance(expression, (sympy.GreaterThan, sympy.StrictGreaterThan)):
        expression = expression.reversed
    name, operands = type(expression).__name__, [_formula(operand) for operand in expression.args]
    known = [operand for operand in operands if operand is not None]
    if len(known) < len(operands):
        return None
    match name, known:
        case "StrictLessThan", [str(dim), int(bound)]:
            return ("<=", dim, bound - 1)
        case "StrictLessThan", [int(bound), str(dim)]:
            return ("<=", bound + 1, dim)
        case "ToFloat" | "Identity", [operand]:
            return operand
        case "OpaqueUnaryFn_sqrt", [operand]:
            return ("**", operand, 0.5)
    if name in _UNARY:
        return (_UNARY[name], known[0])
    return guards.joined(_BINARY[name], known) if name in _BINARY else None
