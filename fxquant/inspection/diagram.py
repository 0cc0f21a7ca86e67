"""A frozen graph as the report draws it: in blocks, without the plumbing, with coordinates from Graphviz.

Graphviz sees only numbered boxes. So no name reaches it, and equal blocks share one layout.
"""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Sequence

import torch
from torch import fx

from fxquant.analysis.blocks import find_blocks
from fxquant.analysis.scale_groups import find_scale_groups
from fxquant.config.fields import JsonObject
from fxquant.inspection.dry_run import META, without_values
from fxquant.inspection.graphs import ROUNDING_OPS, laid_out, operator_of, type_of
from fxquant.ir import ops
from fxquant.ir.annotations import module_of
from fxquant.ir.dataflow import LAYOUT_OPS, SPLITS, is_part, value_inputs
from fxquant.ir.layers import CACHE, LAYER, grid_of, kind_of, layer_of, weight_of
from fxquant.ir.ops import aten
from fxquant.ir.program import Program
from fxquant.ir.types import dtype_of, infer_node, is_float, is_tensor, sample_shape

_PLUMBING = {*LAYOUT_OPS, *SPLITS, aten.to.dtype}
_POINTS = 72  # in an inch, Graphviz's unit
_LETTER = 6.6  # the width of one, in the page's font
_LONGEST_LABEL = 34


def diagram(frozen: Program) -> JsonObject:
    sources = _drawn_sources(frozen)
    calls = [node for node in frozen.graph.nodes if node.op == "call_function"]
    blocks = [[node for node in block if node in sources] for block in find_blocks(calls)]
    # A layer's input is rounded in the layer's own block, wherever the cut fell.
    for block, following in itertools.pairwise(blocks):
        while block and block[-1].target in ROUNDING_OPS:
            following.insert(0, block.pop())
    blocks = [block for block in blocks if block]
    place = {node: index for index, block in enumerate(blocks) for node in block}
    results = {source for result in frozen.results for source in _through(result, sources)}
    return {
        "blocks": [_block(index, block, sources, place, results) for index, block in enumerate(blocks)],
        "groups": _scale_groups(frozen),
    }


def _drawn_sources(program: Program) -> dict[fx.Node, list[fx.Node]]:
    """The nodes that carry activations, each with those that feed it. Masks, positions and shapes are left out."""
    pasts = {nodes.past for nodes in program.states}
    carriers: set[fx.Node] = set()
    drawn: dict[fx.Node, list[fx.Node]] = {}
    for node in program.graph.nodes:
        if node.op == "placeholder":
            if is_float(node) and node not in pasts:
                carriers.add(node)
                drawn[node] = []
        elif node.op == "call_function" and (kind_of(node) or not carriers.isdisjoint(value_inputs(node))):
            carriers.add(node)
            if is_tensor(node) and node.target not in _PLUMBING and not is_part(node):
                earlier = (
                    x for source in value_inputs(node) if source in carriers for x in _through(source, drawn)
                )
                drawn[node] = list(dict.fromkeys(earlier))
    return drawn


def _through(node: object, drawn: dict[fx.Node, list[fx.Node]]) -> list[fx.Node]:
    """The node, or the nearest drawn one before it."""
    while isinstance(node, fx.Node) and node not in drawn:
        node = next(iter(value_inputs(node)), None)
    return [node] if isinstance(node, fx.Node) else []


def _block(
    index: int,
    nodes: list[fx.Node],
    sources: dict[fx.Node, list[fx.Node]],
    place: dict[fx.Node, int],
    results: set[fx.Node],
) -> JsonObject:
    names = [layer_of(node).name for node in nodes if LAYER.has(node)]
    title = ".".join(os.path.commonprefix([name.split(".") for name in names]))
    outside = list(dict.fromkeys(x for node in nodes for x in sources[node] if place.get(x) != index))
    boxes = [_entry(node, place.get(node)) for node in outside] + [_box(node, title) for node in nodes]
    numbers = {node: number for number, node in enumerate([*outside, *nodes])}
    edges = [(numbers[x], numbers[node], _is_codes(x)) for node in nodes for x in sources[node]]
    for node in (node for node in nodes if node in results):
        edges.append((numbers[node], len(boxes), False))
        boxes.append({"role": "port", "label": "output", "hint": type_of(node)})
    sizes = tuple(map(_size, boxes))
    width, height, centres, curves = _layout(sizes, tuple(edge[:2] for edge in edges))
    return {
        "title": title or ", ".join(names[:2]) + (", …" if len(names) > 2 else "") or "operators",
        "layers": list(dict.fromkeys(names)),
        "width": width,
        "height": height,
        "nodes": [
            box | {"box": [*centre, *size]} for box, centre, size in zip(boxes, centres, sizes, strict=True)
        ],
        "edges": [{"points": curves[a, b], "codes": is_codes} for a, b, is_codes in edges],
    }


def _is_codes(node: fx.Node) -> bool:
    return not dtype_of(node).is_floating_point


def _entry(node: fx.Node, block: int | None) -> JsonObject:
    label = str(node.name).rstrip("_") if block is None else f"from block {block}"
    return {"role": "port", "label": label, "hint": type_of(node), "id": node.name}


def _box(node: fx.Node, title: str) -> JsonObject:
    hint = " ".join(filter(None, (type_of(node), module_of(node))))
    box = {"role": "operator", "label": operator_of(node), "hint": hint, "id": node.name}
    if node.target in ROUNDING_OPS:
        grid = grid_of(node)
        label = f"{ROUNDING_OPS[node.target]} {grid.element.name}"
        return box | {"role": "rounding", "label": label, "hint": f"{grid.describe()}; {hint}"}
    if CACHE.has(node):
        name = CACHE.of(node)
        return box | {"role": "layer", "label": name.rpartition(".")[2], "layer": name, "note": "KV cache"}
    if not LAYER.has(node):
        return box | (
            {"label": "attention"} if node.target is aten.scaled_dot_product_attention.default else {}
        )
    name = layer_of(node).name
    label = name.removeprefix(f"{title}.") if name != title else ".".join(name.split(".")[-2:])
    label = label if len(label) <= _LONGEST_LABEL else "…" + label[1 - _LONGEST_LABEL :]
    note: str = layer_of(node).kind
    if kind_of(node):
        weight = weight_of(node)
        is_packed = weight.target is ops.dequantize_weight
        note += f" · {f'DQ {grid_of(weight).element.name}' if is_packed else 'float'}"
    return box | {"role": "layer", "label": label, "layer": name, "note": note}


def _size(box: JsonObject) -> tuple[int, int]:
    letters = max(len(box["label"]), 0.88 * len(box.get("note", "")))
    return (
        (round(letters * _LETTER) + 26, 38) if box["role"] == "layer" else (round(letters * _LETTER) + 16, 19)
    )


@functools.lru_cache(maxsize=64)
def _layout(
    sizes: Sequence[tuple[int, int]], edges: Sequence[tuple[int, int]]
) -> tuple[int, int, list[list[int]], dict[tuple[int, int], list[int]]]:
    """(width, height, the boxes' centres, each edge's spline), in pixels from the top left."""
    lines = [
        'digraph { graph [ranksep=0.19, nodesep=0.3, nslimit=20]; node [shape=box, fixedsize=true, label=""];'
    ]
    lines += ["edge [arrowhead=none];"]
    lines += [f"{n} [width={w / _POINTS:.3f}, height={h / _POINTS:.3f}];" for n, (w, h) in enumerate(sizes)]
    lines += [f"{a} -> {b};" for a, b in edges]
    rows = [
        line.split() for line in laid_out("\n".join([*lines, "}"]), "plain").replace("\\\n", "").splitlines()
    ]
    width, height = (float(extent) * _POINTS for extent in rows[0][2:4])

    def points(words: list[str]) -> list[int]:
        return [
            round(height - float(w) * _POINTS if i % 2 else float(w) * _POINTS) for i, w in enumerate(words)
        ]

    centres = {int(row[1]): points(row[2:4]) for row in rows if row[0] == "node"}
    curves = {
        (int(row[1]), int(row[2])): points(row[4 : 4 + 2 * int(row[3])]) for row in rows if row[0] == "edge"
    }
    return round(width), round(height), [centres[number] for number in range(len(sizes))], curves


def _scale_groups(frozen: Program) -> list[JsonObject]:
    """Found on a copy in which rounding is the identity, since it blocks the analysis."""
    program = without_values(frozen)
    for node in program.calls(ops.dequantize_weight):
        values = torch.empty(sample_shape(node), dtype=dtype_of(node), device=META)
        program.replace(node, infer_node(program, program.add_weight(node.name, values)))
    for node in program.calls(ops.fake_quantize, ops.dequantize):
        x = node.all_input_nodes[0]
        if node.target is ops.fake_quantize or x.target is ops.quantize:
            program.replace(node, x if node.target is ops.fake_quantize else x.all_input_nodes[0])
    program.prune()
    return [
        {
            "name": group.name,
            "sources": [call.name for call in group.source.calls] if group.source else [],
            "sinks": [layer.name for layer in group.layers],
        }
        for group in find_scale_groups(program).groups
    ]
