"""Where a frozen graph holds each of the model's tensors, and which ones must be kept beside it."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

import torch
from torch import Tensor, fx

from fxquant.ir import ops
from fxquant.ir.layers import bias_of, kind_of, weight_of
from fxquant.ir.originals import CHANGES, Change, Originals
from fxquant.ir.program import Program
from fxquant.ir.transforms import Rotations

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


def trainable_vectors(program: Program) -> list[str]:
    """The layers' biases, and the other parameters with one value a channel, such as norms' weights."""
    found, is_rotated = [], _has_rotated_stream(program)
    for node in program.graph.find_nodes(op="get_attr"):
        weight, origin = program.constant(node), program.origins.get(str(node.target))
        if weight is None or not weight.is_floating_point() or weight.squeeze().dim() != 1:
            continue
        if any(kind_of(user) and weight_of(user) is node for user in node.users):
            continue
        if _is_bias(node) or (origin and origin.is_parameter and origin.part is None and not is_rotated):
            found.append(str(node.target))
    return found


def set_trained(program: Program, name: str, value: Tensor) -> None:
    """Replaces a float weight, and makes the same change to the tensor that the model's own Python reads."""
    old, origin = program.weights[name], program.origins.get(name)
    program.weights[name] = new = program.stored(value.detach().to(old.dtype), copy=True)
    node = next(iter(program.graph.find_nodes(op="get_attr", target=name, sort=False)))
    if program.originals is None or origin is None or _is_bias(node) or _is_same(new, old):
        return
    if origin.names[0] in layers_by_name(program):  # the Python runs the graph's own layer
        return
    if origin.part is not None or origin.transposed or _has_rotated_stream(program):
        program.originals = None
        return
    tensors = dict(program.originals.tensors)
    for key in filter(tensors.__contains__, origin.names):
        own, before = tensors[key], old.to(tensors[key].device).float()
        # Smoothing may have divided it by a factor for each channel.
        factor = torch.where(before != 0, (own.float().reshape(old.shape) + origin.offset) / before, 1)
        tensors[key] = (new.to(before) * factor - origin.offset).reshape(own.shape).to(own.dtype)
    program.originals = dataclasses.replace(program.originals, tensors=tensors)


def _is_bias(weight: fx.Node) -> bool:
    return all(kind_of(user) and bias_of(user) is weight for user in weight.users)


def _has_rotated_stream(program: Program) -> bool:
    """Its vectors then act on other channels than the model's, and no change to them has a counterpart there."""
    return any(isinstance(own, Rotations) and own.site == "stream" for own in program.transforms or ())


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a.dtype is b.dtype and (a.is_meta or b.is_meta or torch.equal(a.to(b.device), b))
