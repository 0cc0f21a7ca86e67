"""Gives the values whose strides can be seen, by the caller or by an operator, those of the frozen graph.

Kernels lay their results out as suits them. So each value that is seen is cut from the tensor that it is a view of:
that tensor gets the frozen graph's layout, and the views are left to PyTorch, which makes them alias as they did.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.backends.lowering.strides import base_of, is_view, seen_values
from fxquant.ir.layers import kind_of
from fxquant.ir.onnx_ops import Foreign
from fxquant.ir.ops import aten
from fxquant.ir.program import Program
from fxquant.ir.signature import TensorType
from fxquant.ir.types import SAMPLES, infer_node, is_float, rank_of, samples_of

Order = tuple[int, ...]  # axes, outermost first

_VOLUME_POOLS = (aten.max_pool3d.default, aten.max_pool3d_with_indices.default)
_MAX_POOLS = (
    *(aten.max_pool1d.default, aten.max_pool1d_with_indices.default),
    *(aten.max_pool2d.default, aten.max_pool2d_with_indices.default),
    *_VOLUME_POOLS,
)


def laid_out(x: Tensor, order: Order, image: Tensor | None = None, other_order: Order = ()) -> Tensor:
    """`x`, dense in `order`, or in `other_order` if the model's input `image` is channels-last."""
    if image is not None and image.stride(1) < image.stride(-1):
        order = other_order
    if len(order) != x.dim():  # a squeeze has met a size of 1
        return x.contiguous()
    dense = x.permute(order)
    dense = dense.clone(memory_format=torch.contiguous_format) if x.storage_offset() else dense.contiguous()
    # Through a flat view, so that axes of size one get their usual strides too.
    return dense.view(-1).view(dense.shape).permute([order.index(axis) for axis in range(len(order))])


def expose(program: Program) -> None:
    """Runs before any node is made native."""
    pairs = seen_values(program)
    if program.signature.is_causal_lm:
        # Logits are always contiguous, so their last views need not cut a partition.
        output, logits = pairs.pop(0)
        dense = program.insert_before(output, aten.contiguous.default, logits)
        output.replace_input_with(logits, infer_node(program, dense))
    after_layers: set[fx.Node] = set()
    for node in program.graph.nodes:
        if kind_of(node) or after_layers.intersection(node.all_input_nodes):
            after_layers.add(node)
    seen = [(reader, value) for reader, value in pairs if value in after_layers]
    bases = {value: base_of(value) for _, value in seen}
    orders = _Orders(program, [base for base in bases.values() if base in after_layers])
    copies: dict[fx.Node, fx.Node] = {}

    def exposed(node: fx.Node) -> fx.Node:
        if node not in copies:
            if is_view(node):
                source = exposed(node.all_input_nodes[0])
                with program.graph.inserting_after(max(source, node)):
                    copies[node] = program.graph.node_copy(node)
                copies[node].update_arg(0, source)
            else:
                copies[node] = program.insert_after(node, laid_out, node, *orders.arguments(node))
                SAMPLES.set(copies[node], samples_of(node))
        return copies[node]

    # The last reader comes first, as a view that reads strides may lie on its way.
    for reader, value in sorted(seen, key=lambda pair: pair[0], reverse=True):
        if bases[value] in after_layers:
            reader.replace_input_with(value, exposed(value))
    program.prune()


class _Orders:
    """Asks PyTorch for layouts, by running on zeros what lies between some nodes and the last linear layers."""

    def __init__(self, program: Program, wanted: list[fx.Node]) -> None:
        self.program, needed = program, set(wanted)
        for node in reversed(program.graph.nodes):
            if node in needed and self._follows_inputs(node):
                needed.update(node.all_input_nodes)
        self.nodes = [node for node in program.graph.nodes if node in needed]
        images = (x for x in program.placeholders if x in needed and is_float(x) and rank_of(x) > 2)
        self.image = next(images, None)
        self.usual = self._run(None)
        self.other = self.usual if self.image is None else self._run(self.image)

    def arguments(self, node: fx.Node) -> tuple[fx.node.Argument, ...]:
        usual, other = self.usual[node], self.other[node]
        return (usual,) if usual == other else (usual, self.image, other)

    @staticmethod
    def _follows_inputs(node: fx.Node) -> bool:
        is_ours = getattr(node.target, "namespace", "") == "fxquant"
        is_dense = is_ours or isinstance(node.target, Foreign) or kind_of(node) in ("linear", "embedding")
        return node.op == "call_function" and not is_dense

    def _run(self, channels_last: fx.Node | None) -> dict[fx.Node, Order]:
        values: dict[fx.Node, object] = {}
        orders = {}
        last_users = {source: node for node in self.nodes for source in node.all_input_nodes}
        with torch.random.fork_rng(devices=[]):
            for node in self.nodes:
                value = values[node] = self._value(node, values)
                if isinstance(value, Tensor):
                    if node == channels_last:
                        value = values[node] = value.movedim(1, -1).contiguous().movedim(-1, 1)
                    orders[node] = _order_of(value)
                for source in node.all_input_nodes:
                    if last_users[source] is node:
                        values.pop(source, None)
        return orders

    def _value(self, node: fx.Node, values: dict[fx.Node, Any]) -> object:
        if (weight := self.program.constant(node)) is not None:
            return weight
        if self._follows_inputs(node):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            with contextlib.suppress(RuntimeError, IndexError, ValueError):  # zeros may not suit it
                return node.target(*args, **kwargs)  # type: ignore[operator]
        return _zeros(samples_of(node)[0])


def _order_of(x: Tensor) -> Order:
    axes = range(x.dim())
    if x.is_contiguous():
        return tuple(axes)
    return tuple(sorted(axes, key=lambda axis: (-x.stride()[axis], x.shape[axis] == 1)))


def _zeros(sample: object) -> object:
    if isinstance(sample, TensorType):
        return torch.zeros(sample.shape, dtype=sample.dtype, device="cpu")
    return [_zeros(item) for item in sample] if isinstance(sample, list) else sample


def shield_pools(program: Program) -> None:
    """PyTorch's channels-last max pools fail on 8-bit codes, in which they count pixels, and on an unbatched volume."""
    for node in program.calls(*_MAX_POOLS):
        x = node.all_input_nodes[0]
        if not is_float(x) or (node.target in _VOLUME_POOLS and rank_of(x) == 4):
            node.update_arg(0, infer_node(program, program.insert_before(node, aten.contiguous.default, x)))
