"""Capture of a part of a decoder, such as a block, that appends keys and values to the model's KV cache.

The graph is the module's path for several tokens after a cache, with a mask. Its state is the cache's layers that
the module appends to. Two such calls at different sizes show what each axis of the arguments is.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from fxquant.compat import kv_layers, transformers_cache
from fxquant.errors import CaptureError
from fxquant.frontends.torch import guarding, probes, sizes, tracing
from fxquant.frontends.torch.recorded import Call
from fxquant.ir.guards import Guard
from fxquant.ir.program import Program
from fxquant.ir.signature import KV_AXIS, Input, Signature, State
from fxquant.models import calls, fills, hugging_face, kv_state, memory, trees

if TYPE_CHECKING:
    from transformers import DynamicCache

_POSITIONS = "position_ids"
_TOTAL = ("+", "past", "length")
# (batch, new tokens, cached tokens)
_CHECKED, _EXAMPLE = [(1, 1, 0), (1, 1, 5), (3, 9, 0), (3, 7, 5)], (2, 9, 0)


def _sizes(batch: int, length: int, past: int) -> probes.Sizes:
    return {"batch": batch, "length": length, "past": past, "total": past + length}


def appended_layers(module: nn.Module, recorded: Sequence[Call]) -> list[int]:
    """The layers of the cache that one of the calls changes."""
    with_cache = (call for call in recorded if call.cache is not None)
    if (call := min(with_cache, key=lambda call: call.elements, default=None)) is None:
        return []
    args, kwargs, cache = call.fresh()
    module(*args, **kwargs)
    before = dict(transformers_cache.contents(call.cache))
    changed = [
        (layer, kind)
        for (layer, kind), x in transformers_cache.contents(cache)
        if (layer, kind) not in before or not torch.equal(x, before[layer, kind])
    ]
    if not changed or any(
        kind not in ("key", "value") or not kv_layers.holds_all_tokens(cache, layer)
        for layer, kind in changed
    ):
        raise CaptureError("It takes a cache, but its state there is not just keys and values.")
    return sorted({layer for layer, _ in changed})


def prepare(module: nn.Module, recorded: Sequence[Call]) -> Capture:
    layers = appended_layers(module, recorded)
    steps = [step for call in recorded if call.cache is not None and (step := _step(module, call, layers))]
    if any(getattr(call.fresh()[1].get(_POSITIONS), "ndim", 0) == 2 for call in recorded):
        for step in steps:
            step.ensure_positions()
    first = max(steps, key=lambda step: len(step.tensors), default=None)
    second = next((step for step in steps if first and _differ_only_in_sizes(first, step)), None)
    if first is None or second is None:
        raise CaptureError("It takes a KV cache, and was not seen to continue one.")
    return Capture(module, _signature(module, first, second, layers), first.tensors)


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


def _step(module: nn.Module, call: Call, layers: Sequence[int]) -> _Step | None:
    args, kwargs, cache = call.fresh()
    past = [x for layer in layers for x in kv_layers.read(cache, layer) or ()]
    named = calls.name_arguments(calls.positional_names(module, len(args)), args, kwargs)
    parameters, step = inspect.signature(module.forward).parameters, _Step({}, [], [], {})
    for name in sorted(named, key=lambda name: "mask" in name or "position" in name):  # the tokens come first
        is_idle = named[name] is None and (name not in parameters or parameters[name].default is None)
        if name != "use_cache" and not is_idle:
            step.arguments[name] = tree = trees.flatten(
                named[name], step.tensors, f"The argument {name}", cache
            )
            added = range(len(step.tensors) - len(step.names))
            step.names += [name if "leaf" in tree else f"{name}_{index}" for index in added]
    if not past or step.tensors[0].dim() < 2 or trees.CACHE not in step.arguments.values():
        return None
    step.sizes = _sizes(len(past[0]), step.tensors[0].shape[1], past[0].shape[KV_AXIS])
    step.tensors += past
    return step if len({1, *step.sizes.values()}) > len(step.sizes) else None


def _differ_only_in_sizes(a: _Step, b: _Step) -> bool:
    is_alike = a.arguments == b.arguments and [x.dim() for x in a.tensors] == [x.dim() for x in b.tensors]
    return is_alike and all(a.sizes[name] != b.sizes[name] for name in a.sizes)


def _signature(module: nn.Module, first: _Step, second: _Step, layers: Sequence[int]) -> Signature:
    states = [
        State(f"past_{index}_{kind}", layer, kind, KV_AXIS)
        for index, layer in enumerate(layers)
        for kind in ("key", "value")
    ]
    known = {(size, second.sizes[name]): name for name, size in first.sizes.items()}
    inputs = []
    for name, x, other in zip(
        [*first.names, *(s.name for s in states)], first.tensors, second.tensors, strict=True
    ):
        pairs = list(zip(x.shape, other.shape, strict=True))
        if any(a != b and (a, b) not in known for a, b in pairs):
            raise CaptureError(
                f"It takes a KV cache, and a size of {name} that follows neither batch nor tokens."
            )
        inputs.append(Input(name, x.dtype, tuple(known.get(pair, pair[0]) for pair in pairs)))
    if inputs[0].dims[:2] != ("batch", "length") or not any("total" in entry.dims for entry in inputs):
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
        self.module, self.signature, self.traced = module, signature, traced
        self.flat = tracing.FlatModel(module, self._call)
        self.fixed = {"use_cache": True} if hugging_face.accepts(module, "use_cache") else {}

    def _result(self, tensors: Sequence[Tensor]) -> tuple[object, DynamicCache]:
        signature, cache = self.signature, kv_layers.new_cache()
        past = signature.split_state(tensors)[1]
        if past[0].shape[KV_AXIS] != 0:  # or it is the model's own start, to which the graph's must be equal
            kv_state.store(signature, cache, past)
        named = {name: trees.rebuild(tree, tensors, cache) for name, tree in signature.arguments.items()}
        return self.module(**named, **self.fixed), cache

    def _call(self, _: nn.Module, tensors: Sequence[Tensor]) -> list[object]:
        output, cache = self._result(tensors)
        results: list[object] = []
        self.output = trees.flatten(output, results, "The module's output", cache)
        return [*results, *kv_state.load(self.signature, cache)]

    def _inputs_at(self, wanted: Mapping[str, int]) -> list[Tensor]:
        wanted, tensors = _sizes(wanted["batch"], wanted["length"], wanted["past"]), self.traced
        for index, entry in enumerate(self.signature.inputs):
            for axis, dim in enumerate(entry.dims):
                if isinstance(dim, str):
                    tensors = sizes.resized(tensors, [(index, axis)], wanted[dim])
        return tensors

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
        dims = [[_TOTAL if dim == "total" else dim for dim in entry.dims] for entry in signature.inputs]
        traced = {name: size for name, size in signature.probes[0].items() if name != "total"}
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
        guards = (*program.signature.guards, Guard(("==", "total", _TOTAL)))
        program.signature = dataclasses.replace(program.signature, guards=guards)
