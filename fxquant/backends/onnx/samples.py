"""The inputs on which an export is measured."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from fxquant.backends.exports.verification import Exact, run_graph
from fxquant.compat.torch_api import tree_map_only
from fxquant.errors import InputError
from fxquant.frontends.onnx.probes import tiled
from fxquant.ir.control_flow import Body, Entry
from fxquant.ir.dataflow import LAYOUT_OPS, reach
from fxquant.ir.ops import aten
from fxquant.ir.program import Program
from fxquant.ir.signature import DecoderInputs, TensorType
from fxquant.ir.types import Sample, sample_shape
from fxquant.models.calls import bind, split_batch

_PROMPT_LENGTH, _LONGEST_PROMPT = 8, 64
_KEEP_IDS = {*LAYOUT_OPS, aten.to.dtype, aten.where.self}


def with_example(program: Program, batch: object) -> Program:
    """A copy that has `batch` as its example. Of a decoder's batch, only the first ids count."""
    args, kwargs = split_batch(batch)
    if not program.signature.is_causal_lm:
        return dataclasses.replace(program, example=bind(program.signature, args, kwargs))
    ids = args[0] if args else kwargs.get("input_ids")
    if not (isinstance(ids, Tensor) and ids.dim() == 2 and ids.numel()):
        raise InputError("example_inputs must hold input_ids of the shape (batch, length).")
    ids = tiled(ids.cpu().long(), (2, min(max(ids.shape[1], 2), _LONGEST_PROMPT)))
    return dataclasses.replace(program, example=_prompt(program, ids))


def _step(ids: Tensor, start: int, end: int) -> DecoderInputs[Tensor]:
    mask, positions = ids.new_ones(len(ids), end), torch.arange(start, end).repeat(len(ids), 1)
    return DecoderInputs(ids[:, start:end].contiguous(), mask, positions, torch.arange(end - start))


def _prompt(program: Program, ids: Tensor) -> list[Tensor]:
    return program.signature.with_initial_state(_step(ids, 0, ids.shape[1]))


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
        return _prompt(program, DecoderInputs.of(inputs).input_ids)
    return inputs


def body_inputs(program: Program, body: Body) -> list[Any]:
    """Those on which a branch or a loop was imported. An unpickled program has none, and gets noise and zeros."""
    entry, generator = body.entry.target, torch.Generator().manual_seed(0)
    assert isinstance(entry, Entry)

    def made_up(sample: Sample) -> object:
        if not isinstance(sample, TensorType):
            return list(map(made_up, sample))
        is_float = sample.dtype.is_floating_point
        return (torch.randn(sample.shape, generator=generator) * is_float).to(sample.dtype)

    return tree_map_only(Tensor, lambda x: x.to(program.device), entry.example or made_up(entry.samples[-1]))


def at_second_probe(program: Program, inputs: list[Tensor]) -> list[Tensor]:
    types = program.signature.input_types(program.signature.probes[1])
    return [tiled(x.cpu(), shape) for x, (shape, _) in zip(inputs, types, strict=True)]


def decoder_steps(program: Program, inputs: list[Tensor]) -> list[list[Tensor]]:
    """A prompt, and then one token on its state."""
    ids = DecoderInputs.of(inputs).input_ids.cpu()
    length, prompt = ids.shape[1], _prompt(program, ids[:, :-1])
    if not program.signature.states:
        return [prompt]
    with Exact(program.scratch):
        _, *past = run_graph(program)([x.to(program.device) for x in prompt])
    return [prompt, [*_step(ids, length - 1, length), *past]]
