"""Brings a file of format version 1 up to date.

It has bounds in place of guards, a count in place of named state, two probes that prove little, and local paths.
"""

from __future__ import annotations

import dataclasses
import itertools
import re

from fxquant.backends.saved import checks, limits, schema
from fxquant.config.fields import JsonObject
from fxquant.frontends.torch.probes import elements
from fxquant.ir import guards
from fxquant.ir.program import Program
from fxquant.ir.signature import Input
from fxquant.models import side_files

_MOST_ELEMENTS = 1 << 22
_MOST_TRIALS = 40


class _Signature(schema.BaseSignature):
    limits: dict[str, schema.Row[tuple[int, int | None]]]  # the inclusive bounds of dimensions
    cache_size: int  # how many of the last inputs are keys and values, in turn


def upgraded(description: JsonObject) -> JsonObject:
    """The description as today's format has it."""
    old = _Signature.of(description.get("signature", {}))
    if not 0 <= old.cache_size <= len(old.inputs):
        raise ValueError("its cache is more than its inputs")
    signature = old.model_dump(exclude={"limits", "cache_size"})
    signature["guards"] = []
    for name, (low, high) in old.limits.items():
        if low > 1:
            signature["guards"].append({"condition": ["<=", low, name]})
        if high is not None:
            signature["guards"].append({"condition": ["<=", name, high]})
    signature["states"] = [
        {"name": entry.name, "layer": index // 2, "kind": "value" if index % 2 else "key", "axis": 2}
        for index, entry in enumerate(old.inputs[len(old.inputs) - old.cache_size :])
    ]
    if "outputs" not in (old.output or {}):
        # Nothing says which axes the model broadcast, and no call was refused for that.
        for entry in signature["inputs"]:
            entry["broadcasts"] = list(range(len(entry["dims"])))
    return description | {"signature": signature, "files": {}}


def complete(program: Program) -> None:
    """Does what needs the checked program."""
    _Widening(program).run()
    _hide_local_paths(program)


def _hide_local_paths(program: Program) -> None:
    """From the description they would reach reports and exports."""
    metadata = program.metadata
    if metadata.source and side_files.is_local(metadata.source):
        program.carried = dataclasses.replace(program.carried, folder=metadata.source)
        metadata.source = None
    if metadata.hf_config is not None:
        metadata.hf_config = side_files.public_fields(metadata.hf_config)
    program.events = [
        dataclasses.replace(event, subject=re.sub(r"^.*[/\\](?=[^/\\]+\.py, line \d+$)", "", event.subject))
        for event in program.events
    ]


class _Widening:
    """Adds probes, so that sizes which agree only by chance no longer do. Only the graph's types can tell."""

    def __init__(self, program: Program) -> None:
        self.program, self.trials = program, 0

    def run(self) -> None:
        if self.program.signature.is_causal_lm:  # its sizes were checked against the model, down to 1
            return
        if not self.program.signature.is_file:
            for name in list(self.program.signature.probes[0]):
                self._split(name)
        signature = self.program.signature
        far = dict(signature.probes[0])
        for name, size in signature.probes[0].items():
            for factor in (33, 3, 2):  # a multiple keeps what the size divides by
                trial = far | {name: size * factor}
                if self._adopt(signature.inputs, (*signature.probes, trial)):
                    far = trial
                    break
        checks.check_program(self.program)  # a trial that failed has left its types

    def _split(self, name: str) -> None:
        """Inputs were given one dimension if they were as long in the example. Some need not be."""
        units: list[list[int]] = []
        for index, entry in enumerate(self.program.signature.inputs):
            if name in entry.dims and entry.marks_another and units:
                units[-1].append(index)
            elif name in entry.dims:
                units.append([index])
        apart: set[int] = set()
        choices = (part for count in (1, 2, 3) for part in itertools.combinations(units[1:6], count))
        for indices in ({index for unit in part for index in unit} for part in choices):
            signature = self.program.signature
            own = f"{signature.inputs[min(indices)].name}_{name}"
            inputs = tuple(
                dataclasses.replace(e, dims=tuple(own if i in indices and d == name else d for d in e.dims))
                for i, e in enumerate(signature.inputs)
            )
            probes = [probe | {own: probe[name]} for probe in signature.probes]
            other = probes[0] | {own: probes[1][name]}
            if not indices & apart and self._adopt(inputs, (*probes, other), (name, own)):
                apart |= indices

    def _adopt(
        self,
        inputs: tuple[Input, ...],
        probes: tuple[dict[str, int], ...],
        split: tuple[str, str] | None = None,
    ) -> bool:
        before = self.program.signature
        bounds = list(before.guards)
        if split:
            shared = [guard for guard in bounds if split[0] in guards.dimensions(guard.condition)]
            bounds += [guards.Guard(guards.substitute(g.condition, dict([split]))) for g in shared]
        signature = dataclasses.replace(before, inputs=inputs, probes=probes, guards=tuple(bounds))
        most = max(_MOST_ELEMENTS, 4 * elements(signature, probes[0]))
        fits = elements(signature, probes[-1]) <= most and all(guard.holds(probes[-1]) for guard in bounds)
        if not fits or self.trials == _MOST_TRIALS or len(probes) > limits.PROBES:
            return False
        self.trials += 1
        self.program.signature = signature
        try:
            checks.check_program(self.program)
        except ValueError:
            self.program.signature = before
            return False
        return True
