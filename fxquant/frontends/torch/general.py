"""Capture of any module, from one example."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from fxquant.errors import CaptureError, InputError, first_line
from fxquant.frontends.torch import blame, fast_paths, guarding, sizes, thinning, tracing, updates
from fxquant.ir.guards import Guard
from fxquant.ir.program import Program
from fxquant.ir.signature import Input, Signature
from fxquant.models import calls, habits, hugging_face, memory, trees

Groups = list[list[sizes.Place]]


def capture_module(
    model: nn.Module, args: Sequence[object], kwargs: dict[str, object], *, is_costly: bool = False
) -> Program:
    """If it `is_costly` to run, it is checked on two samples at most, and at other sizes with one of its blocks."""
    positional = calls.positional_names(model, len(args))
    arguments = calls.name_arguments(positional, args, kwargs)
    parameters = inspect.signature(model.forward).parameters
    defaults = {name: p.default for name, p in parameters.items() if trees.is_constant(p.default)}
    fixed: dict[str, object] = {}
    if hugging_face.is_pretrained_model(model):
        arguments = hugging_face.without_labels(arguments, model.config)
        arguments = {name: value for name, value in arguments.items() if value is not None}
        args = ()
        if hugging_face.may_cache(model):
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
    caller = _Caller(argument_trees, positional[: len(args)], fixed)
    flat = tracing.FlatModel(model, caller)
    caller.writes = _try_example(flat, tensors)
    for changed in _trial_sizes(flat, [entry.name for entry in inputs], tensors):
        caller.is_settled = False
        exported, traced = _export(flat, tensors, changed)
        caller.is_settled = True
        signature = Signature(
            tuple(inputs), ({}, {}), positional, argument_trees, defaults, caller.tree, writes=caller.writes
        )
        program = tracing.to_program(exported, model, signature)
        checked = min(tensors, traced, key=_elements) if is_costly else tensors
        # After this run, a model that keeps any other state has moved on from its trace.
        updates.refuse_updates(model, functools.partial(flat.run, checked))
        if guarding.agrees(program, checked, flat.run(checked)):
            thin = _thin_twin(model, caller, signature, exported, traced) if is_costly else None
            tried, graph = thin or (flat, program)
            views = sizes.SizeCheck(program, tried, exported, traced, graph).settle()
            if _takes(program, tensors):
                break
    else:
        raise CaptureError(
            "The traced graph does not reproduce the model on the example. The model may be random or keep "
            "state between calls; remove that, or use QuantizationMode.eager_mode."
        )
    if program.device.type != "meta":
        own = [*model.parameters(), *model.buffers(), *program.weights.values()]
        layouts = memory.observe(
            program, functools.partial(caller.results, model), memory.in_two_layouts(traced), own, views
        )
        program.signature = dataclasses.replace(program.signature, layouts=layouts)
        if hugging_face.is_encoder_decoder_lm(model) and "decoder_input_ids" in arguments:
            program.metadata.habits = habits.of_encoder_decoder(model, caller.arguments(traced))
    program.example = [tensor.clone() for tensor in traced]
    return program


@dataclasses.dataclass
class _Caller:
    """Calls a model with a graph's inputs, and gives a graph's outputs."""

    argument_trees: dict[str, trees.Tree]
    positional: tuple[str, ...]
    fixed: dict[str, object]
    writes: tuple[int, ...] = ()
    tree: trees.Tree = dataclasses.field(default_factory=dict)  # of the latest result
    is_settled: bool = False  # once traced, the tree stays: only tracing tells a size from a constant

    def __call__(self, model: nn.Module, leaves: Sequence[Tensor]) -> list[object]:
        leaves = [leaf.clone() if index in self.writes else leaf for index, leaf in enumerate(leaves)]
        return [*self.results(model, leaves), *(leaves[index] for index in self.writes)]

    def arguments(self, leaves: Sequence[Tensor]) -> dict[str, Any]:
        return {name: trees.rebuild(tree, leaves) for name, tree in self.argument_trees.items()}

    def results(self, model: nn.Module, leaves: Sequence[Tensor]) -> list[object]:
        named = self.arguments(leaves)
        leading = [named.pop(name) for name in self.positional]
        with fast_paths.as_in_inference(model):
            output = model(*leading, **named, **self.fixed)
        if self.is_settled:
            return trees.leaves_like(self.tree, output)
        results: list[object] = []
        self.tree = trees.flatten(output, results, "The model's output")
        return results


def _try_example(flat: tracing.FlatModel, tensors: list[Tensor]) -> tuple[int, ...]:
    """Returns the inputs that the model writes to."""
    try:
        with tracing.shapes_only(tensors[0].is_meta):
            return memory.written_inputs(flat, tensors)
    except CaptureError:
        raise
    except Exception as error:
        raise CaptureError(
            f"The model itself fails on the example, in {blame.failing_line(flat.model, error)}: "
            f"{first_line(error)}. Pass one batch as a tensor, a tuple of arguments or a dict of keywords. "
            f"{calls.ONE_ARGUMENT}"
        ) from error


def _elements(tensors: list[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _thin_twin(
    model: nn.Module, caller: _Caller, signature: Signature, whole: ExportedProgram, traced: list[Tensor]
) -> tuple[tracing.FlatModel, Program] | None:
    """The thinned model and its graph, if tracing it assumes just the same of the sizes."""
    if (thin := thinning.thinned(model)) is model:
        return None
    caller = dataclasses.replace(caller, is_settled=False)
    flat = tracing.FlatModel(thin, caller)
    try:
        exported = _export_freely(flat, traced)
        program = tracing.to_program(exported, thin, dataclasses.replace(signature, output=caller.tree))
    except CaptureError:  # its code counts on all the blocks
        return None
    caller.is_settled = True
    if _assumptions(exported, traced) != _assumptions(whole, traced):
        return None
    return flat, program


def _assumptions(exported: ExportedProgram, traced: list[Tensor]) -> set[Guard]:
    dims = [[f"{index}_{axis}" for axis in range(x.dim())] for index, x in enumerate(traced)]
    named = dict(zip(itertools.chain(*dims), (size for x in traced for size in x.shape), strict=True))
    return set(guarding.symbols_of(exported, dims).guards(named))


def _takes(program: Program, tensors: list[Tensor]) -> bool:
    try:
        calls.fitted(program.signature, tensors)
    except InputError:
        return False
    return True


def _trial_sizes(flat: tracing.FlatModel, names: list[str], tensors: list[Tensor]) -> list[Groups]:
    """Which axes to trace at a size of 2: those of 1, which tracing would fix, and the batch.

    A model that branches on those sizes is then traced on another arm than the example's, so fewer follow.
    """
    changed: Groups = []
    for places in sizes.size_groups(names, tensors):
        index, axis = places[0]
        size = tensors[index].shape[axis]
        if size == 1 or (size > 2 and places[0] == (0, 0)):
            trial = sizes.resized(tensors, itertools.chain(*changed, places), 2)
            changed += [places] if guarding.try_model(flat, trial) is not None else []
    choices = [changed, changed[1:], changed[:1], []]
    return [choice for index, choice in enumerate(choices) if choice not in choices[:index]]


def _export(
    flat: tracing.FlatModel, tensors: list[Tensor], changed: Groups
) -> tuple[ExportedProgram, list[Tensor]]:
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
