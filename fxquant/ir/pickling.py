"""Makes programs picklable. A graph is not: it is a deep chain of nodes, whose operators have no importable name."""

from __future__ import annotations

import copyreg
import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from fxquant.ir.placement import name_device
from fxquant.ir.program import Program
from fxquant.ir.types import SAMPLES


@dataclass(frozen=True)
class _NodeNumber:
    node: int


@dataclass(frozen=True)
class _Operator:
    path: str  # under torch.ops


@dataclass(frozen=True)
class _Graph:
    nodes: list[tuple[Any, ...]]
    subgraphs: dict[str, _Graph]

    @staticmethod
    def of(graph: fx.Graph, modules: Mapping[str, nn.Module]) -> _Graph:
        subgraphs = {
            name: _Graph.of(module.graph, dict(module.named_children()))
            for name, module in modules.items()
            if isinstance(module, fx.GraphModule)
        }
        references: dict[fx.Node, Any] = {
            node: _NodeNumber(number) for number, node in enumerate(graph.nodes)
        }
        nodes = []
        for node in graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), references.__getitem__)
            meta = dict(node.meta)
            if node.op == "get_attr" and node.target in subgraphs and SAMPLES.key in meta:
                meta[SAMPLES.key] = len(meta[SAMPLES.key])  # they are the subgraph itself
            nodes.append((node.op, _named(node.target), args, kwargs, node.name, meta))
        return _Graph(nodes, subgraphs)

    def build(self) -> tuple[fx.Graph, dict[str, nn.Module]]:
        modules: dict[str, nn.Module] = {}
        for name, subgraph in self.subgraphs.items():
            graph, children = subgraph.build()
            modules[name] = fx.GraphModule(children, graph)
        graph, nodes = fx.Graph(), list[fx.Node]()
        for op, target, args, kwargs, name, meta in self.nodes:
            args, kwargs = fx.node.map_aggregate(
                (args, kwargs), lambda item: nodes[item.node] if isinstance(item, _NodeNumber) else item
            )
            if isinstance(target, _Operator):
                target = functools.reduce(getattr, target.path.split("."), torch.ops)
            nodes.append(graph.create_node(op, target, args, kwargs, name))
            nodes[-1].meta = dict(meta)
            if op == "get_attr" and target in modules and SAMPLES.key in meta:
                SAMPLES.set(nodes[-1], (modules[target],) * meta[SAMPLES.key])
        return graph, modules


def _named(target: fx.node.Target) -> fx.node.Target | _Operator:
    if target is torch.ops.higher_order.cond:
        return _Operator("higher_order.cond")
    return _Operator(str(target)) if hasattr(target, "overloadpacket") else target


def _reduce(program: Program) -> tuple[Callable[..., Program], tuple[object, ...]]:
    graph = _Graph.of(program.graph, program.modules)
    modules = {name: module for name, module in program.modules.items() if name not in graph.subgraphs}
    # The example is the user's data, and the folders are this machine's.
    private = {"example": None, "scratch": None, "carried": dataclasses.replace(program.carried, folder=None)}
    return _restore, (graph, {**vars(program), "graph": None, "modules": modules, **private})


def _restore(graph: _Graph, fields: dict[str, Any]) -> Program:
    program = Program(**fields)
    program.graph, subgraphs = graph.build()
    program.modules = {**program.modules, **subgraphs}
    if program.device.type != "meta":  # torch.load's map_location moves only the weights
        name_device(program.graph, subgraphs.values(), program.device)
    return program


copyreg.pickle(Program, _reduce)
