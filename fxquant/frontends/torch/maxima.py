"""Settles the `max` in TensorFlow's "same" padding while a model is traced.

sympy does not know that s * ceil(x / s) is at least x. With the maximum left in, each stride triples the formula
of an image's size, and a small CNN takes minutes to trace.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch


@contextlib.contextmanager
def settled() -> Iterator[None]:
    plain = torch.SymInt.__sym_max__

    def maximum(a: torch.SymInt, b: Any) -> Any:
        least = least_value(a.node.expr) if isinstance(b, int) else None
        return a if least is not None and least >= b else plain(a, b)

    with mock.patch.object(torch.SymInt, "__sym_max__", maximum):
        yield


def least_value(size: Any) -> int | None:
    """Of a sympy sum in which all cancels but what one division was rounded by. None for any other."""
    for term in size.args if size.is_Add else ():
        factor, rounded = term.as_coeff_Mul()
        kinds = type(rounded).__name__, *(type(inner).__name__ for inner in rounded.args[:1])
        if kinds == ("CeilToInt", "IntTrueDiv"):
            (x, divisor), direction = rounded.args[0].args, 1
        elif kinds[0] == "FloorDiv":
            (x, divisor), direction = rounded.args, -1
        else:
            continue
        if divisor.is_Integer and divisor > 0:
            ends = [size - term + factor * (x + direction * gap) / divisor for gap in (0, divisor - 1)]
            if all(end.is_Rational for end in ends):
                return int(min(ends).ceiling())
    return None
