"""Chooses a kernel for each quantized layer, or records why there is none. Layers that read one input become one."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch import fx

from fxquant.analysis.casts import holds_floats
from fxquant.backends.gpu.kernels import Embedding, Experts, Linear
from fxquant.backends.gpu.layer_checks import layer_works
from fxquant.backends.gpu.narrow import narrow_linear
from fxquant.backends.gpu.rounding import rounder_for
from fxquant.backends.gpu.weights import Weights, layout_of
from fxquant.backends.lowering import call_before, call_instead, codes_name, constant_of, record, strides
from fxquant.ir import ops
from fxquant.ir.layers import bias_of, quantized_weight, weight_of
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument
from fxquant.ir.signature import TensorType
from fxquant.ir.types import SAMPLES, dtype_of, infer_node, samples_of
from fxquant.kernels.weights import UnsupportedError
from fxquant.numerics.tensor import QuantizedTensor


def select(program: Program) -> None:
    """A layer whose kernel fails its check stays as it is."""
    chooser = _Chooser(program)
    for node in program.calls(aten.linear.default, aten.embedding.default, ops.expert_linear):
        if quantized_weight(program, weight_of(node)) is not None:
            try:
                chooser.replace(node)
            except UnsupportedError as reason:
                record(program, node, "simulation", str(reason))
    program.prune()


class _Chooser:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.seen = {strides.base_of(value) for _, value in strides.seen_values(program)}
        self.packed: dict[object, Weights] = {}

    def weight(self, node: fx.Node) -> QuantizedTensor:
        weight = quantized_weight(self.program, weight_of(node))
        assert weight is not None
        return weight

    def weights(self, nodes: Sequence[fx.Node], *, in_order: bool = False) -> Weights:
        """Layers that share a weight, as a tied head and embedding do, share its packed form."""
        layout = layout_of(self.weight(nodes[0]), in_order=in_order)
        key = (layout, *(part.target for node in nodes for part in weight_of(node).all_input_nodes))
        if key not in self.packed:
            self.packed[key] = Weights({codes_name(node): self.weight(node) for node in nodes}, layout)
        return self.packed[key]

    def replace(self, node: fx.Node) -> None:
        if not holds_floats(node):
            raise UnsupportedError(f"no kernel computes in {dtype_of(node)}")
        if node.target is aten.linear.default:
            self.replace_linear(node)
            return
        kind, names = (
            (Experts, ["x", "ends"]) if node.target is ops.expert_linear else (Embedding, ["indices"])
        )
        if layer_works(kind, self.weight(node), dtype_of(node)):
            record(self.program, node, "kernel", f"{kind.kernel}: {self.weight(node).grid.describe()}")
            arguments = tuple(argument(node, name) for name in names)
            call_instead(self.program, node, kind(self.weights([node]), dtype_of(node)), arguments)

    def replace_linear(self, node: fx.Node) -> None:
        x, weight, dtype = node.all_input_nodes[0], self.weight(node), dtype_of(node)
        if len(weight.shape) != 2:
            raise UnsupportedError("its weight is not a matrix")
        nodes = [other for other in sorted(x.users) if other is node or self.can_merge(node, other)]
        rounder, floats = rounder_for(self.program, x) or (None, x)
        narrow = narrow_linear(weight, rounder.grid, dtype) if rounder else None
        detail = weight.grid.describe() + (f" x {rounder.grid.describe()}" if rounder else "")
        has_bias = any(bias_of(own) is not None for own in nodes)
        layer: Linear
        if narrow and rounder and layer_works(narrow, weight, dtype, rounder, has_bias=has_bias):
            layer, x = narrow(self.weights(nodes, in_order=True), dtype, rounder), floats
        elif layer_works(Linear, weight, dtype, has_bias=has_bias):
            layer = Linear(self.weights(nodes), dtype)
        else:
            return
        for own in nodes:
            record(self.program, own, "kernel", f"{layer.kernel}: {detail}")
        if len(nodes) == 1:
            call_instead(self.program, node, layer, (x, bias_of(node)))
        else:
            self.merge(nodes, layer, x)

    def can_merge(self, *pair: fx.Node) -> bool:
        """A part of a merged result is not dense, which neither the caller nor a view may see."""
        for node in pair:
            if (
                node.target is not aten.linear.default
                or node.args[0] is not pair[0].args[0]
                or node in self.seen
            ):
                return False
            if quantized_weight(self.program, weight_of(node)) is None or len(weight_of(node).users) > 1:
                return False
            if bias_of(node) is not None and constant_of(self.program, bias_of(node)) is None:
                return False
        kinds = {(w.grid, w.shape[1:], w.shape[0] % 16 == 0) for w in map(self.weight, pair)}
        return len(kinds) == 1

    def merge(self, nodes: Sequence[fx.Node], layer: Linear, x: fx.Node) -> None:
        program, widths, bias = self.program, [self.weight(node).shape[0] for node in nodes], None
        if any(bias_of(node) is not None for node in nodes):
            values = torch.zeros(sum(widths), dtype=layer.dtype, device=program.device)
            for node, part in zip(nodes, values.split(widths), strict=True):
                if (own := constant_of(program, bias_of(node))) is not None:
                    part.copy_(own)
            bias = infer_node(program, program.add_weight(f"{nodes[0].name}_biases", values))
        call = call_before(program, nodes[0], layer, (x, bias))
        SAMPLES.set(
            call, tuple(TensorType((*y.shape[:-1], sum(widths)), y.dtype) for y in samples_of(nodes[0]))
        )
        split = program.insert_before(nodes[0], aten.split_with_sizes.default, call, widths, -1)
        parts = [
            program.insert_before(nodes[0], operator.getitem, split, index) for index in range(len(nodes))
        ]
        for node, result in zip(nodes, parts, strict=True):
            program.replace(node, infer_node(program, result))
