"""Cuts a graph into partitions of native nodes, each one call, with PyTorch's nodes between them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.backends.cpu.nodes import OPERATOR, native, operator_of
from fxquant.ir.annotations import module_of
from fxquant.ir.program import Program
from fxquant.ir.types import SAMPLES, dtype_of, is_tensor, samples_of
from fxquant.kernels.attention import Attention
from fxquant.kernels.build import Library
from fxquant.kernels.elementwise import copy
from fxquant.kernels.experts import Experts
from fxquant.kernels.function import NativeFunction
from fxquant.kernels.plan import Operator, PlanBuilder, View, constant
from fxquant.kernels.weights import PackedMatrix, pack
from fxquant.models.frozen_source import Readers

_MASK = 3  # the mask's place among an attention node's arguments
Constants = dict[str, View]


@dataclass(frozen=True)
class Numbered:
    """A partition's inputs are numbered first, then the result of each operator."""

    number: int


@dataclass(frozen=True, eq=False)
class Script:
    calls: Sequence[tuple[Operator, Sequence[object]]]  # the arguments hold `Numbered`s and constant `View`s
    outputs: list[tuple[Numbered, torch.dtype | None]]

    def __call__(self, builder: PlanBuilder, *inputs: object) -> list[View | int]:
        values: list[Any] = list(inputs)

        def load(item: object) -> object:
            if isinstance(item, Numbered):
                return values[item.number]
            if isinstance(item, (list, tuple)) and not isinstance(item, View):
                return [load(part) for part in item]
            return item

        for kernel, arguments in self.calls:
            values.append(kernel.plan(builder, *map(load, arguments)))
        results = [(values[value.number], dtype) for value, dtype in self.outputs]
        return [x if dtype is None or x.dtype is dtype else copy(builder, x, dtype) for x, dtype in results]


class Partition(nn.Module):
    contents = ""  # its kernels in order, each with its module's path, for people

    def __init__(
        self, library: Library, script: Script, growing_masks: Sequence[int], constants: Constants
    ) -> None:
        super().__init__()
        self.script, self.constants = script, constants
        self.function = NativeFunction(library, script, growing_masks)

    def forward(self, *inputs: object) -> list[Tensor | int]:
        return self.function(*inputs)

    def readers(self) -> Readers:
        found: Readers = {name: functools.partial(_values, view) for name, view in self.constants.items()}
        for matrix in _matrices(kernel for kernel, _ in self.script.calls):
            found |= matrix.readers(self.function.library)
        for kernel, _ in self.script.calls:
            found |= kernel.stack.readers(self.function.library) if isinstance(kernel, Experts) else {}
        return found

    def extra_repr(self) -> str:
        names = [type(kernel).__name__ for kernel, _ in self.script.calls]
        return ", ".join(f"{names.count(name)} {name}" for name in dict.fromkeys(names))


def _matrices(operators: Iterable[Operator]) -> list[PackedMatrix]:
    return [kernel.matrix for kernel in operators if hasattr(kernel, "matrix")]


def _values(view: View) -> Tensor:
    assert view.buffer.block is not None
    return view.buffer.block.tensor(view.dtype).view(view.shape)


def _reads_as_growing_mask(user: fx.Node, node: fx.Node) -> bool:
    kernel = operator_of(user)
    return isinstance(kernel, Attention) and kernel.entries is not None and user.args[_MASK] is node


def _levels(program: Program) -> dict[fx.Node, int]:
    """Native nodes get odd levels and PyTorch's even ones, each as early as it can be.

    PyTorch's nodes that depend on no input get none: they wait for their first user, so that simulated
    weights are not all unpacked at once.
    """
    levels = dict.fromkeys(program.placeholders, 0)
    for node in program.graph.nodes:
        known = [levels[source] for source in node.all_input_nodes if source in levels]
        if node.target is native:
            # A growing mask must come from outside, as its size is no part of a plan.
            masks = [
                x for x in node.all_input_nodes if x.target is native and _reads_as_growing_mask(node, x)
            ]
            levels[node] = max([0, *known, *(levels[mask] + 1 for mask in masks)]) | 1
        elif known and node.op != "output":
            levels[node] = max(known) + max(known) % 2
    return levels


def _make_partition(
    program: Program, library: Library, nodes: list[fx.Node], shared: Constants
) -> tuple[Partition, list[fx.Node], list[fx.Node]]:
    """The module, the nodes that it reads and the nodes that it stands for."""
    inside = set(nodes)
    sources = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
    inputs = [source for source in sources if source not in inside and program.constant(source) is None]
    outputs = [node for node in nodes if any(user not in inside for user in node.users)]
    values = {node: Numbered(number) for number, node in enumerate([*inputs, *nodes])}

    constants: Constants = {}

    def refer(node: fx.Node) -> Any:
        if node in values:
            return values[node]
        if (name := str(node.target)) not in shared:
            shared[name] = constant(program.weight(node))
        return constants.setdefault(name, shared[name])

    calls = [(OPERATOR.of(node), fx.node.map_arg(node.args, refer)) for node in nodes]
    script = Script(calls, [(values[node], dtype_of(node) if is_tensor(node) else None) for node in outputs])
    masks = [
        i
        for i, x in enumerate(inputs)
        if any(_reads_as_growing_mask(user, x) for user in inside & set(x.users))
    ]
    return Partition(library, script, masks, constants), inputs, outputs


def partition(program: Program, library: Library, constants: Constants) -> None:
    pack(library, _matrices(map(OPERATOR.of, program.calls(native))))
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()

    def copied(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copied)
        return copies[node]

    by_level: dict[int, list[fx.Node]] = {}
    for node, level in _levels(program).items():
        by_level.setdefault(level, []).append(node)
    for level, nodes in sorted(by_level.items()):
        if level % 2 == 0:
            for node in nodes:
                copied(node)
            continue
        name = f"partition_{level // 2}"
        program.modules[name], inputs, outputs = _make_partition(program, library, nodes, constants)
        steps = (f"{type(operator_of(node)).__name__} {module_of(node)}".strip() for node in nodes)
        vars(program.modules[name])["contents"] = ", ".join(steps)
        call = graph.call_module(name, tuple(map(copied, inputs)))
        for index, node in enumerate(outputs):
            copies[node] = graph.call_function(operator.getitem, (call, index))
            SAMPLES.set(copies[node], samples_of(node))
    graph.output(fx.node.map_arg(program.outputs, copied))
    program.graph = graph
    program.prune()
