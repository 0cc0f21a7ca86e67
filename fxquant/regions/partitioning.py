"""Finds the regions from the top down: a module that traces is one, and otherwise its children are tried."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import nn

from fxquant.eager.layers import layer_program
from fxquant.errors import CaptureError
from fxquant.frontends.torch import blame, carrying, parts
from fxquant.frontends.torch.recorded import Call
from fxquant.ir.annotations import MODULE, is_inside, module_of
from fxquant.ir.originals import Originals
from fxquant.ir.program import Carried, Program
from fxquant.models.float_model import tensor_names
from fxquant.regions.module import paths_inside
from fxquant.regions.reusing import Tracer
from fxquant.regions.watching import Observations, has_forward, has_matrix
from fxquant.runs.progress import progress
from fxquant.workflow.survey import OPERATORS, Survey, WeightSite


class Refusal(NamedTuple):
    """Why a module stays Python."""

    reason: str  # with the line that is to blame, and no local path
    is_untraceable: bool = False  # its code is to blame

    @staticmethod
    def of(error: CaptureError, module: nn.Module) -> Refusal:
        cause = blame.short_cause(error)
        reason = cause if ", line " in cause else f"{cause}, in {blame.defining_place(module)}"
        return Refusal(reason, not isinstance(error, parts.CallsDifferError))


class Partition(NamedTuple):
    """By the modules' paths. The programs are in the order of their calls, and name layers as the model does."""

    programs: dict[str, Program]
    refusals: dict[str, Refusal]


class Partitioner:
    def __init__(self, seen: Observations, found: Survey, untraced: Sequence[str]) -> None:
        """The modules at the paths `untraced` stay as they are, with all that is in them."""
        self.untraced, self.towers = untraced, found.table.metadata.towers
        self.model, self.seen, self.tracer = seen.model, seen, Tracer(seen.model)
        self.lone = {site.owner: site for site in found.sites if self._is_lone_layer(site)}
        self.outcomes: dict[nn.Module, Program | Refusal] = {}

    def partition(self, avoided: Mapping[nn.Module, str]) -> Partition:
        """No region is one of the `avoided` modules, each of which comes with its reason."""
        found, inside = Partition({}, {}), set[str]()
        modules = list(self.model.named_modules(remove_duplicate=False))[1:]
        modules = [(path, m) for path, m in modules if has_matrix(m) and self._may_be_region(path)]
        firsts: dict[nn.Module, str] = {}
        for path, module in progress(modules, "Tracing regions"):
            if path in inside or not has_forward(module):
                continue
            first = firsts.setdefault(module, path)
            if module in avoided:
                found.refusals[first] = Refusal(avoided[module])
            elif isinstance(outcome := self._outcome(first, module), Refusal):
                found.refusals[first] = outcome
            else:
                found.programs[first] = outcome.copy()
                inside |= paths_inside(outcome, first, path)
        order = sorted(found.programs, key=lambda path: self.seen.turn(self.model.get_submodule(path)))
        return found._replace(programs={path: found.programs[path] for path in order})

    def _may_be_region(self, path: str) -> bool:
        """What holds a tower is called with pictures and without."""
        return not (is_inside(path, self.untraced) or any(t.startswith(f"{path}.") for t in self.towers))

    def _outcome(self, path: str, module: nn.Module) -> Program | Refusal:
        if module not in self.outcomes:
            if site := self.lone.get(
                module
            ):  # it needs no example, so also those that no call reached are taken
                self.outcomes[module] = layer_program(site, site.entry.layer, site.weight)
            elif objection := self._objection(module):
                self.outcomes[module] = Refusal(objection)
            else:
                self.outcomes[module] = self._traced(path, module)
        return self.outcomes[module]

    def _is_lone_layer(self, site: WeightSite) -> bool:
        """Whether it is a torch.nn layer whose every call is its operator on one tensor."""
        owner = site.owner
        if not site.replaces_owner or type(owner) not in OPERATORS or owner in self.seen.under_autocast:
            return False
        return all(
            len(args) + len(kwargs) == 1 for args, kwargs, _ in map(Call.fresh, self.seen.calls[owner])
        )

    def _objection(self, module: nn.Module) -> str | None:
        if not self.seen.calls[module]:
            unseen = f"the example does not call it with tensors, in {blame.defining_place(module)}"
            return self.seen.objection(module) or unseen
        return self.seen.objection(module)

    def _traced(self, path: str, module: nn.Module) -> Program | Refusal:
        """A module inside it that only outside code calls, such as a decoder's table of tokens, is left out of it."""
        try:
            program = self.tracer.trace(
                module, self.seen.calls[module], is_costly=is_inside(path, self.towers)
            )
        except CaptureError as error:
            return Refusal.of(error, module)
        read = {name for origin in program.origins.values() for name in origin.names}
        names, unread = tensor_names(module), carrying.unread_tensors(module, program)
        for guest, place in self.seen.guests[module].items():
            own = {name for x in (*guest.parameters(), *guest.buffers()) for name in names[id(x)]}
            if own & read:
                return Refusal(f"outside code also calls its {type(guest).__name__}, at {place}")
            unread = {name: x for name, x in unread.items() if name not in own}
            inner = set(guest.modules())
            program.module_classes = {
                name: classes
                for name, classes in program.module_classes.items()
                if module.get_submodule(name) not in inner
            }
        program.carried = Carried({name: x.detach() for name, x in unread.items()})
        program.originals = Originals.of(module, read).renamed(path)
        return _named_in_model(program, path)


def _named_in_model(program: Program, path: str) -> Program:
    def full(name: str) -> str:
        return f"{path}.{name}" if name else path

    for node in program.graph.nodes:
        if node.op.startswith("call_"):
            MODULE.set(node, full(module_of(node)))
    program.origins = {
        key: dataclasses.replace(origin, names=tuple(map(full, origin.names)))
        for key, origin in program.origins.items()
    }
    program.module_classes = {full(name): classes for name, classes in program.module_classes.items()}
    program.carried = Carried({full(name): tensor for name, tensor in program.carried.weights.items()})
    return program
