"""A program's description as JSON, apart from its graph. Each fault in one raises ValueError."""

from __future__ import annotations

import dataclasses
import re
import typing
from collections.abc import Collection, Iterator
from typing import Any

import torch

from fxquant.backends.saved import graph_json, limits, version_1
from fxquant.config.fields import containers, is_nested_deeper
from fxquant.ir import guards
from fxquant.ir.metadata import Metadata
from fxquant.ir.program import Event, Origin, Outcome, Program
from fxquant.ir.signature import Input, Layout, Signature
from fxquant.models import trees

# A list stands for a list of its one item, a tuple for alternatives, {str: x} for a mapping to x.
_NONE = type(None)
_SHAPE = {
    "aliases": {str: str},
    "graph": [dict],
    "origins": {
        str: {
            "names": [str],
            "is_parameter": bool,
            "transposed": bool,
            "offset": (float, int),
            "part": (str, _NONE),
        }
    },
    "module_classes": {str: [str]},
    "metadata": dict,
    "events": [[str]],
    "signature": {
        "inputs": [
            {"name": str, "dtype": {str: str}, "dims": [(int, str)], "default": (_NONE, [(int, float, str)])}
        ],
        "probes": [{str: int}],
        "positional": [str],
        "arguments": {str: dict},
        "defaults": dict,
        "is_causal_lm": bool,
        "cache_size": int,
    },
}
_BOUNDS = {"limits": {str: [(int, _NONE)]}}
_GUARDS = {"guards": [{"condition": (list, int), "where": str}], "inputs": [{"broadcasts": [int]}]}
_MEMORY = {
    "writes": [int],
    "layouts": [
        (
            _NONE,
            {
                **dict.fromkeys(("order", "channels_last"), [int]),
                **dict.fromkeys(("is_base", "copies_strided", "is_constant"), bool),
                "base": (int, _NONE),
                "view": (list, _NONE),
            },
        )
    ],
}
_METADATA = {
    **dict.fromkeys(("config", "hf_config", "generation_config", "habits"), dict),
    **dict.fromkeys(("hf_class", "source", "onnx"), str),
    **dict.fromkeys(("has_training_mode", "names_layers_by_node", "sizes_follow_data", "is_random"), bool),
    "position_rule": (str, _NONE),
    "strides": {str: [int]},
}
_COUNT = re.compile(r"(num|n)_\w*(labels?|layers?|blocks|stages)|\w*_layers|depths?")


def describe(program: Program) -> dict[str, Any]:
    signature = dataclasses.asdict(program.signature)
    for entry in signature["inputs"]:
        entry["dtype"] = graph_json.encode_value(entry["dtype"])
    return {
        "signature": signature,
        "graph": graph_json.encode(program.graph, program.modules),
        "origins": {name: dataclasses.asdict(origin) for name, origin in program.origins.items()},
        "module_classes": program.module_classes,
        "metadata": {name: value for name in _METADATA if (value := getattr(program.metadata, name))},
        "events": [dataclasses.astuple(event) for event in program.events],
    }


def members(value: Any) -> Iterator[tuple[str, Any]]:
    """Each (key, value) of every object inside `value`."""
    objects = (item for level in containers(value) for item in level if isinstance(item, dict))
    return (member for item in objects for member in item.items())


def check_shape(description: dict[str, Any]) -> None:
    """Whatever can be checked before the weights are read."""
    if is_nested_deeper(description, limits.NESTING):
        raise ValueError(f"it is nested over {limits.NESTING} deep")
    if sum(key == "op" for key, _ in members(description)) > limits.NODES:
        raise ValueError(f"its graph has over {limits.NODES} nodes")
    _conform(description, _SHAPE, "it")
    _conform(
        description["signature"], _BOUNDS if _is_version_1(description) else _GUARDS | _MEMORY, "signature"
    )
    metadata = description["metadata"]
    _conform(metadata, {key: shape for key, shape in _METADATA.items() if key in metadata}, "metadata")
    for key, value in members([metadata.get("hf_config"), metadata.get("generation_config")]):
        counts = [
            count for count in (value if isinstance(value, list) else [value]) if isinstance(count, int)
        ]
        if key.startswith("__") or (_COUNT.fullmatch(key) and sum(map(abs, counts)) > limits.CONFIG_COUNT):
            raise ValueError(f"its config has a {key[:40]!r} that no model has")
    if metadata.keys() & {"summary", "lowered"}:
        raise ValueError("it claims to be lowered")


def _is_version_1(description: dict[str, Any]) -> bool:
    return "limits" in description["signature"]


def _conform(value: Any, shape: Any, where: str) -> None:
    kinds = [type(option) if isinstance(option, (list, dict)) else option for option in _options(shape)]
    if type(value) not in kinds:
        raise ValueError(f"{where} is {type(value).__name__}, not {' or '.join(k.__name__ for k in kinds)}")
    shape = _options(shape)[kinds.index(type(value))]
    if isinstance(shape, list):
        for item in value:
            _conform(item, shape[0], f"an item of {where}")
    elif isinstance(shape, dict):
        for key in value if str in shape else shape:
            if key not in value:
                raise ValueError(f"{where} lacks {key}")
            _conform(value[key], shape[str] if str in shape else shape[key], key[:40])


def _options(shape: Any) -> tuple[Any, ...]:
    return shape if isinstance(shape, tuple) else (shape,)


def program_of(description: dict[str, Any], weights: dict[str, torch.Tensor]) -> Program:
    weights = weights | {name: weights[stored] for name, stored in description["aliases"].items()}
    graph, modules = graph_json.decode(description["graph"], weights)
    fields = description["signature"]
    program = Program(
        graph,
        weights,
        _signature(version_1.upgraded(fields) if _is_version_1(description) else fields),
        {name: Origin(**{**o, "names": tuple(o["names"])}) for name, o in description["origins"].items()},
        modules,
        {path: tuple(classes) for path, classes in description["module_classes"].items()},
        metadata=Metadata(
            **{key: value for key, value in description["metadata"].items() if key in _METADATA}
        ),
        events=[Event(*event) for event in description["events"]],
    )
    if any(event.outcome not in typing.get_args(Outcome) for event in program.events):
        raise ValueError("an event has an unknown outcome")
    _check_call(program.signature, program.outputs)
    program.prune()
    if _is_version_1(description):
        version_1.Widening(program).run()
    return program


def _signature(fields: dict[str, Any]) -> Signature:
    inputs = tuple(
        Input(
            e["name"],
            graph_json.decode_value(e["dtype"]),
            tuple(e["dims"]),
            e["default"] and tuple(e["default"]),
            tuple(e["broadcasts"]),
        )
        for e in fields["inputs"]
    )
    names = {dim for entry in inputs for dim in entry.dims if isinstance(dim, str)}
    if fields["is_causal_lm"]:
        names |= {"past", "total"}
    converted = {
        "inputs": inputs,
        "probes": tuple(fields["probes"]),
        "positional": tuple(fields["positional"]),
        "guards": tuple(guards.Guard(_formula(g["condition"], names), g["where"]) for g in fields["guards"]),
        "layouts": tuple(layout and _layout(layout, names) for layout in fields["layouts"]),
        "writes": tuple(fields["writes"]),
    }
    signature = Signature(**{**fields, **converted})
    sizes = [
        size for probe in signature.probes for entry in signature.input_types(probe) for size in entry.shape
    ]
    if not 2 <= len(signature.probes) <= limits.PROBES or min(sizes, default=0) < 0:
        raise ValueError(f"its signature needs from two to {limits.PROBES} probes, with no negative size")
    if sum(len(guards.atoms(guard.condition)) for guard in signature.guards) > limits.GUARD_TERMS:
        raise ValueError(f"its guards have over {limits.GUARD_TERMS} terms")
    for entry in inputs:
        if not isinstance(entry.dtype, torch.dtype) or (
            entry.default is not None and len(entry.default) != 2
        ):
            raise ValueError(f"the input {entry.name[:40]!r} has a wrong dtype or default")
    return signature


def _layout(fields: dict[str, Any], names: Collection[str]) -> Layout:
    orders = {name: tuple(fields[name]) for name in ("order", "channels_last")}
    view = fields["view"] and tuple(_formula(formula, names) for formula in fields["view"])
    return Layout(**{**fields, **orders, "view": view})


def _formula(value: Any, names: Collection[str]) -> guards.Formula:
    match value:
        case [str(name), *operands] if name in guards.OPERATORS:
            if len(operands) == (1 if name in guards.UNARY else 2):
                return (name, *(_formula(operand, names) for operand in operands))
        case str() if value in names:
            return value
        case int() | float() if abs(value) < 1 << 64:
            return value
    raise ValueError(f"{str(value)[:60]!r} is no formula of its sizes")


def _check_call(signature: Signature, outputs: list[Any]) -> None:
    if signature.is_causal_lm and not (signature.writes or signature.layouts):
        ids, mask, positions, keep, *past = signature.inputs
        is_cache = all([type(dim) for dim in entry.dims] == [str, int, str, int] for entry in past)
        is_text = [(e.dtype, len(e.dims)) for e in (ids, mask, positions, keep)] == [
            (torch.int64, r) for r in (2, 2, 2, 1)
        ]
        is_paired = signature.cache_size == len(past) == len(outputs) - 1 and len(past) % 2 == 0
        if not (is_text and is_cache and is_paired and all(isinstance(x, torch.fx.Node) for x in outputs)):
            raise ValueError("its signature is no language model's")
        return
    for tree, count in (
        (list(signature.arguments.values()), len(signature.inputs)),
        ([signature.output], len(outputs) - len(signature.writes)),
    ):
        if any(type(leaf) is not int or not 0 <= leaf < count for key, leaf in _nodes(tree) if key == "leaf"):
            raise ValueError("its signature names a tensor that the graph lacks")
    if signature.cache_size or signature.is_causal_lm:
        raise ValueError("only a language model has a cache")
    if not signature.is_file:
        trees.rebuild(signature.output, [torch.tensor(0)] * len(outputs))
        leaves = sorted(leaf for key, leaf in _nodes(list(signature.arguments.values())) if key == "leaf")
        if leaves != list(range(len(signature.inputs))):
            raise ValueError("its arguments do not give each input once")


def _nodes(forest: list[Any]) -> Iterator[tuple[str, Any]]:
    """The members of trees, but not fields that happen to be called "leaf"."""
    return ((key, value) for key, value in members(forest) if not isinstance(value, dict))
