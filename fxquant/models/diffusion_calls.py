"""The several ways in which diffusers' pipelines spell one call of a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxquant.ir.signature import Input, Signature
from fxquant.models.trees import Tree

TIMESTEP, RETURN_DICT = "timestep", "return_dict"


def without_options(named: Mapping[str, Any], defaults: Mapping[str, object]) -> dict[str, Any]:
    """The arguments, but those that change nothing that is computed."""

    def is_unset(name: str, value: object) -> bool:
        values = value.values() if isinstance(value, Mapping) else [value]
        return name in defaults and defaults[name] is None and all(item is None for item in values)

    return {name: x for name, x in named.items() if name != RETURN_DICT and not is_unset(name, x)}


def as_traced(signature: Signature, named: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments as the graph takes them."""
    if signature.has_diffusers_options:
        named = without_options(named, signature.defaults)
    for entry in signature.inputs:
        if entry.number_dtype is not None and isinstance(named.get(entry.name), Tensor | int | float):
            first = signature.inputs[0]
            named = named | {entry.name: _timestep(entry, named[entry.name], first, named.get(first.name))}
    return named


def _timestep(entry: Input, value: Tensor | float, first: Input, sample: object) -> Tensor:
    x = value if isinstance(value, Tensor) else torch.tensor(value, dtype=entry.number_dtype)
    if entry.dtype.is_floating_point:
        x = x.to(entry.dtype)
    if not (isinstance(sample, Tensor) and sample.dim()):
        return x
    if x.shape in ((), (1,)) and entry.dims in ((), first.dims[:1]):
        x = x.repeat(len(sample)) if entry.dims else x.reshape(())
    return x.to(sample.device)


def output_tree(signature: Signature, args: Sequence[object], kwargs: Mapping[str, object]) -> Tree:
    """That of the result which the call asks for."""
    if not signature.has_diffusers_options:
        return signature.output
    if dict(zip(signature.positional, args, strict=False), **kwargs).get(RETURN_DICT, True):
        return signature.output
    return {"tuple": [field for field in signature.output["fields"].values() if field != {"value": None}]}
