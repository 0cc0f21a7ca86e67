"""A layer of a whole graph, cut out so that the model's own Python can call it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from fxquant.analysis.originals import stored_weight
from fxquant.compat.torch_api import real_tensors
from fxquant.hosts.basis import Basis
from fxquant.hosts.layers import Matrix, QuantizedLayer, empty_layer_program, with_bias
from fxquant.ir import ops
from fxquant.ir.annotations import module_of
from fxquant.ir.layers import LAYER_OPS, Layer, bias_of, channel_axis, takes_bias, weight_of
from fxquant.ir.originals import Change
from fxquant.ir.program import Program, argument
from fxquant.ir.types import dtype_of, infer_types, sample_shape
from fxquant.models import as_module
from fxquant.models.module import ProgramModule
from fxquant.runs.modes import plain_modes


class CutLayer:
    """It takes and gives the model's own channels, whatever the rewrites made of them in the graph.

    `own_bias` is what the graph's layer adds, in the model's terms. `runs_alone` is False where that is not known.
    """

    def __init__(
        self,
        run: ProgramModule,
        nodes: Sequence[fx.Node],
        changes: Sequence[Change],
        own_bias: Tensor | None,
        *,
        runs_alone: bool,
    ) -> None:
        self.run, self.node, self.changes, self.own_bias = run, nodes[0], changes, own_bias
        # Each call of a reused layer has a range of its own, and Python does not say which call this is.
        self.rounds_input = len(nodes) == 1
        weight, kind = weight_of(self.node), LAYER_OPS[self.node.target][0]
        self.runs_alone = runs_alone and (
            takes_bias(self.node) or self.node.target is ops.aten.embedding.default
        )
        rank = 1 if kind == "embedding" else len(sample_shape(self.node))
        self.matrix = Matrix(
            Layer(module_of(self.node), kind), sample_shape(weight), dtype_of(weight), max(rank, 1)
        )

    @property
    def device(self) -> torch.device:
        return self.run.device

    @functools.cached_property
    @plain_modes()
    @real_tensors()
    def _basis(self) -> Basis:
        return Basis(self.changes, self.device)

    @functools.cached_property
    @plain_modes()
    @real_tensors()
    def _layer(self) -> QuantizedLayer:
        program, source = self._program(), self.run.source
        is_packed = weight_of(self.node).target is ops.dequantize_weight
        return QuantizedLayer(
            self.matrix, source.lower(program) if source and is_packed else as_module(program)
        )

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        basis, axis = self._basis, channel_axis(self.node)
        if basis.inputs:
            x = basis.to_layer(x.movedim(axis, -1)).movedim(-1, axis).to(x.dtype)
        y = self._layer(x)
        if basis.outputs:
            y = basis.from_layer(y.movedim(axis, -1)).movedim(-1, axis).to(y.dtype)
        if self.own_bias is not None:
            bias = -self.own_bias if bias is None else bias - self.own_bias
        return with_bias(y, bias, self.matrix)

    @plain_modes()
    def values(self) -> Tensor:
        node, kind, basis = weight_of(self.node), self.matrix.layer.kind, self._basis
        weight = self._constant(node)
        if kind == "conv":
            stack = weight.unflatten(0, (argument(self.node, "groups"), -1))  # [groups, out, in, ...]
            weight = _along(basis.original_columns, stack.transpose(0, 1), 1, 2).transpose(0, 1).flatten(0, 1)
            weight = _along(basis.original_rows, weight, 0, 0)
        elif kind == "conv_transpose":
            stack = weight.unflatten(0, (argument(self.node, "groups"), -1))  # [groups, in, out, ...]
            weight = _along(basis.original_rows, stack.transpose(0, 1), 1, 2).transpose(0, 1).flatten(0, 1)
        elif kind == "embedding":
            weight = basis.original_rows(weight)
        else:
            weight = basis.original_rows(basis.original_columns(weight).mT).mT
        return weight.to(self.matrix.dtype).contiguous()

    def _constant(self, node: fx.Node) -> Tensor:
        if node.op == "get_attr":
            return self.run.read_weight(str(node.target))
        return node.target(*fx.node.map_arg(node.args, self._constant))  # type: ignore[operator]

    def _program(self) -> Program:
        node, kind = self.node, self.matrix.layer.kind
        place = 1 if kind == "embedding" else 0
        x = node.args[place]
        assert isinstance(x, fx.Node)
        shape: list[int | None] = [None] * self.matrix.rank
        if kind != "embedding":
            shape[channel_axis(node)] = sample_shape(x)[channel_axis(node)]
        reach = max(sample_shape(x)[channel_axis(node) :][1:], default=1)
        program = empty_layer_program(torch.int64 if kind == "embedding" else dtype_of(x), shape, reach)

        @functools.cache
        def copied(old: fx.Node) -> fx.Node:
            if old.op == "get_attr":
                return program.add_weight(str(old.target), self._constant(old))
            return call(old.target, *fx.node.map_arg(old.args, copied))

        def call(target: fx.node.Target, *args: fx.node.Argument) -> fx.Node:
            return program.insert_before(program.output_node, target, *args)

        value = program.placeholders[0]
        if x.target is ops.fake_quantize:
            value = call(x.target, value, *fx.node.map_arg(x.args[1:], copied))
        elif x.target is ops.dequantize and self.rounds_input:
            _, grid, dtype, *params = (None, *fx.node.map_arg(x.args[1:], copied))
            value = call(ops.dequantize, call(ops.quantize, value, grid, *params), grid, dtype, *params)
        with program.graph.inserting_before(program.output_node):
            given = {x: value} | {old: copied(old) for old in node.all_input_nodes if old is not x}
            program.output_node.args = ([program.graph.node_copy(node, given.__getitem__)],)
        infer_types(program)
        return program


def has_constant_operands(node: fx.Node) -> bool:
    return all(operand is None or stored_weight(operand) for operand in (weight_of(node), bias_of(node)))


def _along(undo: Callable[[Tensor], Tensor], weight: Tensor, first: int, last: int) -> Tensor:
    """Applies `undo` to the channels that the axes from `first` to `last` make up together."""
    channels = weight.flatten(first, last).movedim(first, -1)
    return undo(channels).movedim(-1, first).reshape(weight.shape)
