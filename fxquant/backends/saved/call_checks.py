"""Whether a signature that may be a stranger's fits its graph. Each fault raises ValueError with its cause."""

from __future__ import annotations

import collections

import torch
from torch import fx

from fxquant.backends.saved import limits
from fxquant.backends.saved.schema import members
from fxquant.ir import guards
from fxquant.ir.program import Program
from fxquant.ir.signature import Input, Signature, State
from fxquant.ir.types import is_tensor, rank_of, same_type
from fxquant.models import trees


def check_call(program: Program) -> None:
    signature = program.signature
    _check_formulas(signature)
    if signature.is_causal_lm:
        if not _is_decoder(program):
            raise ValueError("its signature is no language model's")
    elif signature.states and not (signature.output and _has_whole_state(program)):
        raise ValueError("its state is no KV cache")
    else:
        _check_trees(signature, len(program.outputs) - len(signature.states))


def _check_formulas(signature: Signature) -> None:
    names = {dim for entry in signature.inputs for dim in entry.dims if isinstance(dim, str)}
    if signature.is_causal_lm:
        names |= {"past", "total"}
    formulas = [guard.condition for guard in signature.guards]
    formulas += [formula for layout in signature.layouts if layout for formula in layout.view or ()]
    if unknown := {name for formula in formulas for name in guards.dimensions(formula)} - names:
        raise ValueError(f"{min(unknown)[:60]!r} is no formula of its sizes")


def _is_decoder(program: Program) -> bool:
    signature = program.signature
    own, _ = signature.split_state(signature.inputs)
    return (
        [(entry.dtype, len(entry.dims)) for entry in own] == [(torch.int64, rank) for rank in (2, 2, 2, 1)]
        and len(signature.states) == len(program.outputs) - 1
        and _has_whole_state(program)
    )


def _has_whole_state(program: Program) -> bool:
    signature = program.signature
    _, pasts = signature.split_state(signature.inputs)
    cached = collections.Counter((s.layer, s.kind) for s in signature.states if s.axis is not None)
    windows = {(s.layer, s.window) for s in signature.states}
    return (
        not (signature.writes or signature.layouts)
        and len(signature.states) == len(pasts) <= len(program.outputs)
        and all(isinstance(output, fx.Node) for output in program.outputs)
        and all(map(_is_state, signature.states, pasts))
        and all(cached[layer, "key"] == cached[layer, "value"] == 1 for layer, _ in cached)
        and len(windows) == len(dict(windows))
    )


def _is_state(state: State, past: Input) -> bool:
    """Only the batch and the tokens may vary, as the first step's state is made from the other sizes."""
    varying = [axis for axis, dim in enumerate(past.dims) if isinstance(dim, str)]
    if state.kind in ("key", "value"):
        fits = state.axis == 2 and len(past.dims) == 4 and varying == [0, 2]
    elif state.kind == "index":
        fits = state.axis == 1 and len(past.dims) == 3 and state.window is None and varying == [0, 1]
    else:
        fits = state.axis is None and state.window is None and varying == [0]
    return fits and state.name == past.name and (state.group_size == 1 or state.kind == "index")


def _check_trees(signature: Signature, outputs: int) -> None:
    arguments = _leaves(list(signature.arguments.values()))
    inputs = len(signature.inputs) - len(signature.states)
    for leaves, count in (
        (arguments, inputs),
        (_leaves(signature.output), outputs - len(signature.writes)),
    ):
        if any(type(leaf) is not int or not 0 <= leaf < count for leaf in leaves):
            raise ValueError("its signature names a tensor that the graph lacks")
    if not signature.is_file:
        trees.rebuild(signature.output, [torch.tensor(0)] * outputs)
        if not len(arguments) == len(set(arguments)) == inputs:
            raise ValueError("its arguments do not give each input once")


def _leaves(tree: object) -> list[object]:
    """Without the fields that happen to be called "leaf"."""
    return [value for key, value in members(tree) if key == "leaf" and not isinstance(value, dict)]


def check_memory(program: Program) -> None:
    """What a call does to the graph's outputs and the caller's tensors afterwards. The graph must have its types."""
    signature, outputs = program.signature, program.outputs
    count = len(outputs) - len(signature.writes)
    if count < 0 or len(signature.layouts) not in (0, count):
        raise ValueError("its signature does not fit the number of its outputs")
    for index, output in zip(signature.writes, outputs[count:], strict=True):
        is_input = 0 <= index < len(signature.inputs)
        if not (is_input and is_tensor(output) and same_type(output, program.placeholders[index])):
            raise ValueError("it writes to an input what that cannot hold")
    known = [*program.placeholders, *outputs]
    for place, layout in enumerate(signature.layouts, len(signature.inputs)):
        if layout is None:
            continue
        axes = list(range(rank_of(known[place]))) if is_tensor(known[place]) else None
        has_base = layout.base is None or (0 <= layout.base < place and is_tensor(known[layout.base]))
        if not (has_base and sorted(layout.order) == sorted(layout.channels_last) == axes):
            raise ValueError("a result's layout does not suit it")
        if not layout.view:
            continue
        for probe in signature.probes:
            geometry = [guards.evaluate(formula, probe) for formula in layout.view]
            if len(geometry) != len(layout.order) + 1 or max(geometry) > limits.ELEMENTS:
                raise ValueError("a result's strides do not suit it")
