"""Every layer as a stack of matrix products: weights [groups, out, in] against inputs [groups, tokens, in]."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor, fx
from torch.nn import functional

from fxquant.ir import ops
from fxquant.ir.layers import channel_axis, kind_of, per_axis, weight_of
from fxquant.ir.program import argument
from fxquant.ir.types import sample_shape
from fxquant.numerics.pieces import values_at_once

_MOST_VALUES = 1 << 24  # in one piece of unfolded inputs


def is_matrix_product(node: fx.Node) -> bool:
    return kind_of(node) in ("linear", "conv") or node.target is ops.expert_linear


def group_count(node: fx.Node) -> int:
    if kind_of(node) == "conv":
        return int(argument(node, "groups"))
    return sample_shape(weight_of(node))[0] if kind_of(node) == "experts" else 1


def as_stack(node: fx.Node, weight: Tensor) -> Tensor:
    if kind_of(node) == "experts":
        return weight
    return weight.reshape(group_count(node), weight.shape[0] // group_count(node), -1)


def input_key(node: fx.Node) -> tuple[object, ...]:
    """Equal for layers whose input rows are the same, so that one Hessian serves them all."""
    if kind_of(node) == "linear":
        return (node.args[0],)
    if kind_of(node) == "experts":
        return node.args[0], argument(node, "ends"), group_count(node)
    geometry = [argument(node, name) for name in ("stride", "padding", "dilation", "groups")]
    return node.args[0], sample_shape(weight_of(node))[1:], repr(geometry)


def pieces(node: fx.Node, x: Tensor) -> list[slice]:
    """Cuts a batch so that a convolution's unfolded inputs stay small."""
    shape = sample_shape(weight_of(node))
    if kind_of(node) != "conv" or x.dim() != len(shape):
        return [slice(None)]
    step = max(values_at_once(x.device, _MOST_VALUES) // (x[0].numel() * math.prod(shape[2:])), 1)
    return [slice(start, start + step) for start in range(0, len(x), step)]


def input_rows(node: fx.Node, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    x = x.to(dtype)
    if kind_of(node) == "experts":  # every expert has the same number of rows
        x = x[None] if x.dim() == 2 else x.movedim(-3, 0)
        return x.reshape(len(x), -1, x.shape[-1]).expand(group_count(node), -1, -1)
    if kind_of(node) == "linear":
        return x.reshape(1, -1, x.shape[-1])
    kernel = sample_shape(weight_of(node))[2:]
    stride, dilation = (per_axis(argument(node, name) or 1, len(kernel)) for name in ("stride", "dilation"))
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation, strict=True)]
    padding = argument(node, "padding")
    if isinstance(padding, str):
        sides = [((span - 1) // 2, span // 2) if padding == "same" else (0, 0) for span in spans]
    else:
        sides = [(size, size) for size in per_axis(padding or 0, len(kernel))]
    x = functional.pad(x.reshape(-1, *x.shape[-len(kernel) - 1 :]), [n for pair in sides[::-1] for n in pair])
    for axis, (span, step, gap) in enumerate(zip(spans, stride, dilation, strict=True)):
        x = x.unfold(2 + axis, span, step)[..., ::gap]
    x = x.unflatten(1, (group_count(node), -1)).movedim(2, 2 + len(kernel)).movedim(1, 0)
    return x.flatten(2 + len(kernel)).flatten(1, -2)


def output_rows(node: fx.Node, y: Tensor) -> Tensor:
    """A linear or convolutional layer's output, or anything of its shape, as [groups, tokens, out]."""
    if kind_of(node) == "linear":
        return y.reshape(1, -1, y.shape[-1]).float()
    y = y.movedim(channel_axis(node), -1)
    return y.reshape(-1, group_count(node), y.shape[-1] // group_count(node)).transpose(0, 1).float()


def expert_runs(x: Tensor, ends: Tensor) -> Iterator[tuple[slice, Tensor]]:
    for index, run in enumerate(x.tensor_split(ends.tolist())[:-1]):
        if len(run):
            yield slice(index, index + 1), run[None].float()


def run_lengths(ends: Tensor) -> Tensor:
    return ends.diff(prepend=torch.zeros_like(ends[..., :1]))


def padded_runs(x: Tensor, ends: Tensor, longest: int) -> Iterator[tuple[Tensor, Tensor]]:
    """All experts' runs side by side, in pieces: [experts, tokens, in], and 1 or 0 for each token or padding."""
    width, starts = x.shape[1], ends - run_lengths(ends)
    # A piece may be as large as the Hessians, since each one reads and writes them all.
    step = max(values_at_once(x.device, _MOST_VALUES) // (len(ends) * width), width)
    for start in range(0, longest, step):
        places = starts[:, None] + torch.arange(start, min(start + step, longest), device=x.device)
        is_token = places < ends[:, None]
        yield x[places * is_token], is_token.float()[..., None]
