"""Signatures of format version 1, which has bounds in place of guards, and two probes that prove little."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

from fxquant.backends.saved import checks, limits
from fxquant.frontends.torch.probes import elements
from fxquant.ir import guards
from fxquant.ir.program import Program
from fxquant.ir.signature import Input

_MOST_ELEMENTS = 1 << 22
_MOST_TRIALS = 40


def upgraded(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a signature, as today's format has them."""
    fields = dict(fields)
    bounds = [
        bound
        for name, (low, high) in fields.pop("limits").items()
        for bound in (["<=", low, name] if low > 1 else None, None if high is None else ["<=", name, high])
    ]
    fields["guards"] = [{"condition": bound, "where": ""} for bound in bounds if bound]
    fields |= {"layouts": [], "writes": []}
    is_file = isinstance(fields["output"], dict) and "outputs" in fields["output"]
    # Nothing says which axes the model broadcast, and no call was refused for that.
    fields["inputs"] = [
        {**entry, "broadcasts": [] if is_file else list(range(len(entry["dims"])))}
        for entry in fields["inputs"]
    ]
    return fields


class Widening:
    """Adds probes, so that sizes which agree only by chance no longer do. The graph's types are the only judge."""

    def __init__(self, program: Program) -> None:
        self.program, self.trials = program, 0

    def run(self) -> None:
        if self.program.signature.is_causal_lm:  # its sizes were checked against the model, down to 1
            return
        for name in () if self.program.signature.is_file else list(self.program.signature.probes[0]):
            self._split(name)
        signature = self.program.signature
        far = dict(signature.probes[0])
        for name, size in signature.probes[0].items():
            for factor in (33, 3, 2):  # a multiple keeps what the size divides by
                trial = far | {name: size * factor}
                if self._adopt(signature.inputs, (*signature.probes, trial)):
                    far = trial
                    break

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
        return self.program.signature is signature
