"""Capture of a diffusers model, so that one graph serves every spelling of the example's call.

The example is put into its most general form. Each step of that is first tried on the model.
"""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.compat.torch_api import tensors_in, tree_map_only
from fxquant.errors import CaptureError
from fxquant.frontends.torch import general
from fxquant.ir.interpreter import relative_error
from fxquant.ir.program import Program
from fxquant.models import calls, hugging_face
from fxquant.models.diffusion_calls import RETURN_DICT, TIMESTEP, without_options
from fxquant.models.float_model import attributes_kept

_SAME_RESULTS = (
    16  # in units of the results' precision: a row alone and in a batch are summed in other orders
)
_FRACTION = 1.5


def capture_diffusers(model: nn.Module, args: Sequence[object], kwargs: dict[str, object]) -> Program:
    parameters = inspect.signature(model.forward).parameters
    named = calls.name_arguments(calls.positional_names(model, len(args)), args, kwargs)
    call = {name: named[name] for name in parameters if name in named} | named  # the sample comes first
    if (expected := _answer(model, call)) is None:
        return general.capture_module(model, args, kwargs)
    plain = without_options(call, {name: parameter.default for name, parameter in parameters.items()})
    if has_options := _has_options(model, plain, expected):
        call = plain
    if has_timestep := isinstance(call.get(TIMESTEP), Tensor | int | float):
        call[TIMESTEP] = _general_timestep(model, call, expected)
    program = general.capture_module(model, (), call)
    number_dtype = _number_dtype(model, call) if has_timestep else None
    inputs = tuple(
        dataclasses.replace(entry, number_dtype=number_dtype) if entry.name == TIMESTEP else entry
        for entry in program.signature.inputs
    )
    program.signature = dataclasses.replace(
        program.signature, inputs=inputs, has_diffusers_options=has_options
    )
    return program


def _answer(model: nn.Module, call: Mapping[str, object]) -> object:
    """None where the model refuses the call."""
    device = hugging_face.device_of(model)
    try:
        with attributes_kept(model):
            return model(**tree_map_only(Tensor, lambda x: x.to(device, copy=True), dict(call)))
    except Exception:
        return None


def _same(got: object, expected: object) -> bool:
    a, b = tensors_in(got), tensors_in(expected)
    if not b or [x.shape for x in a] != [x.shape for x in b]:
        return False
    return b[0].is_meta or relative_error(a, b) <= _SAME_RESULTS * torch.finfo(b[0].dtype).eps


def _has_options(model: nn.Module, plain: dict[str, Any], expected: object) -> bool:
    """Whether the result is one of diffusers' records, and `return_dict=False` gives its fields."""
    record, fields = _answer(model, plain), _answer(model, plain | {RETURN_DICT: False})
    is_pair = hasattr(record, "to_tuple") and isinstance(fields, tuple)
    return is_pair and _same(record, expected) and _same(fields, expected)


def _general_timestep(model: nn.Module, call: dict[str, Any], expected: object) -> Tensor:
    """A float for each sample, if the model allows: schedulers differ in whether theirs are whole."""
    given = torch.as_tensor(call[TIMESTEP])
    sample = tensors_in(call)[0]
    forms = [given.repeat(len(sample)), given] if given.shape in ((), (1,)) and sample.dim() else [given]
    for form, dtype in itertools.product(forms, (torch.float32, given.dtype)):
        if _same(_answer(model, call | {TIMESTEP: form.to(dtype)}), expected):
            return form.to(dtype)
    raise CaptureError(
        "The model takes its timestep only as a Python number, which a graph would hold fixed."
    )


def _number_dtype(model: nn.Module, call: dict[str, Any]) -> torch.dtype:
    """Some models cut the fraction off a Python number."""
    whole, number = (_answer(model, call | {TIMESTEP: value}) for value in (int(_FRACTION), _FRACTION))
    pairs = list(zip(tensors_in(whole), tensors_in(number), strict=False))
    is_cut = bool(pairs) and all(not a.is_meta and torch.equal(a, b) for a, b in pairs)
    return torch.int64 if is_cut else torch.float64
