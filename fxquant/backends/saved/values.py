"""The arguments of a graph's operators as JSON."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxquant.errors import ExportError

_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
# fx writes a string into Python code, between quotes that it must not be able to end.
_STRING = re.compile(r"[^'\\\x00-\x1f\x7f-\U0010ffff]{0,1000}")


def encode_value(value: object, indices: Mapping[fx.Node, int] | None = None) -> object:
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


def decode_value(value: object, nodes: Sequence[fx.Node] = ()) -> Any:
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
