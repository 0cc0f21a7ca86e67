"""Sizes at which to try a graph, and probes that tell all its sizes apart."""

from __future__ import annotations

import dataclasses
import itertools
import math
import random
from collections.abc import Iterable, Mapping, Sequence

from fxquant.ir import guards
from fxquant.ir.guards import Formula, Guard
from fxquant.ir.program import Program
from fxquant.ir.signature import Signature
from fxquant.ir.types import infer_types

Sizes = dict[str, int]

_MOST_PROBES, _MOST_COMPARED = 8, 32
_MOST_PROBE_ELEMENTS = 1 << 24  # an operator with no meta kernel is typed by running it


def candidates(start: Sizes, formulas: Iterable[Formula]) -> list[Sizes]:
    """Sizes at which the formulas may take other values than at `start`, the nearest first."""
    atoms = [atom for formula in formulas for atom in guards.atoms(formula)]
    names = list(dict.fromkeys(atom for atom in atoms if isinstance(atom, str)))
    constants = {int(abs(atom)) for atom in atoms if not isinstance(atom, str) and abs(atom) < 1 << 30}
    common = {*range(1, 18), *start.values(), *(base << shift for base in (2, 3) for shift in range(3, 24))}
    common |= {constant + step for constant in constants for step in (-1, 0, 1)}
    pools = {}
    for name in names:
        size = start[name]
        own = {*range(size - 8, size + 65), size // 2, size // 4, *(size * factor for factor in (2, 3, 4, 8))}
        pools[name] = sorted(other for other in common | own if other > 0)
    changes = [{name: size} for name in names for size in pools[name]]
    if len(names) > 1:
        generator = random.Random(0)
        changes += [dict.fromkeys(names, size) for size in sorted(common) if size > 0]
        changes += [{name: generator.choice(pools[name][:90]) for name in names} for _ in range(200)]

    def distance(change: Sizes) -> float:
        return sum(1 + abs(math.log(size / max(start[name], 1))) for name, size in change.items())

    return [start | change for change in sorted(changes, key=distance)]


def past_groups(signature: Signature, sizes: Sizes, probe: int) -> Sizes:
    """A probe, lengthened so that an index gets several rows from each part of it. Tracing would fix a size of 1."""
    group = max((state.group_size for state in signature.states if state.group_size > 1), default=0)
    longer = {"length": sizes["length"] + (probe + 1) * group, "past": sizes["past"] + (probe + 2) * group}
    return signature.complete(sizes | longer)


def free_sizes(signature: Signature) -> tuple[list[list[Formula]], Sizes]:
    """Each axis of a decoder's inputs, and its first probe, in those dimensions that follow from no other."""
    derived = signature.derived
    dims = [[derived.get(str(dim), dim) for dim in entry.dims] for entry in signature.inputs]
    return dims, {name: size for name, size in signature.probes[0].items() if name not in derived}


def elements(signature: Signature, sizes: Sizes) -> int:
    """Of the largest input."""
    return max(math.prod(entry.shape) for entry in signature.input_types(signature.complete(sizes)))


def separate(program: Program, sizes: Sequence[Formula], beyond: Iterable[Sizes] = ()) -> None:
    """Makes the program's types sound: sizes that agree at every probe then agree on every call that it takes.

    Where no further probe tells one of `sizes` from a constant or from another, a guard says that they are equal.
    `beyond` are calls that the program takes, and that the formulas do not cover.
    """
    for other in beyond:
        if 1 not in other.values() and other not in program.signature.probes:
            _add_probe(program, other)
    signature = program.signature
    probes = list(signature.probes)
    most = max(_MOST_PROBE_ELEMENTS, 4 * elements(signature, probes[0]))
    conditions = [guard.condition for guard in signature.guards]
    tried: set[Guard] = set()
    # A new probe may leave two sizes equal that were both equal to a third, so the claims are found anew.
    while len(probes) < _MOST_PROBES and (
        left := [x for x in _coincidences(sizes, probes) if x not in tried]
    ):
        tried.add(assumed := left[0])
        # Where many are left, as for the padding of each stride, a probe must tell many apart at once.
        wanted = left if len(left) > _MOST_PROBES else [assumed]
        others = (
            other
            for other in candidates(probes[0], [*(claim.condition for claim in wanted), *conditions])
            if not assumed.holds(other) and 1 not in other.values() and elements(signature, other) <= most
        )
        allowed = (other for other in others if all(guard.holds(other) for guard in signature.guards))
        nearest = list(allowed if wanted is left else itertools.islice(allowed, 3))
        if wanted is left:
            nearest = nearest[:: len(nearest) // _MOST_COMPARED + 1]
            nearest.sort(key=lambda other: len(_coincidences(sizes, [*probes, other])))
        if any(_add_probe(program, other) for other in nearest[:3]):
            probes = list(program.signature.probes)
    found = (*signature.guards, *(g for g in _coincidences(sizes, probes) if g.condition not in conditions))
    program.signature = dataclasses.replace(program.signature, guards=found)


def _add_probe(program: Program, sizes: Sizes) -> bool:
    """Unless the graph has no types there."""
    signature = program.signature
    probes = (*signature.probes, signature.complete(sizes))
    program.signature = dataclasses.replace(signature, probes=probes)
    try:
        infer_types(program)
    except Exception:
        program.signature = signature
        return False
    return True


def _coincidences(sizes: Sequence[Formula], probes: Sequence[Mapping[str, int]]) -> list[Guard]:
    """What the types would claim, and tracing did not."""
    firsts: dict[tuple[int, ...], Formula] = {}
    claims = []
    for size in sizes:
        values = tuple(int(guards.evaluate(size, probe)) for probe in probes)
        other = values[0] if len(set(values)) == 1 else firsts.setdefault(values, size)
        if other is not size:
            claims.append(Guard(("==", size, other)))
    return claims
