"""The ways in which a model's Python multiplies by a weight."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from fxquant.compat.torch_api import operator_name

_PRODUCTS = ("matmul", "mm", "bmm", "_grouped_mm", "grouped_mm_fallback")


class Operands(NamedTuple):
    x: Tensor
    weight: object
    bias: Any = None
    transposed: bool = False  # the weight is read as [in, out]


def product_operands(
    function: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> Operands | None:
    """None unless the function is a matrix product."""
    name = operator_name(function)
    bias = None
    if name == "addmm" and len(args) == 3 and not kwargs:
        bias, *args = args
    elif function is functional.linear:
        bias = args[2] if len(args) > 2 else kwargs.get("bias")
    elif name not in _PRODUCTS:
        return None
    if len(args) < 2 or not isinstance(args[0], Tensor):
        return None
    return Operands(args[0], args[1], bias, function is not functional.linear)
