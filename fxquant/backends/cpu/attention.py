"""Finds attention with its RoPE, its repeated KV heads and its cache append, and makes them one node."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fxquant.backends.cpu.nodes import OPERATOR, coding_of, holds_floats, make_native
from fxquant.backends.cpu.operator_variants import Product, find_products, find_rope
from fxquant.backends.lowering import STEP
from fxquant.ir import ops
from fxquant.ir.layers import grid_of
from fxquant.ir.ops import aten
from fxquant.ir.pattern import Op, match
from fxquant.ir.program import Event, Program, argument
from fxquant.ir.types import SAMPLES, axis_sizes, dtype_of, infer_node, rank_of, shape_of
from fxquant.kernels.attention import Attention
from fxquant.kernels.cache import CacheLayout, Entry, KVCache
from fxquant.kernels.rounding import Rounder, code_type

_CAT = aten.cat.default
_REPEAT = Op(aten.reshape.default, Op(aten.expand.default, Op(aten.unsqueeze.default, "x", 2), name="wide"))


class OpenCache(nn.Module):
    """Turns the graph's past tensors into a cache with room for this call's tokens."""

    def __init__(self, layout: CacheLayout) -> None:
        super().__init__()
        self.layout = layout

    def forward(self, ids: Tensor, past: Sequence[Tensor]) -> KVCache:
        return KVCache.resume(self.layout, past, ids.shape[1])


def close_cache(cache: KVCache, after: Any) -> list[Tensor]:
    """The present tensors. `after` only orders this call behind the appends."""
    cache.close()
    return cache.tensors()


def _unrepeated(node: Any) -> Any:
    found = match(_REPEAT, node)
    if found is None or rank_of(found["x"]) != 4 or rank_of(found["wide"]) != 5:
        return node
    return (
        found["x"]
        if all(axis_sizes(found["x"], axis) == axis_sizes(node, axis) for axis in (0, 2, 3))
        else node
    )


class Append(NamedTuple):
    place: int  # among the cached tensors
    fresh: fx.Node
    entry: Entry


def _find_append(program: Program, node: Any, cache_dtype: torch.dtype | None) -> Append | None:
    """`cat([past, fresh])`, with any encoding before it and decoding after it."""
    joined = node.args[0] if node.target in (ops.dequantize, ops.cache_decode) else node
    index = next((i for i, (_, present) in enumerate(program.cache_pairs) if present is joined), None)
    if (
        index is None
        or joined.target is not _CAT
        or argument(joined, "dim") % 4 != 2
        or len(joined.args[0]) != 2
    ):
        return None
    (past, fresh), (_, heads, _, width) = joined.args[0], shape_of(node)
    if (
        past is not program.cache_pairs[index][0]
        or not heads
        or not width
        or axis_sizes(fresh, 2) != axis_sizes(program.placeholders[0], 1)
    ):
        return None
    if joined is node:
        return Append(index, fresh, Entry(heads, width, cache_dtype or dtype_of(node)))
    rounder = None
    if (fresh.target, node.target) == (ops.quantize, ops.dequantize):
        coding = coding_of(program, node)
        rounder = Rounder.static(coding, width) if coding and coding == coding_of(program, fresh) else None
    elif (fresh.target, node.target) == (ops.cache_encode, ops.cache_decode):
        grid = grid_of(node)
        is_known = code_type(grid) is not None and grid.has_zero_point != grid.symmetric
        rounder = Rounder.dynamic(grid, 4, width) if is_known else None
    if rounder is None or rounder.span < width:
        return None
    return Append(index, fresh.args[0], Entry(heads, width, dtype_of(joined), rounder))


class AttentionSite(NamedTuple):
    call: Product
    appends: tuple[Append | None, ...]


def _find_site(program: Program, call: Product, cache_dtype: torch.dtype | None) -> AttentionSite | None:
    query, key, value, mask = call.query, call.key, call.value, call.mask
    if not all(holds_floats(x) and rank_of(x) == 4 for x in (query, key, value)):
        return None
    if mask is not None and not (
        0 < rank_of(mask) <= 4 and (holds_floats(mask) or dtype_of(mask) is torch.bool)
    ):
        return None
    if shape_of(_unrepeated(key)) == shape_of(_unrepeated(value)):
        key, value = _unrepeated(key), _unrepeated(value)
    fits = all(axis_sizes(key, axis) == axis_sizes(value, axis) == axis_sizes(query, axis) for axis in (0, 3))
    if not fits or any(axis_sizes(key, axis) != axis_sizes(value, axis) for axis in (1, 2)):
        return None
    if any(
        heads % kv_heads for heads, kv_heads in zip(axis_sizes(query, 1), axis_sizes(key, 1), strict=True)
    ):
        return None
    if any(axis_sizes(query, axis) != axis_sizes(call.node, axis) for axis in range(4)):
        return None
    appends = tuple(_find_append(program, x, cache_dtype) for x in (key, value))
    return AttentionSite(call._replace(key=key, value=value), appends)


def _replace(site: AttentionSite, cache: fx.Node | None) -> None:
    call, entries = site.call, None
    query, key, value = call.query, call.key, call.value
    if cache is not None and site.appends[0] and site.appends[1]:
        key, value = site.appends[0].fresh, site.appends[1].fresh
        entries = (site.appends[0].place, site.appends[1].place)
    turned_query, turned_key = find_rope(query), find_rope(key)
    angles: tuple[Any, ...] = (None, None)
    if (
        turned_query
        and turned_key
        and turned_query[1:] == turned_key[1:]
        and axis_sizes(query, 2) == axis_sizes(key, 2)
    ):
        query, key, angles = turned_query.x, turned_key.x, turned_key[1:]
    kernel = Attention(call.scale, call.causal, call.softcap, entries)
    make_native(call.node, kernel, query, key, value, call.mask, *angles, cache)


def select(program: Program, cache_dtype: torch.dtype | None) -> None:
    sites = [site for call in find_products(program) if (site := _find_site(program, call, cache_dtype))]
    cached = [
        site
        for site in sites
        if all(site.appends) and (site.call.mask is None or rank_of(site.call.mask) == 4)
    ]
    appends = sorted((append for site in cached for append in site.appends if append), key=lambda a: a.place)
    if program.cache_pairs and _covers_cache(program, cached, appends):
        _own_cache(program, cached, CacheLayout(tuple(append.entry for append in appends)))
    elif program.cache_pairs:
        detail = "not every layer's attention is one that a kernel knows, so PyTorch keeps the cache"
        program.events.append(Event(STEP, "skipped", "the KV cache", detail))
    for site in sites:
        # Keys of another length than the queries may grow with every call, and each length needs a plan.
        is_steady = (
            axis_sizes(site.call.key, 2) == axis_sizes(site.call.query, 2) or shape_of(site.call.key)[2]
        )
        if is_steady and not OPERATOR.has(site.call.node):
            _replace(site, None)
    program.prune()


def _covers_cache(program: Program, sites: list[AttentionSite], appends: list[Append]) -> bool:
    """Whether each cached tensor is appended to by one of `sites`, and read by nothing else."""
    if [append.place for append in appends] != list(range(len(program.cache_pairs))):
        return False
    ends = {program.output_node, *(node for site in sites for node in (site.call.node, *site.call.steps))}
    between = (
        ops.dequantize,
        ops.cache_decode,
        aten.unsqueeze.default,
        aten.expand.default,
        aten.reshape.default,
    )

    def reaches_only_ends(node: fx.Node) -> bool:
        return all(
            user in ends or (user.target in between and reaches_only_ends(user)) for user in node.users
        )

    return all(
        all(user is present or user.target is aten.sym_size.int for user in past.users)
        and reaches_only_ends(present)
        for past, present in program.cache_pairs
    )


def _own_cache(program: Program, sites: list[AttentionSite], layout: CacheLayout) -> None:
    ids, mask = program.placeholders[:2]
    pasts = [past for past, _ in program.cache_pairs]
    first = next(node for node in program.graph.nodes if node.op.startswith("call_"))
    batch, fresh, total = (
        program.insert_before(first, aten.sym_size.int, *where) for where in ((ids, 0), (ids, 1), (mask, 1))
    )
    length = infer_node(program, program.insert_before(first, operator.sub, total, fresh))
    for size in [user for past in pasts for user in past.users if user.target is aten.sym_size.int]:
        program.replace(size, length if size.args[1] == 2 else infer_node(program, batch))
    program.modules["open_cache"] = OpenCache(layout)
    with program.graph.inserting_after(length):
        cache = program.graph.call_module("open_cache", (ids, pasts))
    untyped = (None,) * len(program.signature.probes)
    SAMPLES.set(cache, untyped)
    for site in sites:
        _replace(site, cache)
    output, results = program.output_node, program.results
    closed = program.insert_before(output, close_cache, cache, results)
    present = [program.insert_before(output, operator.getitem, closed, index) for index in range(len(pasts))]
    for node in (closed, *present):
        SAMPLES.set(node, untyped)
    output.args = ([*results, *present],)
    inputs, kept = program.signature.inputs, len(program.placeholders) - len(pasts)
    retyped = [
        dataclasses.replace(old, dtype=new.dtype)
        for old, new in zip(inputs[kept:], layout.entries, strict=True)
    ]
    program.signature = dataclasses.replace(program.signature, inputs=(*inputs[:kept], *retyped))
