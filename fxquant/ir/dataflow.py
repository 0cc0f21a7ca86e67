"""Classes of operators, and walks over the graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable

from torch import fx

from fxquant.ir.ops import aten

# These only move, repeat or drop the values of their first argument.
LAYOUT_OPS = frozenset(
    {
        aten.reshape.default,
        aten.flatten.using_ints,
        aten.unflatten.int,
        aten.permute.default,
        aten.transpose.int,
        aten.t.default,
        aten.mT.default,
        aten.movedim.int,
        aten.movedim.intlist,
        aten.swapaxes.default,
        aten.squeeze.default,
        aten.squeeze.dim,
        aten.squeeze.dims,
        aten.unsqueeze.default,
        aten.expand.default,
        aten.repeat.default,
        aten.repeat_interleave.self_int,
        aten.slice.Tensor,
        aten.narrow.default,
        aten.select.int,
    }
)
SPLITS = frozenset(
    {aten.split.Tensor, aten.split.sizes, aten.split_with_sizes.default, aten.chunk.default, aten.unbind.int}
)
MAX_POOLS = frozenset({aten.max_pool1d.default, aten.max_pool2d.default, aten.max_pool3d.default})
ON_CODES = frozenset({*LAYOUT_OPS, *MAX_POOLS, aten.clamp_min.default})  # what a frozen graph may do to codes
AVERAGE_POOLS = frozenset(
    {
        aten.avg_pool1d.default,
        aten.avg_pool2d.default,
        aten.avg_pool3d.default,
        aten.adaptive_avg_pool1d.default,
        aten.adaptive_avg_pool2d.default,
        aten.adaptive_avg_pool3d.default,
    }
)
# A quantizer whose range lies within their bounds does their work as well.
CLAMPS = frozenset({aten.relu.default, aten.relu6.default, aten.hardtanh.default})
SOFTMAXES = frozenset({aten.softmax.int, aten._softmax.default})
MATMULS = frozenset({aten.matmul.default, aten.mm.default, aten.bmm.default})
ATTENTION = aten.scaled_dot_product_attention.default


def is_part(node: fx.Node) -> bool:
    """Whether the node picks one piece of a split."""
    return node.target is operator.getitem and getattr(node.args[0], "target", None) in SPLITS


def sole_user(node: fx.Node) -> fx.Node | None:
    users = value_users(node)
    return users[0] if len(users) == 1 else None


def value_users(node: fx.Node) -> list[fx.Node]:
    """The users that read the node's values, not only its shape."""
    return [user for user in node.users if user.target is not aten.sym_size.int]


def value_inputs(node: fx.Node) -> list[fx.Node]:
    return [] if node.target is aten.sym_size.int else node.all_input_nodes


def reach(
    starts: Iterable[fx.Node],
    step: Callable[[fx.Node], Iterable[fx.Node]],
    stop: Callable[[fx.Node], bool] = lambda node: False,
) -> list[fx.Node]:
    """The nodes that `step` leads to from `starts`. Those at which `stop` holds are included but not passed."""
    found: dict[fx.Node, None] = {}
    pending = [neighbour for start in starts for neighbour in step(start)]
    while pending:
        node = pending.pop()
        if node not in found:
            found[node] = None
            pending.extend(() if stop(node) else step(node))
    return list(found)
