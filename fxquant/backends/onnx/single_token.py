"""A classifier reads one token of its last block, so the layers after the last attention need compute no other."""

from __future__ import annotations

from torch import fx

from fxquant.frontends.onnx.loading import LAST_INDEX
from fxquant.ir import ops
from fxquant.ir.annotations import Annotation
from fxquant.ir.layers import grid_of
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument
from fxquant.ir.types import infer_types, is_tensor, rank_of, same_type

COPY_OF = Annotation[str]("copy_of")

_ROUNDINGS = (ops.quantize, ops.dequantize, ops.fake_quantize)
_UNARY = (aten.linear.default, aten.gelu.default, aten.relu.default, aten.silu.default)
_TRANSFORMS = (ops.hadamard, ops.kronecker)
_NORMS = (aten.layer_norm.default, aten.rms_norm.default)
_BINARY = (aten.add.Tensor, aten.mul.Tensor)


def pick_early(program: Program) -> None:
    """Moves each choice of one token in front of the operators that treat tokens apart. The results stay the same."""
    for pick in program.calls(aten.select.int):
        x = pick.all_input_nodes[0]
        axis, index = argument(pick, "dim") % rank_of(x), argument(pick, "index")
        if type(index) is not int or axis == rank_of(x) - 1:
            continue
        region = {pick}
        for node in reversed(program.graph.nodes):
            if (
                node.users
                and region.issuperset(node.users)
                and _is_read_by_token(node)
                and _token_operands(node)
            ):
                region.add(node)
        if any(node.target is aten.linear.default for node in region):
            pick.args = (_narrowed(program, x, region, (axis, index, index + 1 or LAST_INDEX), {}), axis, 0)
            program.prune()
            infer_types(program)


def _is_read_by_token(node: fx.Node) -> bool:
    return all(user.target is aten.select.int or node in _token_operands(user) for user in node.users)


def _token_operands(node: fx.Node) -> list[fx.Node]:
    """The operands that hold the tokens, if the node treats each token apart."""
    if node.target in _BINARY:
        operands = [x for x in node.all_input_nodes if is_tensor(x) and rank_of(x) > 1]
        return operands if all(same_type(x, node) for x in operands) else []
    if node.target in _ROUNDINGS:
        grid = grid_of(node)
        is_per_token = grid.scope == "token" and grid.axes == (-1,)
        is_apart = is_per_token or (grid.scope == "tensor" and node.target is not ops.fake_quantize)
    elif node.target in _NORMS:
        is_apart = len(argument(node, "normalized_shape")) == 1
    else:
        is_apart = node.target in (*_UNARY, *_TRANSFORMS)
    return [node.all_input_nodes[0]] if is_apart else []


def _narrowed(
    program: Program, node: fx.Node, region: set[fx.Node], span: tuple[int, ...], made: dict[fx.Node, fx.Node]
) -> fx.Node:
    if node not in made:
        # A slice between a layer and its rounded input would cost the layer its integer kernel.
        operands = _token_operands(node) if node in region or node.target in _ROUNDINGS[1:] else []
        if operands:
            cut = {x: _narrowed(program, x, region, span, made) for x in operands}
            with program.graph.inserting_after(node):
                made[node] = program.graph.node_copy(node, lambda x: cut.get(x, x))
            COPY_OF.set(made[node], COPY_OF.get(node, node.name))
        else:
            made[node] = program.insert_after(node, aten.slice.Tensor, node, *span)
    return made[node]
