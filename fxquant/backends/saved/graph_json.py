"""A graph as JSON. Reading one imports nothing and evaluates no text: it only looks up known operators."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence

from torch import fx, nn

from fxquant.backends.saved import operators, schema
from fxquant.backends.saved.values import decode_value, encode_value
from fxquant.compat import torch_api
from fxquant.config.dtypes import Role
from fxquant.errors import ExportError, LoadError
from fxquant.ir.annotations import MODULE, module_of
from fxquant.ir.layers import CACHE, LAYER, Layer

# fx turns a graph into Python. Node names are made afresh, and keywords must be the operator's own, so all that
# reaches that code from a file is string constants and weights' names. Neither can end its place there.
_ATTRIBUTE = re.compile(r"(?=\w{1,1000}\Z)[A-Za-z]\w*_\w+", re.ASCII)


def encode(graph: fx.Graph, modules: Mapping[str, nn.Module]) -> tuple[schema.Node, ...]:
    indices = {node: index for index, node in enumerate(graph.nodes)}
    entries = []
    for node in graph.nodes:
        target = str(node.target) if node.op == "get_attr" else ""
        body, layer = modules.get(target), LAYER.get(node)
        entry = schema.Node(
            op=_operator_name(node) if node.op == "call_function" else node.op,
            name=node.name,
            target=target,
            graph=encode(body.graph, dict(body.named_children()))
            if isinstance(body, fx.GraphModule)
            else None,
            args=tuple(encode_value(value, indices) for value in node.args),
            kwargs={name: encode_value(value, indices) for name, value in node.kwargs.items()},
            module=module_of(node),
            cache=CACHE.get(node, ""),
            layer=(layer.name, layer.kind, layer.role.name if layer.role else None) if layer else None,
        )
        entries.append(entry)
    return tuple(entries)


def _operator_name(node: fx.Node) -> str:
    name = operators.name_of(node.target)
    if name is None:
        raise ExportError(
            f"The graph calls {node.target} in {module_of(node) or 'the model'}. A saved model may "
            "hold only the listed operators of PyTorch and fxquant, to be safe to load. Replace that one."
        )
    return name


def decode(entries: Sequence[schema.Node], weights: Collection[str]) -> tuple[fx.Graph, dict[str, nn.Module]]:
    kinds = [entry.op for entry in entries]
    inputs = kinds.count("placeholder")
    if kinds.count("output") != 1 or kinds[-1] != "output" or "placeholder" in kinds[inputs:]:
        raise ValueError("a graph must start with its inputs and end with its one output")
    graph = fx.Graph()
    nodes: list[fx.Node] = []
    modules: dict[str, nn.Module] = {}
    for entry in entries:
        args = tuple(decode_value(value, nodes) for value in entry.args)
        if entry.op == "placeholder":
            node = graph.placeholder(f"input_{len(nodes)}")
        elif entry.op == "output":
            node = graph.output(list(args[0]))
        elif entry.op == "get_attr":
            node = graph.create_node("get_attr", _attribute(entry, weights, modules))
        else:
            kwargs = {name: decode_value(value, nodes) for name, value in entry.kwargs.items()}
            node = graph.call_function(_function(entry), args, kwargs)
        if entry.module:
            MODULE.set(node, entry.module)
        if entry.cache:
            CACHE.set(node, entry.cache)
        if entry.layer:
            name, kind, role = entry.layer
            LAYER.set(node, Layer(name, kind, Role[role] if role else None))
        nodes.append(node)
    return graph, modules


def _attribute(entry: schema.Node, weights: Collection[str], modules: dict[str, nn.Module]) -> str:
    """The name of a weight, or of a subgraph, which is added to `modules`."""
    target = entry.target
    if not _ATTRIBUTE.fullmatch(target) or hasattr(fx.GraphModule, target):
        raise LoadError(
            f"The graph holds the name {target[:60]!r}, which is no plain identifier of a weight."
        )
    if entry.graph is not None and target not in weights:
        body, children = decode(entry.graph, ())
        modules[target] = fx.GraphModule(children, body)
    elif target not in weights:
        raise LoadError(f"The graph reads the weight {target!r}, which the weights file lacks.")
    return target


def _function(entry: schema.Node) -> operators.Function:
    function = operators.find(entry.op)
    if function is None:
        raise LoadError(
            f"The graph calls {entry.op[:60]!r}, which is not an allowed operator in this version."
        )
    known = torch_api.parameter_names(function)
    for key in entry.kwargs:
        if key not in known:
            raise LoadError(f"The graph gives {entry.op} the argument {key[:60]!r}, which it does not take.")
    return function
