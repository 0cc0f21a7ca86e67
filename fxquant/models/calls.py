"""From a user's call or batch to a graph's inputs."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from fxquant.errors import DataError, InputError, suggest
from fxquant.ir import guards
from fxquant.ir.signature import Input, Signature
from fxquant.models import diffusion_calls, fills, gradients, hugging_face, kv_state, memory, trees

Run = Callable[[Sequence[Tensor]], Sequence[object]]

_WAY_OUT = "Leave it out, capture with an example that has it, or use QuantizationMode.eager_mode."
ONE_ARGUMENT = "A dict or a named tuple that is one argument goes into a tuple, as in (batch,)."
_UNSET_BY_NONE = {*hugging_face.OUTPUT_OPTIONS, "use_cache"}


def split_batch(batch: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A batch as (args, kwargs). It is a tensor, a tuple of arguments, or a mapping of keywords."""

    def tensor(value: object) -> object:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
        return value

    if isinstance(batch, (Tensor, np.ndarray)):
        return (tensor(batch),), {}
    if isinstance(batch, (tuple, list)):
        return tuple(map(tensor, batch)), {}
    if isinstance(batch, Mapping):
        return (), {name: tensor(value) for name, value in batch.items()}
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        return (batch,), {}
    hint = " Tokenize text first." if isinstance(batch, str) else ""
    raise DataError(
        f"A batch must be a tensor, a tuple of arguments or a mapping of keywords, not {type(batch).__name__}.{hint}"
    )


def name_arguments(
    positional: Sequence[str], args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, Any]:
    if len(args) > len(positional):
        raise InputError(
            f"Got {len(args)} positional arguments, but the model takes {len(positional)}. "
            f"If a batch holds labels too, pass only its inputs. {ONE_ARGUMENT}"
        )
    named = dict(zip(positional, args, strict=False))
    if repeated := named.keys() & kwargs.keys():
        raise InputError(f"Got {repeated.pop()!r} both by position and by keyword.")
    return {**named, **kwargs}


def name_file_inputs(
    names: Sequence[str], args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, Any]:
    """A call to an ONNX model. Names need not be identifiers, so one mapping may stand for the keywords."""
    if len(args) == 1 and isinstance(named_inputs := args[0], Mapping) and not kwargs:
        args, kwargs = (), named_inputs
    named = split_batch(name_arguments(names, args, kwargs))[1]
    listed = ", ".join(map(repr, names))
    for name in named:
        if name not in names:
            raise InputError(
                f"The model has no input {name!r}.{suggest(str(name), names)} It takes {listed}."
            )
    for name in names:
        if name not in named:
            raise InputError(f"The input {name!r} is missing. The model takes {listed}.")
    return named


def refuse_extras(
    extras: Mapping[str, object],
    defaults: Mapping[str, object],
    known: Sequence[str],
    way_out: str = _WAY_OUT,
) -> None:
    """Arguments that the graph does not take are fine only where they ask for nothing."""
    for name, value in extras.items():
        is_unset = value is None and (name in _UNSET_BY_NONE or defaults.get(name) is None)
        if not (is_unset or (trees.is_constant(value) and name in defaults and defaults[name] == value)):
            raise InputError(
                f"The graph cannot honour the argument {name!r}; it takes {', '.join(known)}.{suggest(name, known)} "
                f"{way_out}"
            )


def call(signature: Signature, run: Run, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    """A call as the model would have answered it, from `run`, which runs the graph."""
    named = by_name(signature, args, kwargs)
    cache = kv_state.cache_for(signature, named)
    given = _given(signature, named, kv_state.load(signature, cache))
    tensors, sizes = fitted(signature, given)
    memory.refuse_overlaps(signature, given)
    outputs = run(tensors)
    if not torch.compiler.is_dynamo_compiling():
        outputs = gradients.refusing_backward(outputs, given)
    results, present = signature.split_state(outputs)
    if cache is not None:
        kv_state.store(signature, cache, cast(list[Tensor], present), sizes.get("length", 0))
    output = diffusion_calls.output_tree(signature, args, kwargs)
    return trees.rebuild(output, memory.restore(signature, given, sizes, results), cache)


def bind(signature: Signature, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Tensor]:
    named = by_name(signature, args, kwargs)
    past = kv_state.load(signature, kv_state.cache_for(signature, named))
    return fitted(signature, _given(signature, named, past))[0]


def by_name(signature: Signature, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
    naming = name_file_inputs if signature.is_file else name_arguments
    named = diffusion_calls.as_traced(signature, naming(signature.positional, args, kwargs))
    known = {*signature.arguments, *signature.unread, *(["use_cache"] if signature.states else [])}
    extras = {name: value for name, value in named.items() if name not in known}
    refuse_extras(extras, signature.defaults, list(signature.arguments))
    for entry in signature.inputs:
        if (
            entry.default
            and named.get(entry.name) is None
            and isinstance(named.get(entry.default[1]), Tensor)
        ):
            named[entry.name] = torch.full_like(named[entry.default[1]], entry.default[0], dtype=entry.dtype)
    return named


def leaves_of(signature: Signature, named: Mapping[str, object]) -> list[Tensor | str]:
    """The graph's inputs but for its state. The name of a fill stands for each that is None."""
    leaves: dict[int, Tensor | str] = {}
    for name, tree in signature.arguments.items():
        is_optional = (
            "fill" in tree or tree == trees.CACHE or ("value" in tree and name in signature.defaults)
        )
        if name not in named and not is_optional:
            raise InputError(f"The argument {name!r} is missing. The example had it, so the graph needs it.")
        trees.collect(tree, named.get(name, signature.defaults.get(name)), leaves, f"The argument {name}")
    return [leaves[index] for index in range(len(signature.inputs) - len(signature.states))]


def _given(signature: Signature, named: Mapping[str, object], past: list[Tensor]) -> list[Tensor]:
    leaves = leaves_of(signature, named)
    leaves += past or ["zeros" for _ in signature.states]
    if len(leaves) != len(signature.inputs):
        raise InputError("The cache lacks some of the graph's layers. Pass one that this model filled.")
    held = {entry: x for entry, x in zip(signature.inputs, leaves, strict=True) if isinstance(x, Tensor)}
    if len(held) == len(leaves):
        return list(held.values())
    tensors, sizes = sized(list(held), [checked(entry, x, signature) for entry, x in held.items()])
    cached = kv_state.cached_tokens(signature, past)
    if signature.states and "length" in sizes:
        sizes = signature.complete({"past": cached} | sizes) | sizes

    def filled(entry: Input, fill: str) -> Tensor:
        if not tensors or any(isinstance(dim, str) and dim not in sizes for dim in entry.dims):
            raise InputError(f"{entry.name} is None, and no other argument gives its shape.")
        shape = [sizes[dim] if isinstance(dim, str) else dim for dim in entry.dims]
        return fills.make(fill, shape, entry.dtype, tensors[0].device, cached)

    return [filled(e, x) if isinstance(x, str) else x for e, x in zip(signature.inputs, leaves, strict=True)]


def fitted(signature: Signature, given: Sequence[Tensor]) -> tuple[list[Tensor], dict[str, int]]:
    tensors = [checked(entry, leaf, signature) for entry, leaf in zip(signature.inputs, given, strict=True)]
    tensors, sizes = sized(signature.inputs, tensors)
    guards.enforce(signature.guards, sizes)
    return tensors, sizes


def sized(entries: Sequence[Input], tensors: Sequence[Tensor]) -> tuple[list[Tensor], dict[str, int]]:
    """The tensors, expanded where the model broadcasts them, and the size of each named dimension."""
    sizes: dict[str, int] = {}
    owners: dict[str, str] = {}
    ones: dict[str, int] = {}
    for entry, tensor in zip(entries, tensors, strict=True):
        for axis, (dim, size) in enumerate(zip(entry.dims, tensor.shape, strict=True)):
            if isinstance(dim, int):
                continue
            if size == 1 and axis in entry.broadcasts:
                ones[dim] = 1
                continue
            owner = owners.setdefault(dim, entry.name)
            if sizes.setdefault(dim, size) != size:
                raise InputError(
                    f"{entry.name} has the shape {tuple(tensor.shape)}, with a {dim} of {size}, but {owner} has "
                    f"one of {sizes[dim]}. If the two may differ, pass example_inputs in which they do."
                )
    if not ones:
        return list(tensors), sizes
    sizes = ones | sizes
    shapes = [tuple(dim if isinstance(dim, int) else sizes[dim] for dim in entry.dims) for entry in entries]
    return [
        x if x.shape == shape else x.expand(shape) for x, shape in zip(tensors, shapes, strict=True)
    ], sizes


def checked(entry: Input, tensor: Tensor, signature: Signature) -> Tensor:
    """The tensor as the graph takes it. Integer and boolean types are converted where nothing is lost."""
    fits = tensor.dim() == len(entry.dims)
    if not fits or any(
        isinstance(dim, int) and dim != size for dim, size in zip(entry.dims, tensor.shape, strict=True)
    ):
        way_out = "Capture the model with an example of the shape that you need."
        raise InputError(
            f"{entry.name} has the shape {tuple(tensor.shape)}, but the graph takes "
            f"({', '.join(map(str, entry.dims))}). {'Reshape the data.' if signature.is_file else way_out}"
        )
    if tensor.dtype is entry.dtype:
        return tensor
    converted = tensor.to(entry.dtype)
    is_exact = torch.equal(converted.to(tensor.dtype), tensor)
    # As an index, a boolean picks where an integer points.
    changes_meaning = torch.bool in (tensor.dtype, entry.dtype) and not (
        entry.marks_another or signature.is_file
    )
    if (entry.dtype.is_floating_point or changes_meaning or not is_exact) and not (
        "mask" in entry.name and entry.default and is_exact
    ):
        raise InputError(
            f"{entry.name} is {tensor.dtype}, but the graph takes {entry.dtype}. Convert it first."
        )
    return converted


def positional_names(model: nn.Module, count: int) -> tuple[str, ...]:
    """The names of `forward`'s positional parameters, with made-up ones for up to `count` in `*args`."""
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        names += [f"arg{index}" for index in range(len(names), count)]
    return tuple(names)
