"""Residual streams: values that can all be rotated together, with the weights that write and read them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx
from torch.fx.node import Argument

from fxquant.analysis import labels as labelling
from fxquant.analysis.scale_groups import describe_node, norm_weight_of
from fxquant.analysis.unseen import unseen_reader
from fxquant.ir import ops
from fxquant.ir.annotations import module_of
from fxquant.ir.dataflow import LAYOUT_OPS, value_users
from fxquant.ir.layers import LAYER, bias_of, channel_axis, kind_of, layer_of, takes_activations
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument
from fxquant.ir.types import is_tensor, rank_of, shape_of

_NORMS = (aten.rms_norm.default, aten.layer_norm.default)
_SUMS = {aten.add.Tensor, aten.sub.Tensor}
_SCATTERS = {aten.index_copy.default, aten.index_add.default}
_BLANKS = {aten.empty_like.default, aten.zeros_like.default, aten.zeros.default, aten.new_zeros.default}
_MOVES = {*LAYOUT_OPS, *labelling.SAME_VALUES, *labelling.GATHERS, aten.mean.dim, aten.sum.dim_IntList}


class _NotRotatable(Exception):
    pass


@dataclass(frozen=True)
class NormWeight:
    """A weight (and bias) for each channel, on the way from the stream to `readers`."""

    node: fx.Node
    weight: fx.Node
    bias: fx.Node | None
    readers: tuple[fx.Node, ...]


@dataclass
class ResidualStream:
    name: str
    width: int
    writers: list[fx.Node] = field(default_factory=list)  # layers
    # Weights that are added in, with their axis.
    constants: list[tuple[fx.Node, int]] = field(default_factory=list)
    readers: list[fx.Node] = field(default_factory=list)
    norm_weights: list[NormWeight] = field(default_factory=list)
    has_layer_norm: bool = False
    obstacle: str | None = None  # why it cannot be rotated


def find_streams(program: Program) -> list[ResidualStream]:
    """One entry for each set of values around a norm. The program must be annotated."""
    streams: list[ResidualStream] = []
    seen: set[fx.Node] = set()
    for norm in program.calls(*_NORMS):
        x, width = norm.all_input_nodes[0], shape_of(norm)[-1]
        if x in seen or width is None:
            continue
        search = _StreamSearch(
            program, ResidualStream(f"the stream into {module_of(norm) or norm.name}", width)
        )
        search.run(x)
        seen.update(search.axes)
        # A norm on a single layer's output (on queries, say) has no stream behind it.
        if any(node.target in _SUMS for node in search.axes) or search.stream.obstacle is None:
            search.stream.obstacle = search.stream.obstacle or unseen_reader(program, width)
            streams.append(search.stream)
    return streams


def moved_axis(node: fx.Node, axis: int) -> int | None:
    """Where an operator that only moves or averages whole channel vectors puts the channel axis."""
    source = node.all_input_nodes[0]
    width = shape_of(source)[axis]
    labels, _ = labelling.step(node, {source: labelling.numbered(axis, source)})
    if not isinstance(labels, torch.Tensor):
        return None
    for candidate in range(-1, -rank_of(node) - 1, -1):
        channels = labelling.channel_map(labels, candidate) if shape_of(node)[candidate] == width else None
        if channels is not None and torch.equal(channels, torch.arange(len(channels), dtype=channels.dtype)):
            return candidate
    return None


class _StreamSearch:
    """Spreads from one value in both directions. Axes count from the end, as broadcasting does."""

    def __init__(self, program: Program, stream: ResidualStream) -> None:
        self.program, self.stream = program, stream
        self.axes: dict[fx.Node, int] = {}
        self.pending: list[fx.Node] = []

    def run(self, start: fx.Node) -> None:
        self._include(start, -1)
        while self.pending:
            node = self.pending.pop()
            self._attempt(self._explain, node)
            for user in value_users(node):
                self._attempt(self._follow, node, user)
        if not (self.stream.readers and self.stream.writers):
            self.stream.obstacle = self.stream.obstacle or "no layer writes or reads it"

    def _attempt(self, action: Callable[..., None], *nodes: fx.Node) -> None:
        """The search goes on past an obstacle, so that one stream is reported once."""
        try:
            action(*nodes)
        except _NotRotatable as reason:
            self.stream.obstacle = self.stream.obstacle or str(reason)

    def _include(self, node: Argument, axis: int) -> None:
        fits = is_tensor(node) and rank_of(node) >= -axis and shape_of(node)[axis] == self.stream.width
        if not (isinstance(node, fx.Node) and fits) or self.axes.get(node, axis) != axis:
            raise _NotRotatable("a value that is the same for all channels is added to it")
        if node not in self.axes:
            self.axes[node] = axis
            self.pending.append(node)

    def _is_per_token(self, value: Argument, axis: int) -> bool:
        return not is_tensor(value) or rank_of(value) < -axis or shape_of(value)[axis] == 1

    def _operands(self, node: fx.Node, axis: int) -> Sequence[Argument] | None:
        """The inputs that share the node's rotation and axis, if the node commutes with any rotation."""
        target = node.target
        if target in _SUMS:
            return list(node.args[:2])
        if target in labelling.PRODUCTS:
            factors = [x for x in node.args[:2] if not self._is_per_token(x, axis)]
            return (
                factors
                if len(factors) == 1 and (target is aten.mul.Tensor or factors[0] is node.args[0])
                else None
            )
        if target is aten.cat.default or target in _SCATTERS:
            is_across = argument(node, "dim") % rank_of(node) - rank_of(node) != axis
            parts = argument(node, "tensors") if target is aten.cat.default else [node.args[0], node.args[3]]
            return parts if is_across else None
        if target is aten.masked_fill.Scalar and node.args[2] == 0 and self._is_per_token(node.args[1], axis):
            return [node.args[0]]
        if target in _NORMS and axis == -1 and len(argument(node, "normalized_shape")) == 1:
            self.stream.has_layer_norm |= target is aten.layer_norm.default
            is_plain = argument(node, "weight") is None and (
                target is _NORMS[0] or argument(node, "bias") is None
            )
            return [node.args[0]] if is_plain else None
        return [] if target in _BLANKS else None

    def _explain(self, node: fx.Node) -> None:
        """Whatever makes a stream value must be rotatable: a weight, or an operator on stream values."""
        axis = self.axes[node]
        if self.program.constant(node) is not None:
            self.stream.constants.append((node, axis))
        elif LAYER.has(node) and kind_of(node) not in (None, "conv_transpose") and axis == channel_axis(node):
            is_grouped = kind_of(node) == "conv" and argument(node, "groups") > 1
            bias = bias_of(node)
            if (
                is_grouped
                or node.target is ops.expert_weights
                or (bias and self.program.constant(bias) is None)
            ):
                raise _NotRotatable(f"{layer_of(node).name} writes to it in a way that cannot be rotated")
            self.stream.writers.append(node)
        elif (operands := self._operands(node, axis)) is not None:
            for operand in operands:
                self._include(operand, axis)
        elif (source_axis := self._axis_before(node, axis)) is not None:
            self._include(node.args[0], source_axis)
        else:
            raise _NotRotatable(f"{describe_node(node)} writes to it")

    def _axis_before(self, node: fx.Node, axis: int) -> int | None:
        """Where the channels were in the input, if the node only moves them."""
        if node.target not in _MOVES:
            return None
        shape = shape_of(node.args[0])
        wide = (before for before in range(-1, -len(shape) - 1, -1) if shape[before] == self.stream.width)
        return next((before for before in wide if moved_axis(node, before) == axis), None)

    def _is_reader(self, node: fx.Node, user: fx.Node, axis: int) -> bool:
        is_layer = LAYER.has(user) and takes_activations(user) and kind_of(user) in ("linear", "experts")
        return is_layer and user.args[0] is node and axis == -1

    def _follow(self, node: fx.Node, user: fx.Node) -> None:
        axis = self.axes[node]
        if user.target in _BLANKS:  # it takes only the shape
            return
        if self._is_reader(node, user, axis):
            self.stream.readers.append(user)
        elif node in (self._operands(user, axis) or ()):
            self._include(user, axis)
        elif user.target in _MOVES and user.args[0] is node and (moved := moved_axis(user, axis)) is not None:
            self._include(user, moved)
        elif (norm := self._norm_weight(node, user)) is not None:
            self.stream.norm_weights.append(norm)
            self.stream.readers.extend(norm.readers)
        else:
            raise _NotRotatable(f"{describe_node(user)} reads it")

    def _norm_weight(self, node: fx.Node, user: fx.Node) -> NormWeight | None:
        is_layer_norm = (
            user.target is aten.layer_norm.default and len(argument(user, "normalized_shape")) == 1
        )
        if is_layer_norm and self.axes[node] == -1:
            weight, bias = argument(user, "weight"), argument(user, "bias")
        elif (found := norm_weight_of(self.program, user)) and found[2] == self.axes[node] == -1:
            weight, bias = found[1], None
        else:
            return None
        if self.program.constant(weight) is None or (
            bias is not None and self.program.constant(bias) is None
        ):
            return None
        return NormWeight(
            user, weight, bias, tuple(self._readers_after(user, -1, user, has_bias=bias is not None))
        )

    def _readers_after(self, node: fx.Node, axis: int, norm: fx.Node, *, has_bias: bool) -> list[fx.Node]:
        """A norm's weight can be folded only into layers, so nothing else may read what it gives."""
        readers = []
        for user in value_users(node):
            is_move = user.target in _MOVES and user.args[0] is node
            is_scaling = user.target in labelling.PRODUCTS and self._operands(user, axis) == [node]
            changes_bias = is_scaling or user.target in (aten.sum.dim_IntList, aten.neg.default)
            moved = axis if is_scaling else None
            if is_move:
                moved = moved_axis(user, axis)
            if self._is_reader(node, user, axis) and not (has_bias and kind_of(user) == "experts"):
                readers.append(user)
            elif moved is not None and not (has_bias and changes_bias):
                readers += self._readers_after(user, moved, norm, has_bias=has_bias)
            elif user.target not in _BLANKS:
                raise _NotRotatable(
                    f"the weight of {describe_node(norm)} is read by {describe_node(user)}, not by layers alone"
                )
        return readers
