"""The attributes that a tree's `forward` may read or set, as the names in its code show.

A graph holds their values as they were, and no `__setattr__` sees a change inside a list, a tensor or a config.
"""

from __future__ import annotations

import dataclasses
import dis
import functools
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fxquant.hosts.weights import WeightHandle
from fxquant.models.trees import is_constant

# They are compared at each call, so a larger collection or tensor counts as constant.
_MOST_ITEMS, _MOST_VALUES, _DEPTH = 1 << 10, 1 << 16, 3
# Fields of a transformers config. No graph holds the first, and decorators read the second.
_IDLE, _READ_AROUND = {"use_cache", "return_dict", "dtype"}, {"output_hidden_states", "output_attentions"}


class Names(NamedTuple):
    read: frozenset[str]
    written: frozenset[str]
    results: frozenset[str]  # written without being looked at first, as a cache would be


@functools.lru_cache(256)
def names_in(classes: frozenset[type]) -> Names:
    """In each `forward`, and in the methods, properties and functions of the same file that those name."""
    tables = [vars(base) for base in {base for cls in classes for base in cls.__mro__} - {*nn.Module.__mro__}]
    read, seen = {"forward", "__call__"}, set[FunctionType]()
    written, results = set[str](), set[str]()
    waiting: list[object] = [table.get(name) for table in tables for name in read]
    while waiting:
        if (function := _function(waiting.pop())) is None or function in seen:
            continue
        seen.add(function)
        for code in _codes(function.__code__):
            names = {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}
            steps = [step for step in dis.get_instructions(code) if isinstance(step.argval, str)]
            written |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
            first = {step.argval: step.opname for step in reversed(steps) if "_FAST" not in step.opname}
            results |= {name for name, action in first.items() if action == "STORE_ATTR"}
            waiting += [table[name] for table in tables for name in table.keys() & (names - read)]
            helpers = map(function.__globals__.get, names)
            waiting += [
                x for x in helpers if getattr(_function(x), "__globals__", None) is function.__globals__
            ]
            read |= names
    return Names(frozenset(read), frozenset(written), frozenset(results))


def _function(member: object) -> FunctionType | None:
    if isinstance(member, property | staticmethod | classmethod):
        member = member.fget if isinstance(member, property) else member.__func__
    member = inspect.unwrap(member) if isinstance(member, FunctionType) else None
    return member if isinstance(member, FunctionType) else None


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)


def asks_for_mode(classes: Iterable[type]) -> bool:
    """Whether a user's class reads `training`. In the libraries that serves dropout, which a graph shows."""
    return "training" in names_in(frozenset(filter(is_users, classes))).read


def is_users(code: type | FunctionType) -> bool:
    return code.__module__.partition(".")[0] not in ("torch", "transformers", "diffusers", "timm")


def can_change(value: object) -> bool:
    return isinstance(value, Tensor | dict | list | set) or (
        hasattr(value, "__dict__") and not callable(value)
    )


def contents(value: object, read: frozenset[str], depth: int = _DEPTH) -> object:
    """Equal to an earlier result unless the value was changed. Of an object it has the fields that are `read`."""
    if is_constant(value):
        return value if value == value else "nan"
    if isinstance(value, Tensor):
        is_plain = value.layout is torch.strided and not isinstance(value, WeightHandle)
        return _Values(value.detach().clone()) if is_plain and value.numel() <= _MOST_VALUES else None
    if not depth:
        return None
    if isinstance(value, dict | list | tuple | set):
        if len(value) > _MOST_ITEMS:
            return None
        if isinstance(value, set):
            return set(filter(is_constant, value))
        items = (*value, *value.values()) if isinstance(value, dict) else value
        return [contents(item, read, depth - 1) for item in items]
    if not can_change(value):
        return None
    fields = {name for name in vars(value).keys() & read if not name.startswith("_")}
    if hasattr(type(value), "output_attentions"):
        fields = (fields - _IDLE) | _READ_AROUND
    elif dataclasses.is_dataclass(value):
        fields = set(vars(value))
    return {name: contents(getattr(value, name, None), read, depth - 1) for name in fields}


@dataclasses.dataclass(eq=False)
class _Values:
    tensor: Tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Values) and same_values(self.tensor, other.tensor)


def same_values(a: Tensor, b: Tensor) -> bool:
    if a.dtype is not b.dtype or a.shape != b.shape:
        return False
    if a.is_meta or b.is_meta or (a.device == b.device and a.is_set_to(b)):
        return True
    b = b.to(a.device)
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())
