"""The structure around the tensors of a call or a result, as plain JSON data.

A tree is {"leaf": index}, {"value": constant}, {"list": [...]}, {"tuple": [...]}, {"dict": [[key, tree]]}
or {"record": class name, "fields": {...}}, for named tuples, dataclasses and Hugging Face outputs.
The results of an ONNX file are {"outputs": [their names]}. In a region's call, {"cache": true} is the model's KV cache,
and a leaf with a "fill" (see `fills`) may be None.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import importlib
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from fxquant.config.fields import JsonObject, class_name
from fxquant.errors import CaptureError, InputError

Tree = JsonObject
CACHE: Tree = {"cache": True}

_record_classes: dict[str, type] = {}


class Outputs(tuple[Any, ...]):
    """An ONNX model's results, in the file's order. They can be picked by name too."""

    names: Sequence[str] = ()

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.names:
            raise KeyError(f"The model has no output {key!r}; it has {', '.join(self.names)}.")
        return super().__getitem__(self.names.index(key) if isinstance(key, str) else key)


def is_constant(value: object) -> bool:
    return value is None or isinstance(value, (bool, int, float, str))


def _record_fields(value: object) -> dict[str, object] | None:
    if dataclasses.is_dataclass(value):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else None


def flatten(value: object, leaves: list[Any], where: str, cache: object = None) -> Tree:
    """Appends the tensors in `value` to `leaves`, and returns the tree around them."""
    if isinstance(value, (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)):
        leaves.append(value)
        return {"leaf": len(leaves) - 1}
    if is_constant(value):
        return {"value": value}
    if value is cache:
        return CACHE
    if (fields := _record_fields(value)) is not None:
        _record_classes[class_name(type(value))] = type(value)
        children = {name: flatten(item, leaves, f"{where}.{name}", cache) for name, item in fields.items()}
        return {"record": class_name(type(value)), "fields": children}
    if isinstance(value, Mapping) and all(map(is_constant, value)):
        return {
            "dict": [[key, flatten(item, leaves, f"{where}[{key!r}]", cache)] for key, item in value.items()]
        }
    if isinstance(value, (list, tuple)):
        items = [flatten(item, leaves, f"{where}[{index}]", cache) for index, item in enumerate(value)]
        is_size = {"is_size": True} if isinstance(value, torch.Size) else {}
        return {"list" if isinstance(value, list) else "tuple": items, **is_size}
    raise CaptureError(
        f"{where} is a {type(value).__name__}, which a graph cannot carry. Use tensors, numbers and strings "
        "in tuples, lists, dicts or dataclasses, or use QuantizationMode.eager_mode."
    )


def rebuild(tree: Tree, leaves: Sequence[object], cache: object = None) -> Any:
    if "leaf" in tree:
        return leaves[tree["leaf"]]
    if "value" in tree:
        return tree["value"]
    if tree == CACHE:
        return cache
    if "outputs" in tree:
        outputs = Outputs(leaves)
        outputs.names = tree["outputs"]
        return outputs
    if "record" in tree:
        fields = {name: rebuild(child, leaves, cache) for name, child in tree["fields"].items()}
        record = _record_class(tree["record"], tuple(fields))
        if dataclasses.is_dataclass(
            record
        ):  # another version of its library may have renamed an unused field
            known = {field.name for field in dataclasses.fields(record)}
            fields = {name: value for name, value in fields.items() if name in known or value is not None}
        return record(**fields)
    if "dict" in tree:
        return {key: rebuild(child, leaves, cache) for key, child in tree["dict"]}
    items = [rebuild(child, leaves, cache) for child in tree["list" if "list" in tree else "tuple"]]
    return items if "list" in tree else torch.Size(items) if "is_size" in tree else tuple(items)


def with_fills(tree: Any, fills: Mapping[int, str]) -> Any:
    """A copy in which the leaves of these indices may be None."""
    if isinstance(tree, list):
        return [with_fills(item, fills) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if isinstance(index := tree.get("leaf"), int) and index in fills:
        return tree | {"fill": fills[index]}
    return {key: with_fills(item, fills) for key, item in tree.items()}


def leaves_like(tree: Tree, value: object) -> list[object]:
    """The tensors and sizes of a result, at the places where tracing found them; none if it has other places."""
    leaves: dict[int, object] = {}
    try:
        collect(tree, value, leaves, "", (Tensor, int, float))
    except InputError:
        return []
    return [leaves[index] for index in sorted(leaves)]


def collect(
    tree: Tree, value: object, leaves: dict[int, Any], where: str, kinds: tuple[type, ...] = (Tensor,)
) -> None:
    """Puts the tensors of `value` into `leaves`, if `value` has the structure and constants of `tree`.

    For a tensor that is None it puts the name of its fill.
    """
    if value is None and "fill" in tree:
        leaves[tree["leaf"]] = tree["fill"]
    elif "leaf" in tree:
        if not isinstance(value, kinds):
            raise InputError(f"{where} must be a tensor, not {type(value).__name__}.")
        leaves[tree["leaf"]] = value
    elif "value" in tree:
        if not is_constant(value) or value != tree["value"]:
            raise InputError(
                f"{where} was {tree['value']!r} in the example, and is fixed in the graph. "
                "To use another value, capture the model with an example that has it."
            )
    elif tree != CACHE:
        expected = tree.get("fields") or dict(
            tree.get("dict") or enumerate(tree.get("list") or tree.get("tuple", ()))
        )
        given = _record_fields(value) or value
        if isinstance(given, (list, tuple)):
            given = dict(enumerate(given))
        if not isinstance(given, Mapping) or set(given) != set(expected):
            raise InputError(f"{where} must have the entries {list(expected)}, as it had in the example.")
        for key, child in expected.items():
            collect(child, given[key], leaves, f"{where}[{key!r}]", kinds)


def _record_class(name: str, fields: tuple[str, ...]) -> type:
    return _record_classes.get(name) or _stored_record_class(name, fields)


@functools.cache
def _stored_record_class(name: str, fields: tuple[str, ...]) -> type:
    """The class that a saved model names, if it is at hand; otherwise a named tuple with its fields."""
    module_name, _, short_name = name.rpartition(".")
    if re.fullmatch(
        r"transformers\.(modeling_outputs|models\.\w+\.modeling_\w+)|diffusers\.models(\.\w+)+", module_name
    ):
        try:
            importlib.import_module(module_name)
        except ImportError:
            module_name = ""
    found = getattr(sys.modules.get(module_name), short_name, None)
    return found if _only_holds_values(found) else collections.namedtuple("Output", fields)


def _only_holds_values(found: object) -> TypeGuard[type]:
    """A file chooses the class that a result is built by calling, so the class must have no code to run."""
    if not (isinstance(found, type) and (dataclasses.is_dataclass(found) or hasattr(found, "_asdict"))):
        return False
    if any(base.__name__ in ("ModelOutput", "BaseOutput") for base in found.__mro__):
        return True
    sources = [getattr(getattr(found, method), "__code__", None) for method in ("__new__", "__init__")]
    is_generated = all(code is None or code.co_filename.startswith("<") for code in sources)
    return is_generated and not hasattr(found, "__post_init__")
