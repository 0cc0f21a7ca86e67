"""Where queries and keys can be rotated: after their positions are applied, before the keys are cached."""

from __future__ import annotations

from dataclasses import dataclass

from torch import fx

from fxquant.analysis.layers import cache_appends, find_layers
from fxquant.analysis.residual import moved_axis
from fxquant.ir.annotations import module_of
from fxquant.ir.dataflow import ATTENTION, LAYOUT_OPS, value_users
from fxquant.ir.ops import aten
from fxquant.ir.program import Program
from fxquant.ir.types import rank_of


@dataclass(frozen=True)
class QueryKeySite:
    name: str
    edges: tuple[tuple[fx.Node, fx.Node], ...]  # (reader, value), each with the head's channels last
    obstacle: str | None = None


def query_key_sites(program: Program) -> list[QueryKeySite]:
    written_out = [
        node
        for node, layer in find_layers(program).items()
        if layer.kind == "matmul" and layer.name.endswith("scores")
    ]
    appends = dict(cache_appends(program))
    return [_site(node, appends) for node in sorted([*program.calls(ATTENTION), *written_out])]


def _site(node: fx.Node, appends: dict[fx.Node, fx.Node]) -> QueryKeySite:
    name = module_of(node) or node.name
    query = node.all_input_nodes[0]
    reader, key, axis = node, node.all_input_nodes[1], -1 if node.target is ATTENTION else -2
    edge = (reader, key) if axis == -1 else None
    if len(set(node.args[:3])) < len(node.args[:3]):
        return QueryKeySite(name, (), "its queries, keys and values are not separate")
    # Going back through repeats and transposes finds the cache, so that it holds rotated keys.
    while (key.target in LAYOUT_OPS or key.target is aten.to.dtype) and value_users(key) == [reader]:
        source = key.all_input_nodes[0]
        fitting = [a for a in range(-rank_of(source), 0) if moved_axis(key, a) == axis]
        if not fitting:
            break
        reader, key, axis = key, source, fitting[0]
        edge = edge or ((reader, key) if axis == -1 else None)
    if (
        key in appends
        and axis == -1
        and all(user is reader or user.op == "output" for user in value_users(key))
    ):
        edge = (key, appends[key])
    if edge is None:
        return QueryKeySite(name, (), "its keys never have their channels last")
    return QueryKeySite(name, ((node, query), edge))
