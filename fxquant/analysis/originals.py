"""Where a frozen graph holds each of the model's tensors, and which ones must be kept beside it."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

import torch
from torch import Tensor, fx

from fxquant.ir import ops
from fxquant.ir.layers import kind_of, weight_of
from fxquant.ir.originals import CHANGES, Change, Originals
from fxquant.ir.program import Program

_MOST_VALUES = 1 << 21  # of one tensor that is kept, such as a table of positions


def stored_weight(argument: object) -> fx.Node | None:
    """The weight that an argument is, or that it decodes."""
    if not isinstance(argument, fx.Node):
        return None
    node = argument.all_input_nodes[0] if argument.target is ops.dequantize_weight else argument
    return node if node.op == "get_attr" else None


def layers_by_name(program: Program) -> dict[str, list[fx.Node]]:
    """The layers that read each of the model's weights, or a piece or a function of it."""
    found: dict[str, list[fx.Node]] = {}
    for node in filter(kind_of, program.graph.nodes):
        if (weight := stored_weight(weight_of(node))) and (origin := program.origin(weight)):
            for name in origin.names:
                found.setdefault(name, []).append(node)
    return found


def plain_weights(program: Program) -> dict[str, str]:
    """The graph's name for each of the model's tensors that it holds unpacked, and in the same layout."""
    packed = {node.all_input_nodes[0].target for node in program.calls(ops.dequantize_weight)}
    return {
        name: target
        for target, origin in program.origins.items()
        if origin.part is None and not (origin.transposed or origin.offset or target in packed)
        for name in origin.names
    }


def originals_to_keep(program: Program) -> Originals | None:
    """For a program that has just been frozen."""
    if program.originals is None:
        return None
    shared: dict[Hashable, Tensor] = {}

    def own(x: Tensor) -> Tensor:
        """Fused layers have equal scales, and blocks equal tables."""
        if x.is_meta:  # a dry run only weighs them
            return x
        x = x.to("cpu", copy=True).contiguous()
        return shared.setdefault((x.dtype, x.shape, x.flatten().view(torch.uint8).numpy().tobytes()), x)

    def owned(change: Change) -> Change:
        tensors = {name: own(x) for name, x in vars(change).items() if isinstance(x, Tensor)}
        return dataclasses.replace(change, **tensors)  # type: ignore[arg-type]

    layers, plain = layers_by_name(program), plain_weights(program)
    tensors = {
        name: own(x)
        for name, x in program.originals.tensors.items()
        if name not in layers
        and x.numel() <= _MOST_VALUES
        and not (name in plain and _is_same(x, program.weights[plain[name]]))
    }
    changes = {
        str(weight.target): tuple(map(owned, CHANGES.of(node)))
        for node in program.graph.nodes
        if CHANGES.has(node) and (weight := stored_weight(weight_of(node)))
    }
    return Originals(tensors, changes)


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a.dtype is b.dtype and (a.is_meta or b.is_meta or torch.equal(a.to(b.device), b))
