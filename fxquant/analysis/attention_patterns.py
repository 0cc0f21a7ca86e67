"""Recognizes attention in the ways that models write it, with its repeated KV heads and its cache.

A backend puts a kernel of its own in the place of what is found. Tensors are [batch, heads, tokens, width].
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import fx

from fxquant.analysis.casts import holds_floats, uncast
from fxquant.ir import ops
from fxquant.ir.dataflow import value_users
from fxquant.ir.ops import aten
from fxquant.ir.pattern import Op, match
from fxquant.ir.program import Program, StateNodes, argument
from fxquant.ir.types import axis_sizes, dtype_of, rank_of, shape_of

_MUL, _DIV, _MATMUL = aten.mul.Tensor, aten.div.Tensor, aten.matmul.default
_REPEAT = Op(aten.reshape.default, Op(aten.expand.default, Op(aten.unsqueeze.default, "x", 2), name="wide"))
_DECODERS = (ops.dequantize, ops.cache_decode)
_ON_THE_WAY = (*_DECODERS, aten.unsqueeze.default, aten.expand.default, aten.reshape.default)


class AttentionCall(NamedTuple):
    """softmax(cap(query @ key.mT * scale) + mask) @ value. Several query heads may share a head of keys."""

    node: fx.Node
    query: fx.Node
    key: fx.Node
    value: fx.Node
    mask: fx.Node | None
    scale: float | None
    causal: bool = False
    softcap: float = 0.0
    steps: tuple[fx.Node, ...] = ()  # the nodes on the way, which nothing else reads


def find_attention(program: Program) -> list[AttentionCall]:
    nodes = program.calls(aten.scaled_dot_product_attention.default, _MATMUL)
    found = (_written_out(node) if node.target is _MATMUL else _fused(node) for node in nodes)
    return list(
        filter(_has_usual_shapes, (_ungrouped(call) for call in found if call and _has_usual_types(call)))
    )


def _fused(node: fx.Node) -> AttentionCall | None:
    names = ("query", "key", "value", "attn_mask", "scale", "is_causal")
    call = AttentionCall(node, *(argument(node, name) for name in names))
    is_fixed = not (isinstance(call.scale, fx.Node) or isinstance(call.causal, fx.Node))
    return call if is_fixed and not argument(node, "dropout_p") else None


class _Walk:
    """Goes up a chain of nodes by their first arguments."""

    def __init__(self, start: fx.Node) -> None:
        self.steps = [start]

    def take(self, *targets: object) -> fx.Node | None:
        """Steps to the next node, casts aside, if it calls one of `targets`."""
        node = self.steps[-1].args[0]
        while isinstance(node, fx.Node) and uncast(node) is not node:
            self.steps.append(node)
            node = node.args[0]
        if not isinstance(node, fx.Node) or node.target not in targets or "alpha" in node.kwargs:
            return None
        self.steps.append(node)
        return node

    def take_factors(self) -> float | None:
        """The product of the numbers that the next nodes multiply by; None if one is no number."""
        factor = 1.0
        while node := self.take(_MUL, _DIV):
            if not isinstance(node.args[1], (int, float)) or not node.args[1]:
                return None
            factor *= node.args[1] if node.target is _MUL else 1 / node.args[1]
        return factor


def _written_out(node: fx.Node) -> AttentionCall | None:
    walk = _Walk(node)
    softmax = walk.take(aten.softmax.int)
    if softmax is None or rank_of(softmax) != 4 or argument(softmax, "dim") % 4 != 3:
        return None
    masking, scale, softcap = walk.take(aten.add.Tensor), walk.take_factors(), 0.0
    if scale and walk.take(aten.tanh.default):
        softcap, inner = scale, walk.take_factors()
        scale = None if inner is None else inner * softcap
    scores = walk.take(_MATMUL)
    if not scale or scores is None or (masking and not holds_floats(masking.args[1])):
        return None
    flipped = argument(scores, "other")
    if flipped.target is not aten.transpose.int or {axis % 4 for axis in flipped.args[1:]} != {2, 3}:
        return None
    steps = (*walk.steps[1:], flipped)
    if any(len(step.users) > 1 for step in steps):
        return None
    query, key, value = argument(scores, "self"), flipped.args[0], argument(node, "other")
    mask = None if masking is None else argument(masking, "other")
    return AttentionCall(node, query, key, value, mask, scale, False, softcap, steps)


def _has_usual_types(call: AttentionCall) -> bool:
    if not all(holds_floats(x) and rank_of(x) == 4 for x in (call.query, call.key, call.value)):
        return False
    mask = call.mask
    return mask is None or (0 < rank_of(mask) <= 4 and (holds_floats(mask) or dtype_of(mask) is torch.bool))


def _ungrouped(call: AttentionCall) -> AttentionCall:
    """With the keys and values from before their heads were repeated."""
    key, value = _unrepeated(call.key), _unrepeated(call.value)
    return call._replace(key=key, value=value) if shape_of(key) == shape_of(value) else call


def _unrepeated(node: fx.Node) -> fx.Node:
    found = match(_REPEAT, node)
    if found is None or rank_of(found["x"]) != 4 or rank_of(found["wide"]) != 5:
        return node
    return found["x"] if _agree(found["x"], node, (0, 2, 3)) else node


def _agree(a: fx.Node, b: fx.Node, axes: Sequence[int] = range(4)) -> bool:
    return all(axis_sizes(a, axis) == axis_sizes(b, axis) for axis in axes)


def _has_usual_shapes(call: AttentionCall) -> bool:
    heads = zip(axis_sizes(call.query, 1), axis_sizes(call.key, 1), strict=True)
    return (
        _agree(call.key, call.value)
        and _agree(call.query, call.node)
        and _agree(call.query, call.key, (0, 3))
        and not any(of_query % of_key for of_query, of_key in heads)
    )


class CacheAppend(NamedTuple):
    """`read = decode(cat([past, stored]))`. Without quantization there is no decoding."""

    nodes: StateNodes
    stored: fx.Node  # the new tokens, as the cache holds them
    read: fx.Node

    @property
    def floats(self) -> fx.Node:
        """The new tokens before any encoding."""
        return self.stored if self.read is self.nodes.present else self.stored.all_input_nodes[0]


class CachedAttention(NamedTuple):
    call: AttentionCall
    keys: CacheAppend
    values: CacheAppend


def kv_cache(program: Program) -> list[StateNodes]:
    return [nodes for nodes in program.states if nodes.state.kind in ("key", "value")]


def find_cached(program: Program, calls: Sequence[AttentionCall]) -> list[CachedAttention] | None:
    """`with_own_cache`, if those calls hold all of the KV cache."""
    found = with_own_cache(program, calls)
    return found if 2 * len(found) == len(kv_cache(program)) else None


def with_own_cache(program: Program, calls: Sequence[AttentionCall]) -> list[CachedAttention]:
    """The calls that append to keys and values of the cache which nothing else reads."""
    cache = {nodes.present: nodes for nodes in kv_cache(program)}
    found = []
    for call in calls:
        keys, values = (_find_append(program, cache, read) for read in (call.key, call.value))
        if keys and values and keys.nodes != values.nodes and (call.mask is None or rank_of(call.mask) == 4):
            ends = {program.output_node, call.node, *call.steps}
            if _is_private(keys.nodes, ends) and _is_private(values.nodes, ends):
                found.append(CachedAttention(call, keys, values))
    return found


def _is_private(nodes: StateNodes, ends: set[fx.Node]) -> bool:
    def reaches_only_ends(node: fx.Node) -> bool:
        return all(
            user in ends or (user.target in _ON_THE_WAY and reaches_only_ends(user)) for user in node.users
        )

    return value_users(nodes.past) == [nodes.present] and reaches_only_ends(nodes.present)


def _find_append(program: Program, cache: dict[fx.Node, StateNodes], read: fx.Node) -> CacheAppend | None:
    present = read.all_input_nodes[0] if read.target in _DECODERS else read
    if present not in cache or present.target is not aten.cat.default:
        return None
    nodes, (*pasts, stored) = cache[present], argument(present, "tensors")
    if pasts != [nodes.past] or argument(present, "dim") % 4 != nodes.state.axis:
        return None
    ids = program.placeholders[0]  # of a causal language model, or of an encoder-decoder's step
    return CacheAppend(nodes, stored, read) if axis_sizes(stored, 2) == axis_sizes(ids, 1) else None
