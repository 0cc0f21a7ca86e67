"""A program as a description and named tensors, and back. Each fault in a description raises ValueError."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from fxquant.backends.saved import call_checks, checks, graph_json, limits, originals, schema
from fxquant.config.fields import JsonObject
from fxquant.ir import guards
from fxquant.ir.metadata import Metadata
from fxquant.ir.program import Carried, Draft, Event, Origin, Program
from fxquant.ir.signature import Input, Layout, Signature, State
from fxquant.ir.transforms import Balancing, Kroneckers, Rescalings, Rotations, Transform

# What the names of tensors start with. No weight of a graph has a colon or a dot in its name.
_CARRIED, _EXTRA, _REGION, _TRANSFORM = "carried:", "extra:", "region:", "transforms."
_ORIGINAL, _DRAFT = "original:", "draft:"
_SIDES = ("left", "right")


def describe(program: Program) -> JsonObject:
    """All of the description but what it says of files."""
    fields = _described(program).to_json()
    if any(region.regions for region in program.regions.values()):
        raise ValueError("a region has regions of its own")
    if program.regions:
        fields["regions"] = {path: _described(region).to_json() for path, region in program.regions.items()}
    if draft := program.carried.draft:
        layers = {name: _described(layer) for name, layer in draft.layers.items()}
        fields["draft"] = schema.Draft(layers=layers, replaced=draft.replaced).to_json()
    source = {"revision": program.carried.revision, "license": program.carried.license}
    return fields | {key: value for key, value in source.items() if value}


def _described(program: Program) -> schema.Program:
    transforms = program.transforms
    return schema.Program(
        signature=schema.Signature.of(program.signature),
        graph=graph_json.encode(program.graph, program.modules),
        origins={name: schema.Origin.of(origin) for name, origin in program.origins.items()},
        module_classes=program.module_classes,
        metadata=schema.Metadata.of(program.metadata),
        events=tuple((event.step, event.outcome, event.subject, event.detail) for event in program.events),
        transforms=None if transforms is None else tuple(map(_described_transform, transforms)),
        changes=originals.described(program.originals),
    )


def _described_transform(step: Transform) -> schema.Rotations | schema.Rescalings | schema.Kroneckers:
    if isinstance(step, Kroneckers):
        return schema.Kroneckers(kind="kroneckers", places=tuple(step.factors))
    if isinstance(step, Rescalings):
        return schema.Rescalings(kind="rescalings", scales=tuple(step.scales))
    if isinstance(step, Balancing):
        return schema.Rescalings(kind="balancing", scales=tuple(step.scales))
    return schema.Rotations(
        kind="rotations", site=step.site, blocks=dict(step.blocks), seed=step.seed, offset=step.offset
    )


def named_tensors(program: Program) -> dict[str, Tensor]:
    """Every tensor that the description refers to, by its name in the weights file."""
    parts: dict[str, Mapping[str, Tensor]] = {
        "": program.weights,
        _CARRIED: program.carried.weights,
        _EXTRA: program.carried.float_extras,
    }
    for number, step in enumerate(program.transforms or ()):
        if isinstance(step, Kroneckers):
            for index, side in enumerate(_SIDES):
                parts[f"{_TRANSFORM}{number}.{side}."] = {
                    place: own[index] for place, own in step.factors.items()
                }
        elif not isinstance(step, Rotations):
            parts[f"{_TRANSFORM}{number}."] = step.scales
    parts[_ORIGINAL] = originals.named_tensors(program.originals)
    for prefix, programs in ((_REGION, program.regions), (_DRAFT, _draft_layers(program))):
        parts |= {f"{prefix}{number}:": named_tensors(x) for number, x in enumerate(programs.values())}
    return {prefix + name: tensor for prefix, part in parts.items() for name, tensor in part.items()}


def program_of(description: schema.Description, stored: dict[str, Tensor]) -> Program:
    """The program, checked and typed."""
    tensors = stored | {name: stored[first] for name, first in description.aliases.items()}
    program = _program(description, tensors)
    program.regions, draft = _programs(description.regions, _under(_REGION, tensors)), None
    if described := description.draft:
        draft = Draft(_programs(described.layers, _under(_DRAFT, tensors)), described.replaced)
    program.carried = dataclasses.replace(
        program.carried, revision=description.revision, license=description.license, draft=draft
    )
    _check(program)
    return program


def _programs(described: Mapping[str, schema.Program], tensors: dict[str, Tensor]) -> dict[str, Program]:
    """Each tensor's name starts with the number of its program."""
    own: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    for key, tensor in tensors.items():
        number, _, name = key.partition(":")
        own[number][name] = tensor
    return {path: _program(part, own[str(index)]) for index, (path, part) in enumerate(described.items())}


def _draft_layers(program: Program) -> dict[str, Program]:
    return program.carried.draft.layers if program.carried.draft else {}


def _check(program: Program) -> None:
    parts = [*(program.regions or {"": program}).items(), *_draft_layers(program).items()]
    every = dict.fromkeys([program, *(part for _, part in parts)])
    conditions = (guard.condition for part in every for guard in part.signature.guards)
    if sum(len(guards.atoms(condition)) for condition in conditions) > limits.GUARD_TERMS:
        raise ValueError(f"its guards have over {limits.GUARD_TERMS} terms")
    if program.regions and (program.placeholders or program.outputs):
        raise ValueError("it has regions, and a graph of its own too")
    for path, part in parts:
        try:
            call_checks.check_call(part)
            checks.check_program(part)
        except ValueError as error:
            raise ValueError(f"in {path[:60]!r}, {error}" if path else str(error)) from error


def _program(described: schema.Program, tensors: dict[str, Tensor]) -> Program:
    graph, modules = graph_json.decode(described.graph, tensors)
    program = Program(
        graph,
        tensors,
        _signature(described.signature),
        {name: Origin(**dict(origin)) for name, origin in described.origins.items()},
        modules,
        described.module_classes,
        metadata=Metadata(**dict(described.metadata)),
        events=[Event(*event) for event in described.events],
        carried=Carried(_under(_CARRIED, tensors), _under(_EXTRA, tensors)),
        transforms=_transforms(described, tensors),
        originals=originals.read(described.changes, _under(_ORIGINAL, tensors)),
    )
    program.prune()
    return program


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _signature(described: schema.Signature) -> Signature:
    return Signature(
        inputs=tuple(Input(**dict(entry)) for entry in described.inputs),
        probes=described.probes,
        positional=described.positional,
        arguments=described.arguments,
        defaults=described.defaults,
        output=described.output,
        guards=tuple(guards.Guard(**dict(guard)) for guard in described.guards),
        layouts=tuple(Layout(**dict(layout)) if layout else None for layout in described.layouts),
        writes=described.writes,
        unread=described.unread,
        has_diffusers_options=described.has_diffusers_options,
        is_causal_lm=described.is_causal_lm,
        states=tuple(State(**dict(state)) for state in described.states),
    )


def _transforms(described: schema.Program, tensors: dict[str, Tensor]) -> tuple[Transform, ...] | None:
    if described.transforms is None:
        return None
    transforms: list[Transform] = []
    for number, step in enumerate(described.transforms):
        if isinstance(step, schema.Rotations):
            transforms.append(Rotations(step.site, step.blocks, step.seed, step.offset))
            continue
        if isinstance(step, schema.Kroneckers):
            left, right = (_under(f"{_TRANSFORM}{number}.{side}.", tensors) for side in _SIDES)
            factors = {place: (left[place], right[place]) for place in step.places}
            if not all(originals.are_factors(*pair) for pair in factors.values()):
                raise ValueError("a recorded transform has no two square matrices of float32")
            transforms.append(Kroneckers(factors))
            continue
        scales = {place: tensors[f"{_TRANSFORM}{number}.{place}"] for place in step.scales}
        if any(scale.dim() != 1 or scale.dtype is not torch.float32 for scale in scales.values()):
            raise ValueError("a recorded rescaling is no vector of float32")
        transforms.append(Balancing(scales) if step.kind == "balancing" else Rescalings(scales))
    return tuple(transforms)
