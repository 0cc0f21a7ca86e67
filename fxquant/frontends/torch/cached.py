"""Capture of a part of a decoder, such as a block, that keeps its state in the model's cache.

The graph is the module's path for several tokens after a cache, with a mask. Its state is what the module changes
in the cache: keys and values, and a hybrid's convolutions and recurrences.
Two such calls at different sizes show what each axis of the arguments is.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from fxquant.compat import transformers_cache
from fxquant.compat.torch_api import tensors_in
from fxquant.errors import CaptureError
from fxquant.frontends.torch import guarding, probes, sizes, tracing
from fxquant.frontends.torch.recorded import Call
from fxquant.ir.guards import Guard
from fxquant.ir.program import Program
from fxquant.ir.signature import COUNTS, KV_AXIS, Input, Signature, State
from fxquant.models import calls, fills, hugging_face, kv_state, memory, trees

if TYPE_CHECKING:
    from transformers import DynamicCache

_POSITIONS = "position_ids"
# (batch, new tokens, cached tokens)
_CHECKED, _EXAMPLE = [(1, 1, 0), (1, 1, 5), (3, 9, 0), (3, 7, 5)], (2, 9, 0)


def _sizes(batch: int, length: int, past: int) -> probes.Sizes:
    return {"batch": batch, "length": length, "past": past, "total": past + length}


def changed_states(module: nn.Module, recorded: Sequence[Call]) -> list[State]:
    """The tensors in the cache that one of the calls changes."""
    with_cache = (call for call in recorded if call.cache is not None)
    if (call := min(with_cache, key=lambda call: call.elements, default=None)) is None:
        return []
    args, kwargs, cache = call.fresh()
    before = transformers_cache.contents(call.cache)
    after = kv_state.states_after(cache, functools.partial(module, *args, **kwargs))
    changed = {s.place for s, x in after if not any(at == s.place and torch.equal(x, y) for at, y in before)}
    states = [state for state, _ in after if state.place in changed]
    if not states or not kv_state.has_room(call.cache, states):
        raise CaptureError("It takes a cache, but keeps no state there that a graph can hold.")
    return states


class _Untouchable:
    """Any use of it is an error, but for passing it on."""

    __bool__ = __eq__ = __hash__ = None  # type: ignore[assignment]


def _unread_keywords(module: nn.Module, recorded: Sequence[Call], *, attends: bool) -> tuple[str, ...]:
    """A model may pass its own arguments, such as a picture's sizes, down through every block's `**kwargs`.

    A hybrid gives attention's mask also to a block that never `attends`.
    """
    parameters, users = inspect.signature(module.forward).parameters, dict[str, Call]()
    named = {_POSITIONS, *(name for name, p in parameters.items() if attends or p.default is not None)}
    for call in sorted(recorded, key=lambda call: call.elements):
        for name, value in call.fresh()[1].items():
            if name not in named and (isinstance(value, Tensor) or type(value) is int):
                users.setdefault(name, call)
    unread = (name for name, call in users.items() if _is_unread(module, call, name))
    return (*unread, *hugging_face.hints_to(module))


def _is_unread(module: nn.Module, call: Call, name: str) -> bool:
    def results(**changed: object) -> list[Tensor]:
        args, kwargs, _ = call.fresh()
        return tensors_in(module(*args, **kwargs | changed))

    try:
        expected = results()
        others = [results(**{name: value}) for value in (_Untouchable(), None)]
    except Exception:
        return False
    return all(len(other) == len(expected) and all(map(torch.equal, other, expected)) for other in others)


def prepare(module: nn.Module, recorded: Sequence[Call]) -> Capture:
    states = changed_states(module, recorded)
    unread = _unread_keywords(module, recorded, attends=any(state.axis for state in states))
    with_cache = (call for call in recorded if call.cache is not None)
    steps = [step for call in with_cache if (step := _step(module, call, states, unread))]
    if any(getattr(call.fresh()[1].get(_POSITIONS), "ndim", 0) == 2 for call in recorded):
        for step in steps:
            step.ensure_positions()
    first = max(steps, key=lambda step: len(step.tensors), default=None)
    second = next((step for step in steps if first and _differ_only_in_sizes(first, step)), None)
    if first is None or second is None:
        raise CaptureError("It takes a KV cache, and was not seen to continue one.")
    signature = dataclasses.replace(_signature(module, first, second, states), unread=unread)
    return Capture(module, signature, first.tensors)


@dataclasses.dataclass
class _Step:
    """A call with several tokens after a cache, as a graph's inputs."""

    arguments: dict[str, trees.Tree]
    names: list[str]  # of the tensors that are no state
    tensors: list[Tensor]
    sizes: probes.Sizes

    def ensure_positions(self) -> None:
        """Some models give their blocks positions only for a prompt."""
        if _POSITIONS not in self.arguments:
            shape, index = (self.sizes["batch"], self.sizes["length"]), len(self.names)
            positions = fills.make(
                "positions", shape, torch.int64, self.tensors[0].device, self.sizes["past"]
            )
            self.arguments[_POSITIONS] = {"leaf": index}
            self.names.append(_POSITIONS)
            self.tensors.insert(index, positions)


def _step(module: nn.Module, call: Call, states: Sequence[State], unread: Sequence[str]) -> _Step | None:
    args, kwargs, cache = call.fresh()
    past = kv_state.read(cache, states)
    named = calls.name_arguments(calls.positional_names(module, len(args)), args, kwargs)
    parameters, step = inspect.signature(module.forward).parameters, _Step({}, [], [], {})
    for name in sorted(named, key=lambda name: "mask" in name or "position" in name):  # the tokens come first
        is_idle = named[name] is None and (name not in parameters or parameters[name].default is None)
        if name not in ("use_cache", *unread) and not is_idle:
            step.arguments[name] = tree = trees.flatten(
                named[name], step.tensors, f"The argument {name}", cache
            )
            added = range(len(step.tensors) - len(step.names))
            step.names += [name if "leaf" in tree else f"{name}_{index}" for index in added]
    if len(past) != len(states) or step.tensors[0].dim() < 2 or trees.CACHE not in step.arguments.values():
        return None
    batch, length = len(past[0]), step.tensors[0].shape[1]
    counts = (x.shape[KV_AXIS] for state, x in zip(states, past, strict=True) if state.kind == "key")
    cached = next(counts, batch + length + 1)  # with no keys, any other size will do
    step.sizes = _sizes(batch, length, cached)
    step.tensors += past
    return step if len({1, *step.sizes.values()}) > len(step.sizes) else None


def _differ_only_in_sizes(a: _Step, b: _Step) -> bool:
    is_alike = a.arguments == b.arguments and [x.dim() for x in a.tensors] == [x.dim() for x in b.tensors]
    return is_alike and all(a.sizes[name] != b.sizes[name] for name in a.sizes)


def _signature(module: nn.Module, first: _Step, second: _Step, states: Sequence[State]) -> Signature:
    known = {(size, second.sizes[name]): name for name, size in first.sizes.items()}
    known.setdefault((first.sizes["total"] + 1, second.sizes["total"] + 1), COUNTS)
    inputs, grouped = [], {state.name: state for state in states if state.group_size > 1}
    for name, x, other in zip(
        [*first.names, *(s.name for s in states)], first.tensors, second.tensors, strict=True
    ):
        if name in grouped:
            inputs.append(Input(name, x.dtype, ("batch", grouped[name].dimension, x.shape[2])))
            continue
        pairs = list(zip(x.shape, other.shape, strict=True))
        if any(a != b and (a, b) not in known for a, b in pairs):
            raise CaptureError(
                f"It takes a KV cache, and a size of {name} that follows neither batch nor tokens."
            )
        inputs.append(Input(name, x.dtype, tuple(known.get(pair, pair[0]) for pair in pairs)))
    has_mask = any({"total", COUNTS} & set(entry.dims) for entry in inputs)
    if inputs[0].dims[:2] != ("batch", "length") or has_mask != any(state.axis for state in states):
        raise CaptureError("It takes a KV cache, but not a batch of tokens and their mask.")
    parameters = inspect.signature(module.forward).parameters
    defaults = {name: p.default for name, p in parameters.items() if trees.is_constant(p.default)}
    defaults |= hugging_face.OUTPUT_OPTIONS
    defaults.pop("use_cache", None)
    if hugging_face.is_pretrained_model(module):
        defaults["use_cache"] = bool(getattr(module.config, "use_cache", True))
    return Signature(
        tuple(inputs),
        (first.sizes, second.sizes),
        calls.positional_names(module, 0),
        first.arguments,
        defaults,
        states=tuple(states),
    )


class Capture:
    """`signature` has the arguments before anything is traced."""

    def __init__(self, module: nn.Module, signature: Signature, traced: list[Tensor]) -> None:
        longer = tuple(probes.past_groups(signature, own, n) for n, own in enumerate(signature.probes))
        self.module, self.traced = module, traced
        self.signature = dataclasses.replace(signature, probes=longer)
        self.traced = self._inputs_at(longer[0])
        self.flat = tracing.FlatModel(module, self._call)
        self.attends = any(state.axis for state in signature.states)
        self.fixed = {"use_cache": True} if hugging_face.accepts(module, "use_cache") else {}

    def _result(self, tensors: Sequence[Tensor]) -> tuple[object, DynamicCache]:
        signature, is_traced = self.signature, torch.compiler.is_exporting()
        cache, past = kv_state.new_cache(signature), signature.split_state(tensors)[1]
        cached = kv_state.cached_tokens(signature, past)
        goes_on = cached != 0 if self.attends else is_traced or any(x.any() for x in past)
        if goes_on:  # or it is the model's own start, to which the graph's zeros must be equal
            # The model's own code overwrites what it replaces.
            kv_state.store(signature, cache, past if is_traced else [x.clone() for x in past], cached)
        named = {name: trees.rebuild(tree, tensors, cache) for name, tree in signature.arguments.items()}
        with transformers_cache.without_writes(cache) if is_traced else contextlib.nullcontext():
            return self.module(**named, **self.fixed), cache

    def _call(self, _: nn.Module, tensors: Sequence[Tensor]) -> list[object]:
        output, cache = self._result(tensors)
        results: list[object] = []
        self.output = trees.flatten(output, results, "The module's output", cache)
        return [*results, *kv_state.load(self.signature, cache)]

    def _inputs_at(self, wanted: Mapping[str, int]) -> list[Tensor]:
        wanted, tensors = self.signature.complete(wanted), self.traced
        for index, entry in enumerate(self.signature.inputs):
            for axis, dim in enumerate(entry.dims):
                if isinstance(dim, str):
                    tensors = sizes.resized(tensors, [(index, axis)], wanted[dim])
            if entry.dims == ("batch", COUNTS):  # a repeated piece would count nothing
                counts = torch.arange(wanted[COUNTS], dtype=entry.dtype, device=tensors[index].device)
                tensors[index] = counts.repeat(wanted["batch"], 1)
        own, past = self.signature.split_state(tensors)
        return own + (past if wanted["past"] else list(map(torch.zeros_like, past)))

    def program(self) -> Program:
        if memory.written_inputs(self.flat, self.traced):
            raise CaptureError("It takes a KV cache, and writes to a tensor that it is given.")
        inputs = self.signature.inputs
        dynamic = [[axis for axis, dim in enumerate(e.dims) if isinstance(dim, str)] for e in inputs]
        exported = tracing.export(self.flat, self.traced, dynamic)
        signature = dataclasses.replace(self.signature, output=self.output)
        program = tracing.to_program(exported, self.module, signature)
        program.example = self._inputs_at(_sizes(*_EXAMPLE))
        self._settle_sizes(program, exported)
        return program

    def _settle_sizes(self, program: Program, exported: ExportedProgram) -> None:
        signature = program.signature
        dims, traced = probes.free_sizes(signature)
        trials = guarding.Trials(program, self.flat, dims, traced, self._inputs_at)
        needed = trials.needed_guards(exported)
        trials.report(needed)
        for batch, length, past in _CHECKED:
            at = _sizes(batch, length, past)
            broken = next((guard for guard in needed if not guard.holds(at)), None)
            if broken or trials.verdict(at) != "agrees":
                where = (broken and broken.where) or trials.parting(at)
                raise CaptureError(
                    f"Its graph does not hold at batch {batch} with {length} new and {past} cached tokens"
                    + (f": it branches on a size at {where}." if where else ".")
                )
        program.signature = dataclasses.replace(signature, guards=tuple(needed))
        probes.separate(program, guarding.symbols_of(exported, dims).sizes(), trials.beyond)
        if self.attends:
            given = {dim for entry in signature.inputs for dim in entry.dims}
            equal = (Guard(("==", name, x)) for name, x in signature.derived.items() if name in given)
            program.signature = dataclasses.replace(
                program.signature, guards=(*program.signature.guards, *equal)
            )
