"""Puts a kernel in the place of several nodes, after trying it against those very nodes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, fx, nn

from fxquant.backends.gpu import trials
from fxquant.backends.lowering import call_before
from fxquant.ir.program import Program
from fxquant.ir.types import SAMPLES, axis_sizes, dtype_of, rank_of, samples_of, shape_of
from fxquant.models.lookahead import extract

_ANY_SIZE = 3


def original(
    program: Program, inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]
) -> Callable[..., list[Tensor]]:
    """What the graph computes between these nodes."""
    return extract({**program.weights, **program.modules}, program.graph, inputs, outputs)


def values_for(
    nodes: Sequence[fx.Node], device: torch.device, sizes: Mapping[tuple[int, ...], int]
) -> list[Tensor]:
    """Random, and no two alike. `sizes` sets axes that vary, which it knows by their sizes at the probes."""
    shapes = [
        [shape_of(x)[axis] or sizes.get(axis_sizes(x, axis), _ANY_SIZE) for axis in range(rank_of(x))]
        for x in nodes
    ]
    counts = [math.prod(shape) for shape in shapes]
    parts = (trials.noise([sum(counts)], torch.float32, device) / 2).split(counts)
    return [
        part.view(shape).to(dtype_of(x), copy=True)
        for x, shape, part in zip(nodes, shapes, parts, strict=True)
    ]


def install(
    program: Program, module: nn.Module, arguments: tuple[fx.node.Argument, ...], replaced: Sequence[fx.Node]
) -> None:
    """`module` returns a list, with a value for each of `replaced`. It is called where the first of them was, and
    what reads one of them earlier keeps the old node."""
    place = replaced[0]
    call = call_before(program, place, module, arguments)
    SAMPLES.set(call, tuple(map(list, zip(*map(samples_of, replaced), strict=True))))
    for index, old in enumerate(replaced):
        new = program.insert_before(place, operator.getitem, call, index)
        SAMPLES.set(new, samples_of(old))
        old.replace_all_uses_with(new, delete_user_cb=lambda user: user > place)
