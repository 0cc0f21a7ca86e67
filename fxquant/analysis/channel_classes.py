"""Which channels of a network must take one scale, if each is to be scaled with no net effect.

A scale passes through ReLU, pooling and concatenation. An addition ties its operands' channels together, so all
the layers that write to a residual stream share its scales. A channel that anything else reads is fixed.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor, fx

from fxquant.analysis.integer_graph import only_repeats
from fxquant.ir.dataflow import AVERAGE_POOLS, MAX_POOLS, value_inputs
from fxquant.ir.layers import LAYER, bias_of, channel_axis, kind_of, weight_of
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument
from fxquant.ir.types import is_float, rank_of, shape_of

FIXED = 0  # the class whose scale is 1
_ELEMENTWISE = {aten.relu.default, aten.leaky_relu.default, aten.prelu.default, aten._prelu_kernel.default}
_SPATIAL = {*MAX_POOLS, *AVERAGE_POOLS, aten.upsample_nearest2d.vec, aten.upsample_bilinear2d.vec}


class ChannelClasses(NamedTuple):
    size: int  # how many classes there are
    of: dict[fx.Node, Tensor]  # the class of each channel, along axis 1, for the values that have any
    layers: list[fx.Node]  # those whose weights can take the scales of their inputs and outputs


def channel_classes(program: Program) -> ChannelClasses:
    """The program must be annotated."""
    from networkx.utils import UnionFind  # slow to import

    numbers, sets = itertools.count(FIXED + 1), UnionFind()
    channels: dict[fx.Node, list[int]] = {}
    layers = [node for node in program.graph.nodes if _can_take_scales(program, node)]

    def of(node: fx.Node) -> list[int]:
        return channels.get(node) or [FIXED] * (shape_of(node)[1] or 0)

    for node in program.graph.nodes:
        carried = _carried(node)
        if node in layers:
            carried, channels[node] = (
                node.all_input_nodes[:1],
                list(itertools.islice(numbers, shape_of(node)[1])),
            )
        elif carried and node.target is aten.cat.default:
            channels[node] = [number for part in argument(node, "tensors") for number in of(part)]
        elif carried:
            channels[node] = of(carried[0])
            for together in zip(*map(of, carried), strict=True):
                sets.union(*together)
        for source in value_inputs(node):
            if source in channels and source not in carried:
                sets.union(FIXED, *channels[source])
    index = {sets[FIXED]: FIXED}
    classes = {
        node: torch.tensor([index.setdefault(sets[number], len(index)) for number in own], dtype=torch.int64)
        for node, own in channels.items()
    }
    return ChannelClasses(len(index), classes, layers)


def _can_take_scales(program: Program, node: fx.Node) -> bool:
    if not (LAYER.has(node) and kind_of(node) in ("conv", "linear")):
        return False
    tensors = filter(None, (weight_of(node), bias_of(node)))
    is_own = all(program.constant(tensor) is not None and len(tensor.users) == 1 for tensor in tensors)
    return is_own and rank_of(node) + channel_axis(node) == 1


def _carried(node: fx.Node) -> list[fx.Node]:
    """The operands whose channels' scales are those of the result too."""
    if node.op != "call_function" or not is_float(node) or rank_of(node) < 2 or shape_of(node)[1] is None:
        return []
    operands, width = [x for x in node.all_input_nodes if is_float(x)], shape_of(node)[1]
    if node.target is aten.cat.default:
        has_widths = all(rank_of(x) == rank_of(node) and shape_of(x)[1] for x in operands)
        return operands if has_widths and argument(node, "dim") % rank_of(node) == 1 else []
    alike = [x for x in operands if rank_of(x) >= 2 and shape_of(x)[1] == width]
    if node.target in (aten.add.Tensor, aten.sub.Tensor):
        return operands if all(x in alike and rank_of(x) == rank_of(node) for x in node.args[:2]) else []
    if node.target is aten.mul.Tensor:  # of a value and its gate, only one may be scaled
        whole = [x for x in alike if shape_of(x) == shape_of(node)]
        return whole[:1] if node.args[0] is not node.args[1] else []
    return operands[:1] if operands and operands[0] in alike and _keeps_channels(node, operands[0]) else []


def _keeps_channels(node: fx.Node, x: fx.Node) -> bool:
    if node.target in _SPATIAL:
        return rank_of(x) >= 4 or (rank_of(x) == 3 and "1d" in str(node.target))
    if node.target is aten.constant_pad_nd.default:
        return only_repeats(node) and len(argument(node, "pad")) <= 2 * (rank_of(x) - 2)
    if node.target is aten.mean.dim:
        return bool(axes := argument(node, "dim")) and all(axis % rank_of(x) > 1 for axis in axes)
    if node.target in (aten.flatten.using_ints, aten.reshape.default):
        return rank_of(node) == 2 and math.prod(size or 0 for size in shape_of(x)[2:]) == 1
    return node.target in _ELEMENTWISE
