"""Removes the quantize and dequantize operators that do no work. The results stay the same, bit for bit."""

from __future__ import annotations

import torch
from torch import fx

from fxquant.ir import ops
from fxquant.ir.dataflow import CLAMPS, LAYOUT_OPS, sole_user
from fxquant.ir.layers import grid_of, params_of, same_params
from fxquant.ir.ops import aten
from fxquant.ir.pattern import Op, Rule, rewrite
from fxquant.ir.program import Program, argument
from fxquant.ir.runner import Context, Pass
from fxquant.numerics.grid import quantize

_MOVABLE = {aten.relu.default, *LAYOUT_OPS, aten.max_pool2d.default}


class FoldQDQ(Pass):
    """Its rules, until none fires:

    - Values stay in their codes through layout operators, max pooling and ReLU, unless all operators are quantized.
    - A clamp goes whose bounds are those of the grid after it.
    - Equal quantizations of one value are merged.
    """

    name = "fold_qdq"

    def run(self, program: Program, context: Context) -> None:
        before = _count(program)
        # Compilers for integer hardware look for Q and DQ around each operator, layout operators too.
        rules = [_DROP_CLAMP] if context.config.all_operators else [_STAY_IN_CODES, _DROP_CLAMP]
        while rewrite(program, rules) + _merge_duplicates(program):
            program.prune()
        if removed := before - _count(program):
            self.record(program, "changed", "the graph", f"{removed} of {before} operators removed")


def _count(program: Program) -> int:
    return len(list(program.calls(ops.quantize, ops.dequantize, ops.fake_quantize, *CLAMPS)))


def _merge_duplicates(program: Program) -> int:
    merged = 0
    for node in program.calls(ops.quantize, ops.dequantize, ops.fake_quantize):
        for other in list(node.all_input_nodes[0].users):
            is_earlier = other.target is node.target and other < node
            if is_earlier and (
                other.args == node.args or (node.target is ops.quantize and same_params(program, node, other))
            ):
                program.replace(node, other)
                merged += 1
                break
    return merged


def _code_of(program: Program, node: fx.Node, value: float) -> int:
    params = params_of(program, node).map(torch.Tensor.cpu)
    return int(quantize(torch.tensor(value), grid_of(node), params))


def _is_ordered(node: fx.Node) -> bool:
    """Whether one scale covers the tensor, and a greater code means a greater value."""
    grid = grid_of(node)
    return grid.scope == "tensor" and grid.format.is_integer and not (grid.signed_scale or grid.float_offset)


def _follows_layout(node: fx.Node) -> bool:
    """Its channels may then come last, and PyTorch's max pool counts such pixels in the codes' own type."""
    while node.target in (aten.max_pool2d.default, aten.relu.default, aten.clamp_min.default, ops.dequantize):
        node = node.all_input_nodes[0]
    return node.target in LAYOUT_OPS


def _stay_in_codes(program: Program, node: fx.Node, x: fx.Node) -> fx.Node | None:
    """quantize(f(dequantize(codes))) is f(codes), for no f or for layout operators, max pooling and ReLU."""
    chain: list[fx.Node] = []
    source = x
    while source.target in _MOVABLE:
        chain.append(source)
        source = source.all_input_nodes[0]
    if source.target is not ops.dequantize or not same_params(program, source, node):
        return None
    needs_order = any(step.target not in LAYOUT_OPS for step in chain)
    if (chain and grid_of(node).scope != "tensor") or (needs_order and not _is_ordered(node)):
        return None
    if any(step.target is aten.max_pool2d.default and _follows_layout(step) for step in chain):
        return None
    codes = source.all_input_nodes[0]
    for step in reversed(chain):
        if step.target is aten.relu.default:
            codes = program.insert_before(step, aten.clamp_min.default, codes, _code_of(program, node, 0.0))
        else:
            codes = program.insert_before(step, step.target, codes, *step.args[1:], **step.kwargs)
        if sole_user(step) is None:  # its other readers get the same codes, so the work is done once
            values = program.insert_before(step, ops.dequantize, codes, *source.args[1:])
            step.replace_all_uses_with(values)
    return codes


def _drop_clamp(program: Program, node: fx.Node, clamp: fx.Node, x: fx.Node) -> fx.Node | None:
    """Quantizing saturates, so a ReLU or ReLU6 whose bounds are the grid's own changes no code."""
    if not _is_ordered(node):
        return None
    low, high = 0.0, 6.0 if clamp.target is aten.relu6.default else torch.inf
    if clamp.target is aten.hardtanh.default:
        low, high = argument(clamp, "min_val"), argument(clamp, "max_val")
    grid = grid_of(node)
    if (_code_of(program, node, low), _code_of(program, node, high)) != (grid.lowest, grid.highest):
        return None
    node.update_arg(0, x)
    return node


_STAY_IN_CODES: Rule = (Op(ops.quantize, "x"), _stay_in_codes)
_DROP_CLAMP: Rule = (Op(ops.quantize, Op(CLAMPS, "x", name="clamp")), _drop_clamp)
