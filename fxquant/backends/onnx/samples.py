"""The inputs on which an export is measured."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from fxquant.backends.onnx.interface import KEPT_INPUT
from fxquant.backends.verification import Exact, run_graph
from fxquant.errors import InputError
from fxquant.frontends.onnx.probes import tiled
from fxquant.ir.dataflow import LAYOUT_OPS, reach
from fxquant.ir.ops import aten
from fxquant.ir.program import Program
from fxquant.ir.types import sample_shape
from fxquant.models.calls import bind, split_batch

_PROMPT_LENGTH, _LONGEST_PROMPT = 8, 64
_KEEP_IDS = {*LAYOUT_OPS, aten.to.dtype, aten.where.self}


def with_example(program: Program, batch: Any) -> Program:
    """A copy that has `batch` as its example. Of a decoder's batch, only the first ids count."""
    args, kwargs = split_batch(batch)
    if not program.signature.is_causal_lm:
        return dataclasses.replace(program, example=bind(program.signature, args, kwargs))
    ids = args[0] if args else kwargs.get("input_ids")
    if not (isinstance(ids, Tensor) and ids.dim() == 2 and ids.numel()):
        raise InputError("example_inputs must hold input_ids of the shape (batch, length).")
    ids = tiled(ids.cpu().long(), (2, min(max(ids.shape[1], 2), _LONGEST_PROMPT)))
    prompt = _step(ids, 0, ids.shape[1])
    return dataclasses.replace(program, example=[*prompt, *_empty_cache(program, ids)])


def _step(ids: Tensor, start: int, end: int) -> list[Tensor]:
    mask, positions = ids.new_ones(len(ids), end), torch.arange(start, end).repeat(len(ids), 1)
    return [ids[:, start:end].contiguous(), mask, positions, torch.arange(end - start)]


def _empty_cache(program: Program, ids: Tensor) -> list[Tensor]:
    types = program.signature.input_types(program.signature.probes[0] | {"batch": len(ids), "past": 0})
    return [torch.zeros(shape, dtype=dtype) for shape, dtype in types[KEPT_INPUT + 1 :]]


def first_inputs(program: Program) -> list[Tensor]:
    """The example if the program has one. A loaded one has none, and gets seeded noise and valid ids."""
    if program.example is not None:
        return list(program.example)
    signature, generator, inputs = program.signature, torch.Generator().manual_seed(0), []
    sizes = signature.probes[0] | ({"length": _PROMPT_LENGTH} if signature.is_causal_lm else {})
    for entry, node, (shape, dtype) in zip(
        signature.inputs, program.placeholders, signature.input_types(sizes), strict=True
    ):
        readers = reach([node], lambda step: step.users, lambda step: step.target not in _KEEP_IDS)
        tables = [sample_shape(user.args[0])[0] for user in readers if user.target is aten.embedding.default]
        if entry.default is not None:
            inputs.append(torch.full(shape, entry.default[0], dtype=dtype))
        elif dtype.is_floating_point:
            inputs.append(torch.randn(shape, generator=generator).to(dtype))
        elif tables:
            inputs.append(torch.randint(min(tables), shape, generator=generator, dtype=dtype))
        else:  # zero is always a valid index
            inputs.append(torch.full(shape, dtype is torch.bool or "mask" in entry.name, dtype=dtype))
    if signature.is_causal_lm:
        return [*_step(inputs[0], 0, _PROMPT_LENGTH), *_empty_cache(program, inputs[0])]
    return inputs


def at_second_probe(program: Program, inputs: list[Tensor]) -> list[Tensor]:
    types = program.signature.input_types(program.signature.probes[1])
    return [tiled(x.cpu(), shape) for x, (shape, _) in zip(inputs, types, strict=True)]


def decoder_steps(program: Program, inputs: list[Tensor]) -> list[list[Tensor]]:
    """A prompt, and then one token on its cache."""
    ids, length = inputs[0].cpu(), inputs[0].shape[1]
    empty = _empty_cache(program, ids)
    prompt = [*_step(ids, 0, length - 1), *empty]
    if not empty:
        return [prompt]
    with Exact(program.scratch):
        _, *past = run_graph(program)([x.to(program.device) for x in prompt])
    return [prompt, [*_step(ids, length - 1, length), *past]]
