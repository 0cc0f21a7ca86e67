"""One quantized layer as a module of its own, which passes gradients to its input."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.ir import ops
from fxquant.ir.layers import Layer, kind_of, quantized_weight, weight_of
from fxquant.ir.program import Program, argument
from fxquant.ir.signature import Input, Signature
from fxquant.models import as_module
from fxquant.models.module import ProgramModule
from fxquant.numerics.hadamard import hadamard_transform


@dataclass(frozen=True)
class Matrix:
    """The facts about a layer's weight that outlive its float values."""

    layer: Layer
    shape: tuple[int, ...]
    dtype: torch.dtype
    rank: int  # of the program's input


def empty_layer_program(dtype: torch.dtype, shape: Sequence[int | None], reach: int) -> Program:
    """It takes one tensor, whose sizes are free where `shape` has None, and at least `reach`. It returns one too."""
    dims = tuple(size or f"size_{axis}" for axis, size in enumerate(shape))
    free = [dim for dim in dims if isinstance(dim, str)]
    probes = tuple({dim: scale * (reach + 1 + i) for i, dim in enumerate(free)} for scale in (1, 3))
    signature = Signature(
        (Input("input", dtype, dims),), probes, ("input",), {"input": {"leaf": 0}}, output={"leaf": 0}
    )
    program = Program(fx.Graph(), {}, signature)
    program.graph.placeholder("x")
    program.graph.output([])
    return program


class QuantizedLayer(nn.Module):
    """Runs a one-layer program. `run` is that program's module: in float, frozen or lowered."""

    compute: Callable[[list[Tensor]], Sequence[object]] | None = None  # stands for `run`, in calibration

    def __init__(self, matrix: Matrix, run: ProgramModule) -> None:
        nn.Module.__init__(self)  # a subclass may also be a torch.nn layer, which would make itself a weight
        self.matrix, self.run = matrix, run

    @property
    def device(self) -> torch.device:
        return self.run.device

    def frozen(self) -> ProgramModule:
        """The module from which the weight's values can be read."""
        return self.run if self.run.source is None else as_module(self.run.frozen_program())

    def extra_repr(self) -> str:
        return f"{self.matrix.layer.kind}, {self.matrix.shape}"

    def forward(self, input: Tensor) -> Tensor:
        layer, rank, x = self.matrix.layer, self.matrix.rank, input
        if layer.kind == "embedding":
            return self._run(x.reshape(-1)).reshape(*x.shape, self.matrix.shape[1])
        if x.dtype is not self.matrix.dtype and _may_differ(x):
            return self.forward(x.to(self.matrix.dtype)).to(x.dtype)
        if layer.kind == "linear":
            rows = x if x.dim() == rank else x.reshape(*[1] * (rank - 2), -1, x.shape[-1])
            y = self._run(rows) if x.numel() else x.new_empty(0, self.matrix.shape[0])
            return y.reshape(*x.shape[:-1], self.matrix.shape[0])
        return self._run(x) if x.dim() == rank else self._run(x[None])[0]

    def _run(self, x: Tensor) -> Any:
        if self.compute is not None:
            return self.compute([x])[0]
        if x.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_exporting():
            return _StraightThrough.apply(x, self)
        return self.run(x)

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """For a layer with no bias of its own."""
        return with_bias(self(x), bias, self.matrix)

    def values(self) -> Tensor:
        """The weight of the float layer that computes the same."""
        node, weight = self.node, self.constant(weight_of(self.node))
        if self.matrix.layer.kind == "linear":
            return self._before_rewrites(weight)
        if self.matrix.layer.kind == "conv":  # each group's filters take their place among all channels
            stack = weight.unflatten(0, (argument(node, "groups"), -1)).transpose(0, 1)
            rows = self._before_rewrites(stack.flatten(1, 2))
            return rows.reshape(stack.shape).transpose(0, 1).flatten(0, 1)
        return weight

    def _before_rewrites(self, rows: Tensor) -> Tensor:
        """What stands before the layer is rounding, or a rewrite at run time, which is its own transpose."""
        node = self.node
        while (node := node.all_input_nodes[0]).op != "placeholder":
            if node.target is ops.hadamard:
                rows = hadamard_transform(rows, argument(node, "block"))
            elif node.target is ops.aten.mul.Tensor:
                rows = rows * self.constant(node.all_input_nodes[1])
        return rows

    @property
    def node(self) -> fx.Node:
        return next(filter(kind_of, self.run.outline.graph.nodes))

    def constant(self, node: fx.Node) -> Tensor:
        program = self.run.outline
        if self.run.source is not None:
            weights = self.run.source.weights(str(part.target) for part in node.all_input_nodes or [node])
            program = dataclasses.replace(program, weights=weights)
        codes = quantized_weight(program, node)
        return program.weight(node) if codes is None else codes.dequantize(self.matrix.dtype)


def _may_differ(x: Tensor) -> bool:
    """Mixed precision, and training with the norms in float32, give a layer another dtype than its weight has."""
    return x.dtype is torch.float32 or (x.is_floating_point() and torch.is_autocast_enabled(x.device.type))


def with_bias(y: Tensor, bias: Tensor | None, matrix: Matrix) -> Tensor:
    if bias is None:
        return y
    return y + (bias if matrix.layer.kind == "linear" else bias.view(-1, *[1] * (len(matrix.shape) - 2)))


class _StraightThrough(torch.autograd.Function):
    """The gradient of the float layer that has the quantized values. It keeps neither those nor the input."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: QuantizedLayer) -> Tensor:
        context.layer, context.shape = layer, x.shape
        return layer.run(x.detach()).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        layer: QuantizedLayer = context.layer
        node, weight = layer.node, layer.values()
        gradient = gradient.to(weight.dtype)
        if layer.matrix.layer.kind == "linear":
            gradient = gradient @ weight
        else:
            with torch.enable_grad():
                x = gradient.new_zeros(context.shape, requires_grad=True)
                options = {name: value for name, value in node.kwargs.items() if name != "bias"}
                y = node.target(x, weight, None, *node.args[3:], **options)  # type: ignore[operator]
                (gradient,) = torch.autograd.grad(y, x, gradient)
        return gradient, None
