"""Blocks and residual connections, found from which values are alive."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torch import fx

from fxquant.ir.dataflow import sole_user, value_inputs, value_users
from fxquant.ir.layers import kind_of
from fxquant.ir.ops import aten
from fxquant.ir.types import is_float, same_type

# No block is expected to hold more layers than this.
_REACH = 8


def find_blocks(calls: Sequence[fx.Node]) -> list[list[fx.Node]]:
    """Cuts the calls wherever no nearby place has fewer live activations. Each block holds a layer.

    A transformer is cut after each residual add, a ResNet after each residual block, a plain chain before
    each layer. What all blocks read (an encoder's output, say) is alive everywhere, so it moves no cut.
    """
    layers = [index for index, node in enumerate(calls) if kind_of(node) not in (None, "embedding")]
    live = _live_counts(calls)
    # Between two layers, the best place to cut is the last of those with the fewest live values.
    gaps = [min(reversed(range(a, b)), key=live.__getitem__) for a, b in itertools.pairwise(layers)]
    counts = [live[gap] for gap in gaps]
    cuts = [
        gap + 1
        for index, gap in enumerate(gaps)
        if any(
            len(near) >= min(_REACH, len(gaps)) and counts[index] <= min(near)
            for near in _sides(counts, index)
        )
        or counts[index] == min(counts)
    ]
    return [list(calls[a:b]) for a, b in itertools.pairwise([0, *cuts, len(calls)])]


def _sides(counts: list[int], index: int) -> tuple[list[int], list[int]]:
    return counts[max(index - _REACH + 1, 0) : index + 1], counts[index : index + _REACH]


def _live_counts(calls: Sequence[fx.Node]) -> list[int]:
    """After each call, how many activations (floats that come from the data) later calls still read."""
    position = {node: index for index, node in enumerate(calls)}
    changes = [0] * (len(calls) + 1)
    activations: set[fx.Node] = set()
    from_data: set[fx.Node] = set()
    for node in dict.fromkeys(n for call in calls for n in (*call.all_input_nodes, call)):
        if node.op != "placeholder" and from_data.isdisjoint(value_inputs(node)):
            continue  # such as a table's biases for relative positions
        from_data.add(node)
        if node.op == "placeholder" or kind_of(node) or not activations.isdisjoint(value_inputs(node)):
            is_cache = node.op == "placeholder" and all(
                user.target is aten.cat.default for user in value_users(node)
            )
            if is_cache or (node.op == "placeholder" and not is_float(node)):
                continue
            activations.add(node)
            readers = [position[user] for user in value_users(node) if user in position]
            changes[position.get(node, 0)] += 1
            changes[max(readers, default=position.get(node, 0))] -= 1
    return list(itertools.accumulate(changes))


def residual_add(layer: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """(add, stream), where the layer's output is added to a stream that was computed before it."""
    value, user = layer, sole_user(layer)
    while user is not None and user.op == "call_module":
        value, user = user, sole_user(user)
    if user is None or user.target is not aten.add.Tensor or user.kwargs or len(user.all_input_nodes) != 2:
        return None
    stream = next(operand for operand in user.all_input_nodes if operand is not value)
    return (user, stream) if stream.op != "get_attr" and stream < layer and same_type(stream, layer) else None
