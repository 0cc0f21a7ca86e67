"""A graph as JSON. Reading one imports nothing and evaluates no text: it only looks up known operators."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from fxquant.config.dtypes import Role
from fxquant.errors import ExportError, LoadError
from fxquant.ir.layers import Layer

_ARITHMETIC = "getitem add sub mul truediv floordiv mod pow neg pos eq ne lt le gt ge and_ or_ lshift rshift"
_SYMBOLIC = "sym_int sym_float sym_max sym_min sym_not sym_ite sym_sqrt sym_sum"
_FUNCTIONS: dict[str, Any] = {
    **{f"operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"torch.{name}": getattr(torch, name) for name in _SYMBOLIC.split()},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
    "torch._sym_sqrt": torch._sym_sqrt,  # type: ignore[attr-defined]
    "cond": torch.ops.higher_order.cond,
}
_NAMES = {function: name for name, function in _FUNCTIONS.items()}
# Functional operators that reach beyond their tensors.
_REFUSED = ("from_file", "_print")
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_IDENTIFIER = re.compile(r"[A-Za-z]\w*", re.ASCII)


def _operator(name: str) -> Any:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    parts = re.fullmatch(r"(aten|fxquant)\.(\w+)\.(\w+)", name, re.ASCII)
    if parts is None or parts[2] in _REFUSED:
        return None
    target = getattr(getattr(getattr(torch.ops, parts[1]), parts[2], None), parts[3], None)
    is_tensor_operator = isinstance(target, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(
        target.name()
    )
    return target if is_tensor_operator and not target._schema.is_mutable else None  # type: ignore[union-attr]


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
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "torch" and isinstance(constant := vars(torch).get(content), _CONSTANTS):
        return constant
    readers = {"node": nodes.__getitem__, "device": lambda _: torch.device("cpu"), "float": float}
    return complex(*content) if kind == "complex" else readers[kind](content)  # type: ignore[operator]


def encode(graph: fx.Graph, modules: Mapping[str, nn.Module]) -> list[dict[str, Any]]:
    indices = {node: index for index, node in enumerate(graph.nodes)}
    entries = []
    for node in graph.nodes:
        entry: dict[str, Any] = {"op": node.op, "name": node.name}
        if node.op == "call_function":
            entry["op"] = _NAMES.get(node.target) or str(node.target)
            if _operator(entry["op"]) is not node.target:
                raise ExportError(
                    f"The graph calls {node.target} in {node.meta.get('module') or 'the model'}. A saved model may "
                    "hold only PyTorch's own operators and fxquant's, so that it loads anywhere; replace that one."
                )
        elif node.op == "get_attr":
            entry["target"] = node.target
            if isinstance(body := modules.get(node.target), fx.GraphModule):
                entry["graph"] = encode(body.graph, dict(body.named_children()))
        details = {
            "args": encode_value(node.args, indices),
            "kwargs": {name: encode_value(value, indices) for name, value in node.kwargs.items()},
            "module": node.meta.get("module"),
            "cache": node.meta.get("cache"),
            "layer": (layer := node.meta.get("layer"))
            and [layer.name, layer.kind, layer.role and layer.role.name],
        }
        entries.append(entry | {key: value for key, value in details.items() if value})
    return entries


def decode(entries: list[dict[str, Any]], weights: Collection[str]) -> tuple[fx.Graph, dict[str, nn.Module]]:
    graph = fx.Graph()
    nodes: list[fx.Node] = []
    modules: dict[str, nn.Module] = {}
    for entry in entries:
        kind, name = entry["op"], _identifier(entry["name"].lstrip("_"))
        args = tuple(decode_value(entry.get("args", []), nodes))
        kwargs = {
            _identifier(key): decode_value(value, nodes) for key, value in entry.get("kwargs", {}).items()
        }
        if kind == "placeholder":
            node = graph.placeholder(name)
        elif kind == "output":
            node = graph.output(args[0])
        elif kind == "get_attr":
            target = _identifier(entry["target"])
            if "graph" in entry:
                body, children = decode(entry["graph"], ())
                modules[target] = fx.GraphModule(children, body)
            elif target not in weights or hasattr(fx.GraphModule, target):
                raise LoadError(f"The graph reads the weight {target!r}, which the weights file lacks.")
            node = graph.create_node("get_attr", target, name=name)
        elif (function := _operator(kind)) is not None:
            node = graph.create_node("call_function", function, args, kwargs, name=name)
        else:
            raise LoadError(
                f"The graph calls {kind!r}, which is not an allowed operator in this version of PyTorch."
            )
        node.meta = {key: str(entry[key]) for key in ("module", "cache") if key in entry}
        if "layer" in entry:
            layer_name, layer_kind, role = entry["layer"]
            node.meta["layer"] = Layer(layer_name, layer_kind, role and Role[role])
        nodes.append(node)
    return graph, modules


def _identifier(name: str) -> str:
    """Names become part of generated code, so nothing else may pass for one."""
    if not _IDENTIFIER.fullmatch(name):
        raise LoadError(f"The graph holds the name {name!r}, which is no plain identifier.")
    return name
