"""A graph as JSON. Reading one imports nothing and evaluates no text: it only looks up known operators."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from fxquant.backends.saved import operators
from fxquant.compat import torch_api
from fxquant.config.dtypes import Role
from fxquant.errors import ExportError, LoadError
from fxquant.ir.annotations import MODULE, module_of
from fxquant.ir.layers import CACHE, LAYER, Layer

_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
# fx turns a graph into Python. Node names are made afresh, and keywords must be the operator's own, so all that
# reaches that code from a file is weights' names and string constants. Neither can end its place there.
_ATTRIBUTE = re.compile(r"(?=\w{1,1000}\Z)[A-Za-z]\w*_\w+", re.ASCII)
_STRING = re.compile(r"[^'\\\x00-\x1f\x7f-\U0010ffff]{0,1000}")


def encode_value(value: Any, indices: Mapping[fx.Node, int] | None = None) -> Any:
    if isinstance(value, fx.Node) and indices is not None:
        return {"node": indices[value]}
    if isinstance(value, (list, tuple)):
        return [encode_value(item, indices) for item in value]
    if isinstance(value, _CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": "cpu"}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    raise ExportError(f"The graph has a constant of type {type(value).__name__}, which cannot be saved.")


def decode_value(value: Any, nodes: Sequence[fx.Node] = ()) -> Any:
    if isinstance(value, list):
        return [decode_value(item, nodes) for item in value]
    if isinstance(value, str) and not _STRING.fullmatch(value):
        raise ValueError(f"the graph holds the text {value[:40]!r}, which no operator takes")
    if isinstance(value, int) and abs(value) >= 1 << 64:
        raise ValueError("the graph holds a number of over 64 bits")
    if not isinstance(value, dict):
        return value
    match list(value.items()):
        case [("node", int(index))] if 0 <= index < len(nodes):
            return nodes[index]
        case [("torch", str(name))] if isinstance(vars(torch).get(name), _CONSTANTS):
            return vars(torch)[name]
        case [("device", _)]:
            return torch.device("cpu")
        case [("float", "inf" | "-inf" | "nan" as text)]:
            return float(text)
        case [("complex", [float(real), float(imaginary)])]:
            return complex(real, imaginary)
    raise ValueError(f"the graph holds the unknown value {str(value)[:60]}")


def encode(graph: fx.Graph, modules: Mapping[str, nn.Module]) -> list[dict[str, Any]]:
    indices = {node: index for index, node in enumerate(graph.nodes)}
    entries = []
    for node in graph.nodes:
        entry: dict[str, Any] = {"op": node.op, "name": node.name}  # the name is for people
        if node.op == "call_function":
            entry["op"] = operators.name_of(node.target)
            if entry["op"] is None:
                raise ExportError(
                    f"The graph calls {node.target} in {module_of(node) or 'the model'}. A saved model may "
                    "hold only the listed operators of PyTorch and fxquant, to be safe to load. Replace that one."
                )
        elif node.op == "get_attr":
            entry["target"] = node.target
            if isinstance(body := modules.get(node.target), fx.GraphModule):
                entry["graph"] = encode(body.graph, dict(body.named_children()))
        details = {
            "args": encode_value(node.args, indices),
            "kwargs": {name: encode_value(value, indices) for name, value in node.kwargs.items()},
            "module": MODULE.get(node),
            "cache": CACHE.get(node),
            "layer": (layer := LAYER.get(node)) and [layer.name, layer.kind, layer.role and layer.role.name],
        }
        entries.append(entry | {key: value for key, value in details.items() if value})
    return entries


def decode(entries: list[dict[str, Any]], weights: Collection[str]) -> tuple[fx.Graph, dict[str, nn.Module]]:
    kinds = [entry["op"] for entry in entries]
    inputs = kinds.count("placeholder")
    if kinds.count("output") != 1 or kinds[-1] != "output" or "placeholder" in kinds[inputs:]:
        raise ValueError("a graph must start with its inputs and end with its one output")
    graph = fx.Graph()
    nodes: list[fx.Node] = []
    modules: dict[str, nn.Module] = {}
    for kind, entry in zip(kinds, entries, strict=True):
        args = tuple(decode_value(list(entry.get("args", [])), nodes))
        if kind == "placeholder":
            node = graph.placeholder(f"input_{len(nodes)}")
        elif kind == "output":
            node = graph.output(list(args[0]))
        elif kind == "get_attr":
            node = graph.create_node("get_attr", _attribute(entry, weights, modules))
        else:
            function, kwargs = _function(kind, entry.get("kwargs", {}))
            node = graph.call_function(function, args, {k: decode_value(v, nodes) for k, v in kwargs.items()})
        if "module" in entry:
            MODULE.set(node, str(entry["module"]))
        if "cache" in entry:
            CACHE.set(node, str(entry["cache"]))
        if "layer" in entry:
            layer_name, layer_kind, role = entry["layer"]
            LAYER.set(node, Layer(str(layer_name), layer_kind, Role[role] if role else None))
        nodes.append(node)
    return graph, modules


def _attribute(entry: dict[str, Any], weights: Collection[str], modules: dict[str, nn.Module]) -> str:
    """The name of a weight, or of a subgraph, which is added to `modules`."""
    target = entry["target"]
    if not _ATTRIBUTE.fullmatch(target) or hasattr(fx.GraphModule, target):
        raise LoadError(
            f"The graph holds the name {target[:60]!r}, which is no plain identifier of a weight."
        )
    if "graph" in entry and target not in weights:
        body, children = decode(entry["graph"], ())
        modules[target] = fx.GraphModule(children, body)
    elif target not in weights:
        raise LoadError(f"The graph reads the weight {target!r}, which the weights file lacks.")
    return target


def _function(name: str, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    function = operators.find(name)
    if function is None:
        raise LoadError(f"The graph calls {name[:60]!r}, which is not an allowed operator in this version.")
    known = torch_api.parameter_names(function)
    for key in kwargs:
        if key not in known:
            raise LoadError(f"The graph gives {name} the argument {key[:60]!r}, which it does not take.")
    return function, kwargs
