"""Scale groups: channels that one weight can shrink and the layers after it can grow, with no net effect."""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx

from fxquant.analysis import labels as labelling
from fxquant.analysis.labels import NONE
from fxquant.analysis.unseen import unseen_reader
from fxquant.compat.torch_api import operator_name
from fxquant.ir import ops
from fxquant.ir.annotations import module_of
from fxquant.ir.dataflow import ATTENTION, AVERAGE_POOLS, LAYOUT_OPS, MATMULS, SPLITS, is_part, value_users
from fxquant.ir.layers import LAYER, bias_of, channel_axis, kind_of, layer_of, takes_activations, weight_of
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument
from fxquant.ir.types import is_float, rank_of, sample_shape, shape_of

# Values pass through these without any arithmetic on single channels, so a rotation passes too.
_ROTATABLE = {
    *LAYOUT_OPS,
    *SPLITS,
    *MATMULS,
    *AVERAGE_POOLS,
    *labelling.SAME_VALUES,
    ATTENTION,
    aten.cat.default,
}


@dataclass(frozen=True, eq=False)
class Producer:
    name: str
    calls: tuple[fx.Node, ...]
    axis: int  # of the channels in the calls' outputs
    parts: tuple[tuple[fx.Node, int], ...]  # the weights to divide, each with its channel axis
    is_layer: bool = False


@dataclass(frozen=True, eq=False)
class Sink:
    layer: fx.Node
    channels: Tensor  # for each of the layer's input channels, the source's channel, or NONE

    @property
    def entry(self) -> fx.Node:
        """The node that reads the scaled values: the layer, or an online rotation in front of it."""
        return entry_of(self.layer)


@dataclass(eq=False)
class ScaleGroup:
    source: Producer | None  # None where the scale can only be a multiplication at run time
    width: int
    sinks: list[Sink]
    heads: Tensor | None = None  # [heads, size] channels, where attention alone lies between source and sinks

    @property
    def name(self) -> str:
        sinks = ", ".join(dict.fromkeys(layer_of(sink.layer).name for sink in self.sinks))
        return f"{self.source.name if self.source else '(run time)'} -> {sinks}"

    @property
    def layers(self) -> list[fx.Node]:
        return [sink.layer for sink in self.sinks]


@dataclass
class ScaleAnalysis:
    groups: list[ScaleGroup] = field(default_factory=list)
    unfoldable: list[tuple[ScaleGroup, str]] = field(default_factory=list)  # with the reason

    @property
    def all_groups(self) -> list[ScaleGroup]:
        return [*self.groups, *(group for group, _ in self.unfoldable)]


def entry_of(layer: fx.Node) -> fx.Node:
    x = layer.all_input_nodes[0]
    return x if x.target is ops.hadamard else layer


def _is_sink(node: fx.Node) -> bool:
    return LAYER.has(node) and takes_activations(node) and kind_of(node) != "conv_transpose"


def find_scale_groups(program: Program) -> ScaleAnalysis:
    """Each layer is a sink of at most one group. The program must be annotated."""
    found = ScaleAnalysis()
    reasons: dict[fx.Node, str] = {}
    order = {node: index for index, node in enumerate(program.graph.nodes)}
    traces = [_Trace(program, source, order).group(reasons) for source in _sources(program)]
    taken: set[fx.Node] = set()
    for group in reversed([group for group in traces if group]):  # the nearest source wins a layer
        parent = layer_of(group.sinks[0].layer).name.rpartition(".")[0]
        if reason := unseen_reader(program, group.width, parent):
            reasons |= dict.fromkeys(group.layers, reason)
        elif taken.isdisjoint(group.layers):
            taken.update(group.layers)
            found.groups.insert(0, group)
    readers: dict[tuple[fx.Node, int], list[fx.Node]] = {}
    for node in program.graph.nodes:
        if _is_sink(node) and node not in taken and len(weight_of(node).users) == 1:
            readers.setdefault((entry_of(node).all_input_nodes[0], channel_axis(node)), []).append(node)
    for (x, axis), layers in readers.items():
        width = sample_shape(x)[axis]
        group = ScaleGroup(None, width, [Sink(layer, torch.arange(width)) for layer in layers])
        found.unfoldable.append((group, reasons.get(layers[0], f"its input comes from {describe_node(x)}")))
    return found


def describe_node(node: fx.Node) -> str:
    if node.op in ("placeholder", "output"):
        return f"the model's {'input' if node.op == 'placeholder' else 'output'}"
    where = f" in {module_of(node)}" if module_of(node) else ""
    return (operator_name(node.target) or node.name) + where


def norm_weight_of(program: Program, node: fx.Node) -> tuple[fx.Node, fx.Node, int] | None:
    """(input, weight, axis from the end), if the node multiplies each channel by a constant."""
    if node.target is not aten.mul.Tensor or len(node.all_input_nodes) != 2:
        return None
    x, weight = sorted(node.all_input_nodes, key=lambda operand: program.constant(operand) is not None)
    if (
        program.constant(weight) is None
        or program.constant(x) is not None
        or not (is_float(weight) and is_float(x))
    ):
        return None
    axes = [axis - rank_of(weight) for axis, size in enumerate(sample_shape(weight)) if size > 1]
    return (x, weight, axes[0]) if len(axes) == 1 and shape_of(x) == shape_of(node) else None


def _source_at(program: Program, node: fx.Node) -> Producer | None:
    module = module_of(node) or node.name
    if _is_sink(node):
        parts = [(weight_of(node), 1 if kind_of(node) == "experts" else 0), (bias_of(node), 0)]
        source = Producer(layer_of(node).name, (node,), channel_axis(node), tuple(parts), True)
    elif found := norm_weight_of(program, node):
        source = Producer(module, (node,), found[2], ((found[1], found[2]),))
    elif node.target in (aten.layer_norm.default, aten.group_norm.default, aten.batch_norm.default):
        weight = argument(node, "weight")
        if weight is None or rank_of(weight) != 1:
            return None
        axis = -1 if node.target is aten.layer_norm.default else 1
        source = Producer(module, (node,), axis, ((weight, 0), (argument(node, "bias"), 0)))
    else:
        return None
    parts = [part for part in source.parts if part[0] is not None]
    is_constant = all(program.constant(weight) is not None for weight, _ in parts)
    return (
        Producer(source.name, source.calls, source.axis, tuple(parts), source.is_layer)
        if is_constant
        else None
    )


def _sources(program: Program) -> list[Producer]:
    """A module that is called twice is one source. Weights that anything else reads cannot be one."""
    merged: dict[object, Producer] = {}
    for node in program.graph.nodes:
        if source := _source_at(program, node):
            calls = merged[source.parts].calls if source.parts in merged else ()
            merged[source.parts] = Producer(
                source.name, (*calls, node), source.axis, source.parts, source.is_layer
            )
    return [s for s in merged.values() if all(set(weight.users) == set(s.calls) for weight, _ in s.parts)]


class _Trace:
    def __init__(self, program: Program, source: Producer, order: dict[fx.Node, int]) -> None:
        self.source, self.order = source, order
        self.caches = {present: past for state, past, present in program.states if state.axis is not None}
        self.width = labelling.shape(source.calls[0])[source.axis]
        self.labels: dict[fx.Node, Tensor] = {
            call: labelling.numbered(source.axis, call) for call in source.calls
        }
        self.blocked = torch.zeros(self.width + 1, dtype=torch.bool)  # the last entry stands for NONE
        self.reason = ""
        self.maps: dict[fx.Node, Tensor] = {}
        self.heads: list[Tensor] = []
        self.is_rotatable = True

    def group(self, reasons: dict[fx.Node, str]) -> ScaleGroup | None:
        self._follow()
        for layer, channels in self.maps.items():
            sharing = [self.maps.get(user) for user in weight_of(layer).users]
            if any(other is None or not torch.equal(other, channels) for other in sharing):
                self._block(
                    channels,
                    f"{layer_of(layer).name} shares its weight with a layer that reads other values",
                )
        self.blocked[NONE] = True
        sinks = [Sink(layer, c.masked_fill(self.blocked[c], NONE)) for layer, c in self.maps.items()]
        for sink in sinks:
            reasons[sink.layer] = f"{self.source.name} cannot take the scale: {self.reason}"
        sinks = [sink for sink in sinks if bool((sink.channels != NONE).any())]
        return ScaleGroup(self.source, self.width, sinks, self._rotatable_heads(sinks)) if sinks else None

    def _block(self, labels: Tensor, reason: str) -> None:
        for part in labels if isinstance(labels, (list, tuple)) else [labels]:
            distinct = part[tuple(slice(None) if stride else slice(1) for stride in part.stride())]
            self.blocked[distinct.flatten().long()] = True
        self.reason = self.reason or reason

    def _follow(self) -> None:
        pending = [(self.order[user], user) for call in self.source.calls for user in value_users(call)]
        heapq.heapify(pending)
        seen = set()
        while pending:
            node = heapq.heappop(pending)[1]
            if node in seen:
                continue
            seen.add(node)
            if self._visit(node):
                for user in value_users(node):
                    heapq.heappush(pending, (self.order[user], user))

    def _visit(self, node: fx.Node) -> bool:
        """Returns whether labels go on from this node."""
        result, carried = None, []
        if node.op == "output":  # the cache comes back in, scaled as it went out
            carried = [present for present, past in self.caches.items() if past in self.labels]
        elif _is_sink(node) or (node.target is ops.hadamard and all(map(_is_sink, node.users))):
            carried = self._arrive(node)
        elif node not in self.source.calls and self._label_past(node):
            result, carried = labelling.step(node, self.labels)
        for source in node.all_input_nodes:
            if source in self.labels and source not in carried:
                self._block(self.labels[source], f"its values also reach {describe_node(node)}")
        if result is None:
            return False
        self.labels[node] = result
        self.is_rotatable &= node.target in _ROTATABLE or is_part(node)
        if node.target is ATTENTION or node.target in MATMULS:
            self.heads.append(result.select(-2, 0).reshape(-1, result.shape[-1]))
        return True

    def _label_past(self, node: fx.Node) -> bool:
        """Cached tokens carry the same labels as the new ones that are appended to them."""
        past = self.caches.get(node)
        if past is None:
            return True
        parts = argument(node, "tensors") if node.target is aten.cat.default else []
        if (
            len(parts) != 2
            or parts[0] is not past
            or value_users(past) != [node]
            or parts[1] not in self.labels
        ):
            return False
        new = labelling.collapsed(self.labels[parts[1]], [argument(node, "dim")])
        if new is not None:
            self.labels[past] = new.expand(labelling.shape(past))
        return new is not None

    def _arrive(self, node: fx.Node) -> list[fx.Node]:
        x = node.all_input_nodes[0]
        layers = [node] if _is_sink(node) else list(node.users)
        channels = (
            labelling.channel_map(self.labels[x], channel_axis(layers[0])) if x in self.labels else None
        )
        if channels is None:
            return []
        self.is_rotatable &= _is_sink(node) and kind_of(node) == "linear"
        self.maps |= dict.fromkeys(layers, channels.long())
        return [x]

    def _rotatable_heads(self, sinks: list[Sink]) -> Tensor | None:
        if not (
            self.heads
            and self.is_rotatable
            and self.source.is_layer
            and kind_of(self.source.calls[0]) == "linear"
        ):
            return None
        size = self.heads[0].shape[1]
        if any(heads.shape[1] != size for heads in self.heads) or any(len(s.channels) % size for s in sinks):
            return None
        heads = torch.cat(self.heads).long().unique(dim=0)
        read = torch.cat([sink.channels.view(-1, size) for sink in sinks]).unique(dim=0)
        is_whole = torch.equal(read, heads) and len(heads.unique()) == heads.numel() and NONE not in heads
        return heads if is_whole else None
