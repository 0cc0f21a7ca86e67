"""Shape arithmetic. ONNX computes sizes as small tensors; the program has them as numbers, as a traced one does."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from fxquant.frontends.onnx.builder import RULES, Number, Operand, ProgramBuilder, Size, is_natural, rule
from fxquant.frontends.onnx.loading import DTYPES

_INTEGERS = (torch.int32, torch.int64)
_MOST_ITEMS = 64
# Operators that only move entries, and which of their inputs hold them.
_MOVE_THEIR_FIRST = "Gather Unsqueeze Squeeze Slice Reshape Transpose Expand Split Tile Flatten"
_MOVERS = dict.fromkeys(_MOVE_THEIR_FIRST.split(), slice(0, 1)) | {
    "Concat": slice(None),
    "Where": slice(1, 3),
}
_ARITHMETIC = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.floordiv,
    "Mod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


@rule("Shape")
def _shape(b: ProgramBuilder, x: Operand, *, start: int = 0, end: int | None = None) -> Operand:
    sizes = x.dims[start:end]
    return b.from_items(sizes, [len(sizes)], torch.int64)


@rule("Size")
def _size(b: ProgramBuilder, x: Operand) -> Operand:
    return b.from_items([b.product(x.dims)], [], torch.int64)


def on_items(
    b: ProgramBuilder, op_type: str, inputs: Sequence[Operand | None], attributes: dict[str, Any]
) -> Operand | list[Operand] | None:
    """The node's result where it is arithmetic on sizes; otherwise None."""
    given = [x for x in inputs if x is not None]
    is_known = all(x.items or (x.constant is not None and x.constant.numel() <= _MOST_ITEMS) for x in given)
    if not (is_known and any(x.items for x in given)):
        return None
    if op_type in _MOVERS:
        return _move(b, op_type, list(inputs), attributes)
    x = given[0]
    if op_type == "Cast" and DTYPES.get(attributes["to"]) in _INTEGERS:
        return b.from_items(b.numbers(x), x.dims, DTYPES[attributes["to"]])
    if len(given) != 2 or x.dtype not in _INTEGERS or (op_type not in _ARITHMETIC and op_type != "Equal"):
        return None
    places = torch.broadcast_tensors(
        *(torch.arange(v.samples[0].numel()).view(v.samples[0].shape) for v in given)
    )
    sides = [
        [b.numbers(v)[i] for i in place.flatten().tolist()] for v, place in zip(given, places, strict=True)
    ]
    pairs, shape = list(zip(*sides, strict=True)), places[0].shape
    if op_type == "Equal":  # exporters look for the -1 in a list of sizes
        answers = [_equal(*pair) for pair in pairs]
        return None if None in answers else b.constant(torch.tensor(answers, dtype=torch.bool).view(shape))
    if op_type in ("Div", "Mod") and not all(is_natural(size) for pair in pairs for size in pair):
        return None  # ONNX truncates where Python floors
    return b.from_items([b.compute(_ARITHMETIC[op_type], *pair) for pair in pairs], shape, x.dtype)


def _equal(first: Size, second: Size) -> bool | None:
    if first is second or not any(isinstance(size, Number) for size in (first, second)):
        return bool(first == second)
    for number, other in ((first, second), (second, first)):
        if isinstance(number, Number) and number.is_natural and isinstance(other, int) and other < 0:
            return False
    return None


def _move(
    b: ProgramBuilder, op_type: str, inputs: list[Operand | None], attributes: dict[str, object]
) -> list[Operand] | None:
    """Runs the operator on the entries' positions."""
    places, pool = range(len(inputs))[_MOVERS[op_type]], list[Size]()
    moved = {index: x for index, x in enumerate(inputs) if x is not None and index in places}
    if any(x is not None and x.items for index, x in enumerate(inputs) if index not in moved):
        return None
    for index, x in moved.items():
        items = b.numbers(x)
        inputs[index] = b.constant(torch.arange(len(pool), len(pool) + len(items)).view(x.samples[0].shape))
        pool += items
    dtype = moved[places[0]].dtype
    result = RULES[op_type](b, *inputs, **attributes)
    parts = result if isinstance(result, list) else [result]
    if any(part.constant is None for part in parts):
        return None
    return [b.from_items([pool[index] for index in b.numbers(part)], part.dims, dtype) for part in parts]
