"""Following channels through a graph by labelling them and replaying operators on the labels.

A node's labels are an integer tensor of the node's shape: which channel of the source each value scales
with, or NONE. `step` knows the operators that commute with a positive scale on each channel.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.ir import onnx_ops
from fxquant.ir.dataflow import ATTENTION, AVERAGE_POOLS, LAYOUT_OPS, MATMULS, MAX_POOLS, SPLITS, is_part
from fxquant.ir.ops import aten
from fxquant.ir.program import argument
from fxquant.ir.types import is_tensor, sample_arguments, sample_shape, samples_of

NONE = -1
PROBE = 1  # its sizes differ from each other, so that no two axes can be mistaken
SAME_VALUES = {aten.to.dtype, aten.neg.default}
HOMOGENEOUS = {aten.relu.default, aten.leaky_relu.default}
REDUCTIONS = {aten.mean.dim, aten.sum.dim_IntList, aten.amax.default}
GATHERS = {aten.index.Tensor, aten.index_select.default}
PRODUCTS = {aten.mul.Tensor, aten.div.Tensor}

Labels = Mapping[fx.Node, Tensor]  # a split has a list of them, which only its parts read


def shape(node: fx.Node) -> tuple[int, ...]:
    return sample_shape(node, PROBE)


def along(channels: Tensor, axis: int, node: fx.Node) -> Tensor:
    """Labels for a node that has these channels along one axis."""
    sizes = shape(node)
    return channels.view(-1, *[1] * (len(sizes) - 1 - axis % len(sizes))).expand(sizes)


def numbered(axis: int, node: fx.Node) -> Tensor:
    return along(torch.arange(shape(node)[axis], dtype=torch.int32), axis, node)


def collapsed(labels: Tensor, axes: Iterable[int]) -> Tensor | None:
    """The labels with these axes cut to size 1, or None if they vary along any of them, or there are none."""
    if not labels.numel():
        return None
    for axis in axes:
        first = labels.narrow(axis, 0, 1)
        if labels.stride(axis) and not bool((labels == first).all()):
            return None
        labels = first
    return labels


def channel_map(labels: Tensor, axis: int) -> Tensor | None:
    """The label of each channel along `axis`, or None if the labels depend on another axis too."""
    found = collapsed(labels, [other for other in range(labels.dim()) if other != axis % labels.dim()])
    return None if found is None else found.flatten()


def step(node: fx.Node, labels: Labels) -> tuple[Tensor | None, list[fx.Node]]:
    """The node's labels (None if it has none), and the inputs whose labels it carried on."""
    target = node.target
    if target is aten.cat.default:
        parts = argument(node, "tensors")
        pieces = [
            labels.get(part, torch.tensor(NONE, dtype=torch.int32).expand(shape(part))) for part in parts
        ]
        return torch.cat(pieces, argument(node, "dim")), list(parts)
    if target is ATTENTION or target in MATMULS:
        return _mixed_over_tokens(node, labels)
    if target in PRODUCTS:
        marked = [x for x in node.args[:2] if isinstance(x, fx.Node) and x in labels]
        passes = len(marked) == 1 and (target is aten.mul.Tensor or marked[0] is node.args[0])
        return (labels[marked[0]].expand(shape(node)), marked) if passes else (None, [])
    source = node.args[0] if node.args else None
    if not isinstance(source, fx.Node) or source not in labels:
        return None, []
    result = _unary(node, labels[source])
    return result, [] if result is None else [source]


def _unary(node: fx.Node, labels: Tensor) -> Tensor | None:
    target: Any = node.target
    if target in SAME_VALUES or target in HOMOGENEOUS:
        return labels if samples_of(node)[0].dtype.is_floating_point else None
    args, kwargs = sample_arguments(node, PROBE)
    if target in LAYOUT_OPS or target in SPLITS or is_part(node):
        return target(labels, *args[1:], **kwargs)
    if target in MAX_POOLS or target in AVERAGE_POOLS:
        spatial = next(count for count in (1, 2, 3) if f"{count}d" in target.__name__)
        found = collapsed(labels, range(-spatial, 0))
    elif target is onnx_ops.resize:
        found = collapsed(
            labels, [axis for axis, size in enumerate(shape(node)) if size != labels.shape[axis]]
        )
    elif target in REDUCTIONS:
        axes = argument(node, "dim") or range(labels.dim())
        found = collapsed(labels, axes)
        found = found if found is None or argument(node, "keepdim") else found.squeeze(tuple(axes))
    elif target in GATHERS:
        picks = list(enumerate(args[1])) if target is aten.index.Tensor else [(args[1], args[2])]
        picks = [(axis, index) for axis, index in picks if index is not None]
        if any(index.dtype is torch.bool for _, index in picks) or collapsed(labels, dict(picks)) is None:
            return None
        zeros = [
            index and torch.zeros(index.shape, dtype=torch.int64)
            for index in (args[1] if len(args) == 2 else args[2:])
        ]
        return target(labels, zeros) if target is aten.index.Tensor else target(labels, args[1], zeros[0])
    elif target in (aten.pad.default, aten.constant_pad_nd.default) and not argument(node, "value"):
        found = collapsed(labels, range(-(len(args[1]) // 2), 0))
    else:
        return None
    return None if found is None else found.expand(shape(node))


def _mixed_over_tokens(node: fx.Node, labels: Labels) -> tuple[Tensor | None, list[fx.Node]]:
    """Attention, and any product with labels on its right, only sums values over tokens."""
    position = 2 if node.target is ATTENTION else 1
    value = node.args[position]
    others = [x for index, x in enumerate(node.args) if index != position and is_tensor(x)]
    if not isinstance(value, fx.Node) or value not in labels or value in others or labels[value].dim() < 2:
        return None, []
    found = collapsed(labels[value], [-2])
    if found is not None and node.target is ATTENTION and argument(node, "enable_gqa"):
        found = found.repeat_interleave(shape(node)[-3] // found.shape[-3], dim=-3)
    return (None, []) if found is None else (found.expand(shape(node)), [value])
