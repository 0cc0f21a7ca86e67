"""Capture of one module of a model, as one graph that serves all the calls that the model was seen to make of it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence

from torch import Tensor, nn

from fxquant.errors import CaptureError, InputError
from fxquant.frontends.torch import general, guarding, updates
from fxquant.frontends.torch.recorded import Call
from fxquant.ir.interpreter import run_program
from fxquant.ir.program import Program
from fxquant.ir.signature import Signature
from fxquant.models import calls, fills, kv_state, trees

_MOST_FILLED = 4  # every combination of their fills is tried


class CallsDifferError(CaptureError):
    """The module may trace, but no one graph serves all its calls."""


def capture(module: nn.Module, recorded: Sequence[Call], *, is_costly: bool) -> Program:
    """The call with the most tensors is traced. In the others, fills stand for those that are None."""
    if any(call.cache is not None for call in recorded):
        from fxquant.frontends.torch import cached  # it imports transformers

        step = cached.prepare(module, recorded)
        _signatures_for(step.signature, recorded)  # so that calls which differ are refused before the trace
        updates.refuse_updates(module, functools.partial(_call, module, recorded[0]))
        program, unchecked = step.program(), recorded
    else:
        fullest = max(recorded, key=lambda call: len(call.shapes))
        args, kwargs, _ = fullest.fresh()
        program = general.capture_module(module, args, kwargs, is_costly=is_costly)
        unchecked = [call for call in recorded if call.form != fullest.form]
    for signature in _signatures_for(program.signature, recorded):
        program.signature = signature
        if _reproduces(program, module, unchecked):
            return program
    raise CallsDifferError("Its calls differ: one graph does not give the results of all.")


def _call(module: nn.Module, call: Call) -> object:
    args, kwargs, _ = call.fresh()
    return module(*args, **kwargs)


def serves(program: Program, module: nn.Module, recorded: Sequence[Call]) -> bool:
    try:
        _bind_all(program.signature, recorded)
    except InputError:
        return False
    return _reproduces(program, module, recorded)


def _bind_all(signature: Signature, recorded: Sequence[Call]) -> None:
    for call in recorded:
        calls.bind(signature, *call.fresh()[:2])


def _with_fills(signature: Signature, chosen: dict[int, str]) -> Signature:
    arguments = {name: trees.with_fills(tree, chosen) for name, tree in signature.arguments.items()}
    return dataclasses.replace(signature, arguments=arguments)


def _signatures_for(signature: Signature, recorded: Sequence[Call]) -> list[Signature]:
    """One for each choice of fills. All take the calls."""
    try:
        signature, absent = _as_called(signature, recorded)
        _bind_all(_with_fills(signature, dict.fromkeys(absent, "zeros")), recorded)
    except InputError as error:
        raise CallsDifferError(
            f"Its calls differ ({re.split(r'[.;] ', str(error))[0].rstrip('.')})."
        ) from error
    if len(absent) > _MOST_FILLED:
        raise CallsDifferError(f"Its calls differ: {len(absent)} of its tensors are None at times.")
    choices = itertools.product(*(fills.candidates(signature.inputs[index]) for index in absent))
    return [_with_fills(signature, dict(zip(absent, choice, strict=True))) for choice in choices]


def _as_called(signature: Signature, recorded: Sequence[Call]) -> tuple[Signature, set[int]]:
    """With a batch of 1 standing for any where it was seen to; and the inputs that some call leaves None."""
    inputs, absent = list(signature.inputs), set[int]()
    lenient = _with_fills(signature, dict.fromkeys(range(len(inputs)), "zeros"))
    for call in recorded:
        leaves = calls.leaves_of(lenient, calls.by_name(lenient, *call.fresh()[:2]))
        for index, (entry, leaf) in enumerate(zip(inputs, leaves, strict=False)):
            if not isinstance(leaf, Tensor):
                absent.add(index)
            elif signature.states and entry.dims[:1] == ("batch",) and len(leaf) == 1 < len(leaves[0]):
                inputs[index] = dataclasses.replace(entry, broadcasts=(0,))
    return dataclasses.replace(signature, inputs=tuple(inputs)), absent


def _reproduces(program: Program, module: nn.Module, recorded: Sequence[Call]) -> bool:
    """On the smallest call of each form, with a past and without."""
    smallest: dict[object, Call] = {}
    for call in sorted(recorded, key=lambda call: call.elements):
        smallest.setdefault((call.form, bool(kv_state.load(program.signature, call.cache))), call)
    return all(_agrees(program, module, call) for call in smallest.values())


def _agrees(program: Program, module: nn.Module, call: Call) -> bool:
    signature = program.signature
    inputs = calls.bind(signature, *call.fresh()[:2])
    args, kwargs, cache = call.fresh()
    expected = [
        *trees.leaves_like(signature.output, module(*args, **kwargs)),
        *kv_state.load(signature, cache),
    ]
    unseen = len(signature.writes) + (len(signature.states) if cache is None else 0)
    if len(expected) + unseen != len(program.outputs):
        return False
    try:
        rest = run_program(program, inputs)[len(expected) :] if unseen else []
    except (RuntimeError, IndexError):  # a wrong fill
        return False
    return guarding.agrees(program, inputs, [*expected, *rest])
