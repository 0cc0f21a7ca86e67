"""Recognizes rotary position embeddings."""

from __future__ import annotations

from typing import NamedTuple

from torch import fx

from fxquant.analysis.casts import holds_floats, uncast
from fxquant.ir.ops import aten
from fxquant.ir.pattern import Op, match
from fxquant.ir.program import argument
from fxquant.ir.types import axis_sizes, rank_of, shape_of

_MUL, _SLICE, _CAT = aten.mul.Tensor, aten.slice.Tensor, aten.cat.default
_ROPE = Op(
    aten.add.Tensor,
    Op(_MUL, "x", "cos", commutes=True),
    Op(_MUL, Op(_CAT, name="swapped"), "sin", commutes=True),
    commutes=True,
)


class Rope(NamedTuple):
    """`x * cos + cat([-x[..., half:], x[..., :half]]) * sin`, on all the channels or on the leading ones."""

    x: fx.Node
    cos: fx.Node
    sin: fx.Node


def shared_rope(query: fx.Node, key: fx.Node) -> tuple[Rope, Rope] | None:
    """Where queries and keys are the same tokens, turned by the same angles."""
    of_query, of_key = _find_rope(query), _find_rope(key)
    if of_query is None or of_key is None or axis_sizes(query, 2) != axis_sizes(key, 2):
        return None
    return (of_query, of_key) if (of_query.cos, of_query.sin) == (of_key.cos, of_key.sin) else None


def _find_rope(node: fx.Node) -> Rope | None:
    node = uncast(node)
    if not (parts := _last_axis_pair(node)):
        return _whole_rope(node)
    leading, rest = parts
    rope = _whole_rope(uncast(leading))
    if rope is None or rest.target is not _SLICE:
        return None
    whole, width = rest.all_input_nodes[0], shape_of(rope.x)[3] or 0
    is_split = _is_part(rope.x, whole, 0, width) and _is_part(rest, whole, width, shape_of(whole)[3])
    return rope._replace(x=whole) if is_split else None


def _whole_rope(node: fx.Node) -> Rope | None:
    found = match(_ROPE, node)
    if not found or node.kwargs or not (halves := _last_axis_pair(found["swapped"])):
        return None
    negated, first = halves
    if negated.target is not aten.neg.default or first.target is not _SLICE:
        return None
    x, sin = first.all_input_nodes[0], found["sin"]
    if x not in (found["x"], found["cos"]) or rank_of(x) != 4 or not (width := shape_of(x)[3]) or width % 2:
        return None
    cos = found["cos"] if found["x"] is x else found["x"]
    if not (_is_part(first, x, 0, width // 2) and _is_part(negated.all_input_nodes[0], x, width // 2, width)):
        return None
    for angles in (cos, sin):
        shape = shape_of(angles) if holds_floats(angles) else ()
        if shape[-1:] != (width,) or shape[-3:-2] not in ((), (1,)):
            return None
    return Rope(x, cos, sin) if shape_of(x) == shape_of(node) else None


def _is_part(node: fx.Node, x: fx.Node, start: int, stop: int | None) -> bool:
    """Whether `node` is `x[..., start:stop]`."""
    if node is x:
        return (start, stop) == (0, shape_of(x)[3])
    if node.target is not _SLICE or node.args[0] is not x or stop is None:
        return False
    axis, first, step = (argument(node, name) for name in ("dim", "start", "step"))
    return bool(axis % 4 == 3 and (first or 0) == start and step == 1 and shape_of(node)[3] == stop - start)


def _last_axis_pair(node: fx.Node) -> list[fx.Node] | None:
    if node.target is not _CAT or argument(node, "dim") % 4 != 3:
        return None
    parts = argument(node, "tensors")
    return parts if len(parts) == 2 else None
