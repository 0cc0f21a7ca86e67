"""Streaming one batch through a graph's observers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from fxquant.ir.interpreter import Interpreter
from fxquant.ir.observer import ActivationObserver, Watcher, watchers
from fxquant.ir.program import Program
from fxquant.runs import memory


def needs_data(program: Program) -> list[ActivationObserver]:
    """The observers that have no range, and cannot do without. Data that reached any need not reach every branch."""
    static = [w for w in watchers(program) if isinstance(w, ActivationObserver) and w.needs_data]
    has_data = any(w.count for w in static)
    return [w for w in static if not w.count and not (has_data and w.is_unreached)]


def wants_data(program: Program) -> bool:
    return any(w.wants_data for w in watchers(program) if isinstance(w, ActivationObserver))


def rewinding(active: Iterable[Watcher]) -> Callable[[], None]:
    """A function that makes them forget all that they see from now on."""
    states = [(watcher, copy.deepcopy(vars(watcher))) for watcher in active]

    def rewind() -> None:
        for watcher, state in states:
            vars(watcher).update(copy.deepcopy(state))

    return rewind


def observe(program: Program, inputs: Sequence[Tensor], device: torch.device) -> bool:
    """Runs as much of the graph as the observers depend on. False if the GPU ran out, and none has seen the batch."""
    places = program.graph.find_nodes(op="call_module")
    active: list[Watcher] = watchers(program)
    rewind = rewinding(active) if memory.is_gpu(device) else None
    try:
        for watcher in active:
            watcher.is_on = True
        with torch.no_grad():
            Interpreter(program, device).run(inputs, [], through=places)
        return True
    except RuntimeError as error:
        if rewind is None or not memory.is_out_of_memory(error):
            raise
    finally:
        for watcher in active:
            watcher.is_on = False
    rewind()
    return False
