"""The layers that a server fuses, found without a graph, and rounded under one scale."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.analysis.checkpoint_limits import shares_scale
from fxquant.eager.layers import EagerLayer
from fxquant.ir.layers import layer_nodes, plan_of
from fxquant.models.float_model import evaluating


def fuse(model: nn.Module, layers: Sequence[EagerLayer], calls: Iterable[Callable[[], Any]]) -> None:
    """`calls` run the float model. Each layer learns of its set."""
    linears = [
        layer
        for layer in layers
        if layer.site.torch_class is nn.Linear and layer.site.layer.role is None and layer.site.path
    ]
    with torch.no_grad(), evaluating(model):
        firsts = _first_readers(linears, calls)
    sets: dict[object, list[EagerLayer]] = {}
    for layer in linears:
        # Of layers that no call reached, all that could read one value are taken to.
        sets.setdefault(firsts.get(layer, (_parent(layer), layer.matrix.shape[1])), []).append(layer)
    for members in (members for members in sets.values() if len(members) > 1):
        weight, *others = {plan_of(next(layer_nodes(layer.annotated))).weight for layer in members}
        weights = [layer.site.matrices[0] for layer in members]
        for layer in members:
            layer.fused_set = members[0].matrix.layer.name
            if weight and not others and shares_scale(weight.grid):
                layer.fused_with = weights


def _parent(layer: EagerLayer) -> str:
    return layer.site.path.rpartition(".")[0]


def _first_readers(layers: list[EagerLayer], calls: Iterable[Callable[[], Any]]) -> dict[EagerLayer, object]:
    """For each layer that is reached, the first of its parent module's layers to read the same tensor."""
    firsts: dict[EagerLayer, object] = {}
    seen: dict[str, list[tuple[weakref.ref[Tensor], EagerLayer]]] = {}

    def note(layer: EagerLayer, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        if args and layer not in firsts:
            earlier = seen.setdefault(_parent(layer), [])
            earlier.append((weakref.ref(args[0]), layer))
            firsts[layer] = next(reader for value, reader in earlier if value() is args[0])

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.site.owner.register_forward_pre_hook(functools.partial(note, layer)))
        for call in calls:
            if len(firsts) < len(layers):
                call()
    return firsts
