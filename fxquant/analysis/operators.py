"""Names for the operators between the layers, by which reports and rules know them."""

from __future__ import annotations

import collections

from torch import fx

from fxquant.analysis.integer_graph import keeps_grid
from fxquant.compat.torch_api import operator_name
from fxquant.ir import ops
from fxquant.ir.annotations import module_of
from fxquant.ir.dataflow import reach, value_users
from fxquant.ir.layers import kind_of
from fxquant.ir.program import Program
from fxquant.ir.types import is_float


def operator_names(program: Program) -> dict[fx.Node, str]:
    """For each call that computes new floats from the inputs: its module's path, then a name such as "cat" or "add_1".

    Quantizing adds and drops no such call but ReLUs, so a frozen program has the same names as its float one.
    """
    flowing, names, counts = set(reach(program.placeholders, value_users)), {}, collections.Counter[str]()
    for node in program.graph.nodes:
        if node not in flowing or node.op != "call_function" or node.target in ops.REFERENCE:
            continue
        if is_float(node) and not kind_of(node) and not keeps_grid(node):
            stem = f"{module_of(node)}.{operator_name(node.target)}".lstrip(".")
            names[node] = f"{stem}_{counts[stem]}" if counts[stem] else stem
            counts[stem] += 1
    return names
