"""The values whose strides can be seen, by the caller or by an operator."""

from __future__ import annotations

import operator

import torch
from torch import fx

from fxquant.compat import torch_api
from fxquant.ir.ops import aten
from fxquant.ir.program import Program
from fxquant.ir.types import is_tensor

_READ_STRIDES = (
    *(aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter, aten._reshape_alias),
    *(aten.view, aten.view_as, aten._unsafe_view, aten.view_as_complex, aten.view_as_complex_copy),
    *(aten.sym_stride, aten.sym_storage_offset),
)


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return torch_api.returns_view(node.target)


def seen_values(program: Program) -> list[tuple[fx.Node, fx.Node]]:
    """(reader, value), the results first. The branches of a `cond` may hold any operator."""
    pairs = [(program.output_node, result) for result in program.results]
    for node in program.graph.nodes:
        if getattr(node.target, "overloadpacket", None) in _READ_STRIDES:
            pairs.append((node, node.args[0]))
        elif node.target is torch.ops.higher_order.cond:
            pairs += [(node, operand) for operand in node.args[3]]
    return [(reader, value) for reader, value in pairs if is_tensor(value)]


def base_of(node: fx.Node) -> fx.Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node
