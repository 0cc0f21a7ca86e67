"""Makes attention, with its RoPE and its cache append, one native node."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence

import torch
from torch import Tensor, fx, nn

from fxquant.analysis.attention_patterns import (
    AttentionCall,
    CacheAppend,
    CachedAttention,
    find_attention,
    find_cached,
    kv_cache,
)
from fxquant.analysis.rope import shared_rope
from fxquant.backends.cpu.nodes import OPERATOR, coding_of, make_native
from fxquant.backends.lowering import STEP
from fxquant.ir import ops
from fxquant.ir.layers import grid_of
from fxquant.ir.ops import aten
from fxquant.ir.program import Event, Program, StateNodes
from fxquant.ir.signature import KV_AXIS
from fxquant.ir.types import SAMPLES, axis_sizes, dtype_of, infer_node, rank_of, shape_of
from fxquant.kernels.attention import Attention
from fxquant.kernels.cache import CacheLayout, Entry, KVCache
from fxquant.kernels.rounding import Rounder, code_type

OPEN_CACHE = "open_cache"  # the name of a program's `OpenCache`, if kernels keep its KV cache


class OpenCache(nn.Module):
    """Turns the graph's past keys and values into a cache with room for this call's tokens."""

    def __init__(self, layout: CacheLayout) -> None:
        super().__init__()
        self.layout = layout

    def forward(self, ids: Tensor, past: Sequence[Tensor], length: int) -> KVCache:
        return KVCache.resume(self.layout, past, length, ids.shape[1])


def close_cache(cache: KVCache, after: object) -> list[Tensor]:
    """The present tensors. `after` only orders this call behind the appends."""
    cache.close()
    return cache.tensors()


def select(program: Program, cache_dtype: torch.dtype | None) -> None:
    calls = find_attention(program)
    if kv_cache(program) and not _take_cache(program, find_cached(program, calls), cache_dtype):
        detail = "not every layer's attention is one that a kernel knows, so PyTorch keeps the cache"
        program.events.append(Event(STEP, "skipped", "the KV cache", detail))
    for call in calls:
        # Keys of another length than the queries may grow with every call, and each length needs a plan.
        is_steady = axis_sizes(call.key, 2) == axis_sizes(call.query, 2) or shape_of(call.key)[2]
        if is_steady and not OPERATOR.has(call.node):
            _replace(call)
    program.prune()


def _replace(
    call: AttentionCall, cache: fx.Node | None = None, entries: tuple[int, int] | None = None
) -> None:
    query, key, cos, sin = call.query, call.key, None, None
    if ropes := shared_rope(query, key):
        (query, cos, sin), (key, _, _) = ropes
    kernel = Attention(call.scale, call.causal, call.softcap, entries)
    make_native(call.node, kernel, query, key, call.value, call.mask, cos, sin, cache)


def _entry(program: Program, append: CacheAppend, cache_dtype: torch.dtype | None) -> Entry | None:
    """How a kernel stores these keys or values, if it can."""
    (state, _, present), stored, read = append
    _, heads, _, width = shape_of(read)
    if not heads or not width:
        return None
    if read is present:
        return Entry(heads, width, cache_dtype or dtype_of(read), window=state.window)
    rounder = None
    if (stored.target, read.target) == (ops.quantize, ops.dequantize):
        coding = coding_of(program, read)
        rounder = Rounder.static(coding, width) if coding and coding == coding_of(program, stored) else None
    elif (stored.target, read.target) == (ops.cache_encode, ops.cache_decode):
        grid = grid_of(read)
        is_known = code_type(grid) is not None and grid.has_zero_point != grid.symmetric
        rounder = Rounder.dynamic(grid, 4, width) if is_known else None
    if rounder is None or rounder.span < width:
        return None
    return Entry(heads, width, dtype_of(present), rounder, state.window)


def _take_cache(
    program: Program, cached: list[CachedAttention] | None, cache_dtype: torch.dtype | None
) -> bool:
    """Hands the whole KV cache to the kernels, or none of it."""
    if cached is None:
        return False
    states = kv_cache(program)
    appends = {append.nodes: append for _, *both in cached for append in both}
    entries = [entry for nodes in states if (entry := _entry(program, appends[nodes], cache_dtype))]
    if len(entries) < len(states):
        return False
    cache = _open(program, states, CacheLayout(tuple(entries)))
    for call, keys, values in cached:
        on_new_tokens = call._replace(key=keys.floats, value=values.floats)  # the kernel does any encoding
        _replace(on_new_tokens, cache, (states.index(keys.nodes), states.index(values.nodes)))
    output = program.output_node
    closed = _untyped(program, program.insert_before(output, close_cache, cache, program.results))
    for index, nodes in enumerate(states):
        present = program.insert_before(output, operator.getitem, closed, index)
        output.replace_input_with(nodes.present, _untyped(program, present))
    dtypes = {nodes.state.name: entry.dtype for nodes, entry in zip(states, entries, strict=True)}
    inputs = (dataclasses.replace(x, dtype=dtypes.get(x.name, x.dtype)) for x in program.signature.inputs)
    program.signature = dataclasses.replace(program.signature, inputs=tuple(inputs))
    return True


def _open(program: Program, states: Sequence[StateNodes], layout: CacheLayout) -> fx.Node:
    """The node of the open cache. Nothing else reads the past tensors then, not even for their sizes."""
    ids = program.placeholders[0]  # or hidden states, which also start with the batch and the length
    pasts = [nodes.past for nodes in states]
    totals = axis_sizes(states[0].present, KV_AXIS)
    axes = {axis_sizes(x, axis): (x, axis) for x in program.placeholders[::-1] for axis in range(rank_of(x))}
    extra = int(totals not in axes)  # sparse attention's mask has one more entry
    mask = axes[tuple(size + extra for size in totals)]
    first = next(node for node in program.graph.nodes if node.op.startswith("call_"))
    batch, fresh, total = (
        program.insert_before(first, aten.sym_size.int, *where) for where in ((ids, 0), (ids, 1), mask)
    )
    if extra:
        total = program.insert_before(first, operator.sub, total, extra)
    length = infer_node(program, program.insert_before(first, operator.sub, total, fresh))
    for size in [user for past in pasts for user in past.users if user.target is aten.sym_size.int]:
        program.replace(size, length if size.args[1] == KV_AXIS else infer_node(program, batch))
    program.modules[OPEN_CACHE] = OpenCache(layout)
    with program.graph.inserting_after(length):
        return _untyped(program, program.graph.call_module(OPEN_CACHE, (ids, pasts, length)))


def _untyped(program: Program, node: fx.Node) -> fx.Node:
    SAMPLES.set(node, (None,) * len(program.signature.probes))
    return node
