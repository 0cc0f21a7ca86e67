"""Capture of any module, from one example."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from fxquant.capture import blame, guarding, hugging_face, sizes, tracing, trees
from fxquant.capture.calls import name_arguments
from fxquant.errors import CaptureError, first_line
from fxquant.ir.program import Program
from fxquant.ir.signature import Input, Signature


def positional_names(model: nn.Module, count: int) -> tuple[str, ...]:
    """The names of `forward`'s positional parameters, with made-up ones for up to `count` in `*args`."""
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        names += [f"arg{index}" for index in range(len(names), count)]
    return tuple(names)


def capture_module(model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Program:
    positional = positional_names(model, len(args))
    arguments = name_arguments(positional, args, kwargs)
    parameters = inspect.signature(model.forward).parameters
    defaults = {name: p.default for name, p in parameters.items() if trees.is_constant(p.default)}
    fixed: dict[str, Any] = {}
    if hugging_face.is_pretrained_model(model):
        arguments = hugging_face.without_labels(arguments, model.config)
        arguments = {name: value for name, value in arguments.items() if value is not None}
        args = ()
        if hasattr(model.config, "use_cache") and hugging_face.accepts(model, "use_cache"):
            arguments.pop("use_cache", None)
            fixed["use_cache"] = False
        defaults |= hugging_face.OUTPUT_OPTIONS | fixed
    optional = hugging_face.optional_inputs(model, arguments)
    for name, (fill, like) in optional.items():
        arguments.setdefault(name, torch.full_like(arguments[like], fill))

    tensors: list[Tensor] = []
    argument_trees, inputs = {}, []
    for name, value in arguments.items():
        start = len(tensors)
        argument_trees[name] = trees.flatten(value, tensors, f"The argument {name}")
        for index, tensor in enumerate(tensors[start:]):
            label = name if isinstance(value, Tensor) else f"{name}_{index}"
            inputs.append(Input(label, tensor.dtype, tuple(tensor.shape), optional.get(label)))
    if not tensors or any(tensor.numel() == 0 for tensor in tensors):
        raise CaptureError("The example must hold at least one tensor, and no empty one.")
    tensors = [tensor.detach().to(hugging_face.device_of(model)) for tensor in tensors]
    output_trees = []

    def call(module: nn.Module, leaves: Sequence[Tensor]) -> list[Any]:
        named = {name: trees.rebuild(tree, leaves) for name, tree in argument_trees.items()}
        leading = [named.pop(name) for name in positional[: len(args)]]
        results: list[Any] = []
        output_trees.append(trees.flatten(module(*leading, **named, **fixed), results, "The model's output"))
        return results

    flat = tracing.FlatModel(model, call)
    expected = _run_example(flat, tensors)
    exported, traced = _export(flat, [entry.name for entry in inputs], tensors)
    signature = Signature(tuple(inputs), ({}, {}), positional, argument_trees, defaults, output_trees[-1])
    program = tracing.to_program(exported, model, signature)
    if not guarding.agrees(program, tensors, expected):
        raise guarding.branch_error(flat, traced, tensors) or CaptureError(
            "The traced graph does not reproduce the model on the example. The model may be random or keep "
            "state between calls; remove that, or use QuantizationMode.eager_mode."
        )
    sizes.SizeCheck(program, flat, exported, traced).settle()
    program.example = [tensor.clone() for tensor in traced]
    return program


def _run_example(flat: tracing.FlatModel, tensors: list[Tensor]) -> list[Any]:
    try:
        return flat.run(tensors)
    except CaptureError:
        raise
    except Exception as error:
        raise CaptureError(
            f"The model itself fails on the example, in {blame.failing_line(flat.model, error)}: "
            f"{first_line(error)}. Pass one batch as a tensor, a tuple of arguments or a dict of keywords."
        ) from error


def _export(
    flat: tracing.FlatModel, names: list[str], tensors: list[Tensor]
) -> tuple[ExportedProgram, list[Tensor]]:
    """Traces at a size of 2 wherever the example has 1, which tracing would fix, and at a batch of 2."""
    changed: list[list[sizes.Place]] = []
    for places in sizes.size_groups(names, tensors):
        index, axis = places[0]
        size = tensors[index].shape[axis]
        if size == 1 or (size > 2 and places[0] == (0, 0)):
            trial = sizes.resized(tensors, itertools.chain(*changed, places), 2)
            changed += [places] if guarding.try_model(flat, trial) is not None else []
    while True:
        traced = sizes.resized(tensors, itertools.chain(*changed), 2)
        exported = _export_freely(flat, traced)
        symbols = tracing.traced_inputs(exported)
        free = [g for g in changed if not any(str(symbols[index].shape[axis]).isdigit() for index, axis in g)]
        if len(free) == len(changed):
            return exported, traced
        changed = free


def _export_freely(flat: tracing.FlatModel, tensors: list[Tensor]) -> ExportedProgram:
    """Some code cannot take symbolic sizes. Then only the batch is left free, or nothing."""
    choices = [
        [[axis for axis, size in enumerate(tensor.shape[:count]) if size > 1] for tensor in tensors]
        for count in (None, 1, 0)
    ]
    for dynamic, fewer in itertools.pairwise(choices):
        try:
            if dynamic != fewer:
                return tracing.export(flat, tensors, dynamic)
        except CaptureError as error:
            if tracing.depends_on_values(error.__cause__):
                raise
    return tracing.export(flat, tensors, choices[-1])
