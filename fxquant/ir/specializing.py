"""A program for inputs of one shape, in which nothing is left to compute from sizes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import torch
from torch import fx

from fxquant.ir import onnx_ops, ops
from fxquant.ir.interpreter import Interpreter
from fxquant.ir.layers import LAYER_OPS
from fxquant.ir.ops import aten
from fxquant.ir.program import Program
from fxquant.ir.types import infer_node, infer_types, is_tensor, samples_of

_FOLLOW_VALUES = (
    *(aten.item.default, aten._local_scalar_dense.default, aten.nonzero.default, aten.masked_select.default),
    *(onnx_ops.item, onnx_ops.nonzero),
)


def specialized(program: Program, sizes: Mapping[str, int]) -> Program:
    """A copy for these `sizes` of all its dimensions. Where sizes may follow values, it stays as it is."""
    if any(
        node.target in _FOLLOW_VALUES or isinstance(node.target, onnx_ops.Foreign)
        for node in program.graph.nodes
    ):
        return program
    program = program.copy()
    inputs = tuple(
        dataclasses.replace(entry, dims=tuple(sizes.get(str(dim), dim) for dim in entry.dims), broadcasts=())
        for entry in program.signature.inputs
    )
    program.signature = dataclasses.replace(
        program.signature, inputs=inputs, probes=({}, {}), guards=(), layouts=()
    )
    infer_types(program)

    def as_number(source: fx.Node) -> fx.node.Argument:
        sample = samples_of(source)[0]
        return sample if isinstance(sample, int | float) else source

    for node in list(program.graph.nodes):
        if node.op == "call_function":
            node.args, node.kwargs = fx.node.map_arg((node.args, node.kwargs), as_number)
            if is_tensor(node) and _is_constant(program, node):
                value = Interpreter(program).evaluate(node, {})
                program.replace(node, infer_node(program, program.add_weight(node.name, value.contiguous())))
    program.prune()
    return program


def _is_constant(program: Program, node: fx.Node) -> bool:
    """Our own operators stay, since they say what is quantized."""
    if node.target in ops.REFERENCE or node.target in LAYER_OPS:
        return False
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return not is_random and all(program.constant(source) is not None for source in node.all_input_nodes)
