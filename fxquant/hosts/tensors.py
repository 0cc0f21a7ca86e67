"""The model's own parameters and buffers, read back from the program that took them over."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, fx

from fxquant.analysis.originals import layers_by_name, plain_weights, stored_weight
from fxquant.compat.torch_api import real_tensors
from fxquant.hosts.cutting import CutLayer, has_constant_operands
from fxquant.hosts.weights import WeightHandle
from fxquant.ir.annotations import module_of
from fxquant.ir.layers import bias_of, kind_of, weight_of
from fxquant.ir.originals import Change
from fxquant.ir.program import Origin
from fxquant.models.module import ProgramModule
from fxquant.runs.modes import plain_modes

_EAGER = "Use QuantizationMode.eager_mode."
_FOLDED = f"the graph holds only a piece or a function of it. {_EAGER}"
_UNKNOWN = (
    "it is not known how the graph's weights relate to the model's: a pass of yours or load_state_dict changed them, "
    f"or the model was saved without that record. Quantize it again, or call it as it was traced. {_EAGER}"
)


class Slot(NamedTuple):
    """What is left of a parameter or a buffer."""

    name: str  # in the whole model
    first_name: str  # the same for tied ones
    is_tied: bool
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_parameter: bool


class ModelTensors:
    """It is valid for as long as `run` keeps its weights."""

    def __init__(self, run: ProgramModule) -> None:
        self.run, self.program = run, run.outline
        self._layers, self._plain = layers_by_name(self.program), plain_weights(self.program)
        self.read, self._cut = functools.cache(self._read), functools.cache(self._cut_layer)

    @plain_modes()
    @real_tensors()
    def _read(self, slot: Slot) -> Tensor:
        """A layer's weight is a handle. Any other tensor may be shared, and must not be written to."""
        if (tensor := self._stored(slot.name)) is not None:
            return tensor
        why = _UNKNOWN if self.program.originals is None else _FOLDED
        handle = self._handle(slot)
        return (
            WeightHandle.gone(slot.first_name, slot.shape, slot.dtype, self.run.device, why)
            if handle is None
            else handle
        )

    def is_in_graph(self, slot: Slot) -> bool:
        """Whether what is read is the graph's own memory, so that a write to it reaches the graph."""
        weight = self.run.program.weights.get(self._plain.get(slot.name, ""))
        return weight is not None and not weight.is_meta and weight.is_set_to(self.read(slot))

    def _stored(self, name: str) -> Tensor | None:
        carried, originals = self.program.carried.weights, self.program.originals
        if name in carried:
            return carried[name].to(self.run.device)
        if originals is not None and name in originals.tensors:
            return originals.tensors[name].to(self.run.device)
        if originals is not None and name in self._plain and name not in self._layers:
            return self.run.read_weight(self._plain[name])
        return None

    def _handle(self, slot: Slot) -> WeightHandle | None:
        """The layers of the weight's own module come first: a tie may have been undone."""
        if self.program.originals is None:
            return None
        calls: dict[object, list[fx.Node]] = {}
        owner = slot.name.rpartition(".")[0]
        for node in sorted(self._layers.get(slot.name, ()), key=lambda node: module_of(node) != owner):
            if self._is_whole(node):
                calls.setdefault((kind_of(node), module_of(node)), []).append(node)
        if not calls:
            return None
        layers = [self._cut(tuple(nodes)) for nodes in calls.values()]
        transposed = self._origin(layers[0].node).transposed
        layers = [layer for layer in layers if self._origin(layer.node).transposed == transposed]
        runs = all(layer.runs_alone for layer in layers)
        return WeightHandle(slot.first_name, layers, self.run.device, transposed=transposed, runs_layers=runs)

    def parametrized(self, owner: str, slots: Iterable[Slot]) -> WeightHandle | None:
        """The weight that the torch.nn layer at `owner` computes from these tensors, if the graph holds that."""
        nodes = (node for slot in slots for node in self._layers.get(slot.name, ()))
        own = tuple(dict.fromkeys(node for node in nodes if module_of(node) == owner))
        if (
            not own
            or self.program.originals is None
            or self._stored(self._origin(own[0]).names[0]) is not None
        ):
            return None
        layer = self._cut(own)  # if a norm was folded into it, it has no record of that, and cannot run alone
        return WeightHandle(f"{owner}.weight", [layer], self.run.device) if layer.runs_alone else None

    def _origin(self, node: fx.Node) -> Origin:
        return self.program.origins[_weight_name(node)]

    def _changes(self, node: fx.Node) -> tuple[Change, ...]:
        assert self.program.originals is not None
        return self.program.originals.changes.get(_weight_name(node), ())

    def _holds_bias(self, node: fx.Node) -> bool:
        return any(change.holds_bias for change in self._changes(node))

    def _is_whole(self, node: fx.Node) -> bool:
        origin = self._origin(node)
        return not origin.offset and (origin.part is None or self._holds_bias(node))

    def _cut_layer(self, nodes: tuple[fx.Node, ...]) -> CutLayer:
        node, own_bias = nodes[0], None
        runs_alone = has_constant_operands(node)
        origin = self.program.origin(bias) if (bias := stored_weight(bias_of(node))) else None
        if origin is not None and not self._holds_bias(node):  # one with no origin was added by a rewrite
            own_bias = self._stored(origin.names[0]) if origin.part is None and not origin.offset else None
            runs_alone &= own_bias is not None
        return CutLayer(self.run, nodes, self._changes(node), own_bias, runs_alone=runs_alone)


def _weight_name(layer: fx.Node) -> str:
    weight = stored_weight(weight_of(layer))
    assert weight is not None
    return str(weight.target)
