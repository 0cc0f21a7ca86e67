"""Recognizes attention and RoPE in the ways that models spell them."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import fx

from fxquant.backends.cpu.nodes import holds_floats, uncast
from fxquant.ir.ops import aten
from fxquant.ir.pattern import Op, match
from fxquant.ir.program import Program, argument
from fxquant.ir.types import rank_of, shape_of

_ADD, _MUL, _DIV, _MATMUL = aten.add.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.matmul.default
_SLICE, _CAT = aten.slice.Tensor, aten.cat.default
_ROPE = Op(
    _ADD,
    Op(_MUL, "x", "cos", commutes=True),
    Op(_MUL, Op(_CAT, name="swapped"), "sin", commutes=True),
    commutes=True,
)


class Product(NamedTuple):
    """softmax(cap(query @ key.mT * scale) + mask) @ value."""

    node: fx.Node
    query: Any
    key: Any
    value: Any
    mask: Any
    scale: float | None
    causal: bool = False
    softcap: float = 0.0
    steps: tuple[fx.Node, ...] = ()  # the nodes on the way, which nothing else reads


def find_products(program: Program) -> list[Product]:
    nodes = program.calls(aten.scaled_dot_product_attention.default, _MATMUL)
    found = [_spelled_out(node) if node.target is _MATMUL else _fused(node) for node in nodes]
    return [product for product in found if product]


def _fused(node: fx.Node) -> Product | None:
    names = ("query", "key", "value", "attn_mask", "scale", "is_causal")
    product = Product(node, *(argument(node, name) for name in names))
    is_fixed = not (isinstance(product.scale, fx.Node) or isinstance(product.causal, fx.Node))
    return product if is_fixed and not argument(node, "dropout_p") else None


class _Walk:
    """Goes up a chain of nodes by their first arguments."""

    def __init__(self, node: Any) -> None:
        self.node = node
        self.steps: list[fx.Node] = []

    def take(self, *targets: Any) -> Any:
        """Steps over the next node, casts aside, if it calls one of `targets`."""
        while uncast(self.node) is not self.node:
            self.steps.append(self.node)
            self.node = self.node.args[0]
        node = self.node
        if not isinstance(node, fx.Node) or node.target not in targets or "alpha" in node.kwargs:
            return None
        self.steps.append(node)
        self.node = node.args[0]
        return node

    def take_factors(self) -> float | None:
        """The product of the numbers that the next nodes multiply by; None if one is no number."""
        factor = 1.0
        while node := self.take(_MUL, _DIV):
            if not isinstance(node.args[1], (int, float)) or not node.args[1]:
                return None
            factor *= node.args[1] if node.target is _MUL else 1 / node.args[1]
        return factor


def _spelled_out(node: fx.Node) -> Product | None:
    walk = _Walk(node.args[0])
    softmax = walk.take(aten.softmax.int)
    if softmax is None or rank_of(softmax) != 4 or softmax.args[1] % 4 != 3:
        return None
    masking, scale, softcap = walk.take(_ADD), walk.take_factors(), 0.0
    if scale and walk.take(aten.tanh.default):
        softcap, inner = scale, walk.take_factors()
        scale = inner and inner * softcap
    scores = walk.take(_MATMUL)
    if not scale or scores is None or (masking and not holds_floats(masking.args[1])):
        return None
    flipped = scores.args[1]
    if flipped.target is not aten.transpose.int or {axis % 4 for axis in flipped.args[1:]} != {2, 3}:
        return None
    steps = (*walk.steps, flipped)
    if any(len(step.users) > 1 for step in steps):
        return None
    mask = masking and masking.args[1]
    return Product(node, scores.args[0], flipped.args[0], node.args[1], mask, scale, False, softcap, steps)


class Turned(NamedTuple):
    x: fx.Node
    cos: fx.Node
    sin: fx.Node


def _is_part(node: Any, x: Any, start: int, stop: int | None) -> bool:
    """Whether `node` is `x[..., start:stop]`."""
    if node is x:
        return (start, stop) == (0, shape_of(x)[3])
    if node.target is not _SLICE or node.args[0] is not x or stop is None:
        return False
    axis, first, step = (argument(node, name) for name in ("dim", "start", "step"))
    return bool(axis % 4 == 3 and (first or 0) == start and step == 1 and shape_of(node)[3] == stop - start)


def _last_axis_pair(node: Any) -> Any:
    is_pair = node.target is _CAT and len(node.args[0]) == 2 and argument(node, "dim") % 4 == 3
    return node.args[0] if is_pair else None


def find_rope(node: Any) -> Turned | None:
    """`x * cos + cat([-x[..., half:], x[..., :half]]) * sin`, on all the channels or on the leading ones."""
    node = uncast(node)
    if not (parts := _last_axis_pair(node)):
        return _whole_rope(node)
    turned = _whole_rope(uncast(parts[0]))
    if turned is None or parts[1].target is not _SLICE:
        return None
    whole, width = parts[1].args[0], shape_of(turned.x)[3] or 0
    is_split = _is_part(turned.x, whole, 0, width) and _is_part(parts[1], whole, width, shape_of(whole)[3])
    return turned._replace(x=whole) if is_split else None


def _whole_rope(node: Any) -> Turned | None:
    found = match(_ROPE, node)
    halves = found and not node.kwargs and _last_axis_pair(found["swapped"])
    if not found or not halves or halves[0].target is not aten.neg.default or halves[1].target is not _SLICE:
        return None
    x, sin = halves[1].args[0], found["sin"]
    if x not in (found["x"], found["cos"]) or rank_of(x) != 4 or not (width := shape_of(x)[3]) or width % 2:
        return None
    cos = found["cos"] if found["x"] is x else found["x"]
    if not (_is_part(halves[1], x, 0, width // 2) and _is_part(halves[0].args[0], x, width // 2, width)):
        return None
    for angles in (cos, sin):
        shape = shape_of(angles) if holds_floats(angles) else ()
        if shape[-1:] != (width,) or shape[-3:-2] not in ((), (1,)):
            return None
    return Turned(x, cos, sin) if shape_of(x) == shape_of(node) else None
