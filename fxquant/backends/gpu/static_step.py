"""A lowered decoder's step for one token, rewritten so that no size changes from step to step.

State that is appended to becomes a buffer of a fixed capacity. The attention kernel reads only the buffer's filled
part. Any other attention reads all of it, with the rest masked as later tokens are.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
import sys
from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor, fx

from fxquant.backends.gpu import attention
from fxquant.compat.torch_api import operator_name
from fxquant.ir import ops
from fxquant.ir.dataflow import (
    ATTENTION,
    LAYOUT_OPS,
    MATMULS,
    SOFTMAXES,
    SPLITS,
    reach,
    value_inputs,
    value_users,
)
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, StateNodes, argument
from fxquant.ir.signature import DecoderInputs, TensorType
from fxquant.ir.types import SAMPLES, axis_sizes, infer_node, is_tensor, rank_of, samples_of
from fxquant.models.lookahead import SplitDecoder

_SIZE = aten.sym_size.int
_LOOKUPS = (aten.embedding.default, aten.index.Tensor, aten.index_select.default, aten.gather.default)
# Attention is written with these, and its mask keeps the unused part of a buffer out of what they give.
_REDUCTIONS = {ATTENTION, *MATMULS, aten.max.dim, aten.amax.default, aten.einsum.default}
# These leave the tokens in their order, and give each a value of its own.
_BY_TOKEN = {
    *LAYOUT_OPS, *SPLITS, operator.getitem, aten.cat.default, aten.to.dtype, aten.baddbmm.default,
    aten.contiguous.default, aten.linear.default, aten.embedding.default, aten.rms_norm.default,
    aten.layer_norm.default, ops.dequantize, ops.cache_decode, ops.quantize, ops.fake_quantize, ops.hadamard,
    ops.kronecker,
    aten.copy.default,
}  # fmt: skip
_SIZED = {*LAYOUT_OPS, aten.new_empty.default, aten.new_zeros.default}
_SLICES = (aten.slice.Tensor, aten.slice_scatter.default)
_POINTWISE = ("where", "masked_fill", "and", "or")  # PyTorch does not tag every form of these


class NotStaticError(Exception):
    """Says what in the graph needs the cache's true size."""


def append(buffer: Tensor, axis: int, length: Tensor, new: Tensor) -> Tensor:
    return buffer.index_copy_(axis, length, new.to(buffer.dtype))


class StaticStep:
    """`split.body` takes the length as a tensor and then the buffers, and writes to those."""

    def __init__(self, lowered: Program) -> None:
        if not lowered.signature.states:
            raise NotStaticError("the model's graph has no cache")
        program = dataclasses.replace(lowered, modules={}).copy()
        program.modules, self.states = dict(lowered.modules), program.signature.states
        inputs, appended = DecoderInputs.of(program.placeholders), _appended(program)
        _read_sizes_off_inputs(program)
        with program.graph.inserting_after(inputs.logits_to_keep):
            length = program.graph.placeholder("cached_length")
        SAMPLES.set(length, (TensorType((1,), torch.int64),) * len(program.signature.probes))
        self.in_kernel = attention.select(program, length)
        self.reads_whole_buffers = len(self.in_kernel) < len(appended)
        for nodes in appended:
            if nodes.state not in self.in_kernel:
                _append_in_place(nodes, length)
        program.prune()
        cache = [length, *(nodes.past for nodes in appended)]
        self.split = SplitDecoder(program, program.to_graph_module(), cache, _in_body(program))
        _check_sizes(program, self.split)


def _appended(program: Program) -> list[StateNodes]:
    return [nodes for nodes in program.states if nodes.state.axis is not None]


def _read_sizes_off_inputs(program: Program) -> None:
    """Masks can then be computed without the state."""
    ids, mask, _, _ = DecoderInputs.of(program.placeholders)
    first = next(node for node in program.graph.nodes if node.op.startswith("call_"))
    old = list(program.calls(_SIZE))
    batch, fresh, total = (program.insert_before(first, _SIZE, *at) for at in ((ids, 0), (ids, 1), (mask, 1)))
    past = program.insert_before(first, operator.sub, total, fresh)
    known = {samples_of(infer_node(program, size)): size for size in (batch, fresh, total, past)}
    for size in old:
        if samples_of(size) in known:
            program.replace(size, known[samples_of(size)])


def _append_in_place(nodes: StateNodes, length: fx.Node) -> None:
    state, past, present = nodes
    parts = argument(present, "tensors") if present.target is aten.cat.default else []
    if parts[:-1] != [past] or value_users(past) != [present] or len(present.users) < 2:
        raise NotStaticError(f"it does more with {state.name} than append to it and read it")
    present.target, present.args, present.kwargs = append, (past, state.axis, length, parts[-1]), {}


def _in_body(program: Program) -> set[fx.Node]:
    """Only what follows the cache's length is computed ahead, but no lookup in a table: steps ahead may lie past its
    end, and a GPU does not recover from that."""
    mask = DecoderInputs.of(program.placeholders).attention_mask
    lookups = [
        node
        for node in program.calls(*_LOOKUPS)
        if mask not in [table := node.all_input_nodes[0], *reach([table], value_inputs)]
    ]
    ahead = {*reach([mask], _users)} - {*lookups, *reach(lookups, _users)}
    return {node for node in program.graph.nodes if node.op == "call_function"} - ahead


def _users(node: fx.Node) -> list[fx.Node]:
    return list(node.users)


def _check_sizes(program: Program, split: SplitDecoder) -> None:
    """Refuses a step that would change if its buffers and masks were longer."""
    probed = program.signature.probed
    total, units = probed("total"), [probed(name) for name in ("batch", "length", "kept")]

    def is_steady(sizes: Sequence[int]) -> bool:
        subsets = (part for count in range(4) for part in itertools.combinations(units, count))
        return any(
            len({Fraction(size, math.prod(factors)) for size, *factors in zip(sizes, *part, strict=True)})
            == 1
            for part in subsets
        )

    def spans_tokens(node: fx.Node) -> bool:
        tensors = [node] if is_tensor(node) else filter(is_tensor, _parts(node))
        axes = (axis_sizes(x, axis) for x in tensors for axis in range(rank_of(x)))
        return any(len(set(map(operator.sub, sizes, total))) == 1 for sizes in axes)

    for node in split.shared:
        axes = [axis_sizes(node, axis) for axis in range(rank_of(node))]
        if not all(is_steady(sizes) or sizes == total for sizes in axes):
            raise NotStaticError(f"a size of {_name(node)} follows the cache's length")
    spanning = {node for node in program.graph.nodes if node.op != "output" and spans_tokens(node)}
    lengths = {
        size for size in program.calls(_SIZE) if size.args[0] in spanning and not is_steady(samples_of(size))
    }
    lengths |= {*reach(lengths, lambda node: [user for user in node.users if _is_number(user)])}

    def sources(node: fx.Node) -> list[fx.Node]:
        return reach([node], value_inputs, lambda other: other not in spanning)

    for node in split.in_body:
        sizes = lengths.intersection(node.all_input_nodes)
        if _is_number(node) or not (sizes or spanning.intersection(node.all_input_nodes)):
            continue
        if sizes:
            is_safe = (
                node.target in _SIZED and node in spanning and all(samples_of(x) == total for x in sizes)
            )
        elif node.target in _SLICES:
            is_safe = node in spanning and _keeps_every_token(node, total)
        elif node.target is ATTENTION or node.target in SOFTMAXES:
            is_safe = any(x in split.shared and x in spanning for x in sources(node))  # it has a mask
        elif node.op == "call_module" or node.target is append or node.target in _REDUCTIONS:
            is_safe = True
        else:
            is_safe = node in spanning and (node.target in _BY_TOKEN or _is_pointwise(node))
        if not is_safe:
            raise NotStaticError(f"{_name(node)} depends on the cache's length")


def _keeps_every_token(node: fx.Node, total: Sequence[int]) -> bool:
    """Of a slice. One may leave out what was put beside the tokens, as attention's sinks are."""
    source, axis = node.all_input_nodes[0], argument(node, "dim")
    if len(set(map(operator.sub, axis_sizes(source, axis), total))) > 1:
        return True
    start, end = argument(node, "start") or 0, argument(node, "end")
    is_open = end is None or (isinstance(end, int) and not 0 <= end < sys.maxsize)
    return isinstance(start, int) and start >= 0 and is_open and axis_sizes(node, axis)[0] >= total[0]


def _parts(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.target is operator.getitem]


def _is_number(node: fx.Node) -> bool:
    return node.op != "output" and isinstance(samples_of(node)[0], (int, float))


def _is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or operator_name(node.target) in _POINTWISE


def _name(node: fx.Node) -> str:
    return operator_name(node.target) or node.name
