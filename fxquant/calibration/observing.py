"""Streaming one batch through a graph's observers."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fxquant.ir.interpreter import Interpreter
from fxquant.ir.observer import ActivationObserver, Watcher, watchers
from fxquant.ir.program import Program


def needs_data(program: Program) -> list[ActivationObserver]:
    """The observers that have no range, and cannot do without."""
    return [
        w for w in watchers(program) if isinstance(w, ActivationObserver) and w.needs_data and not w.count
    ]


def wants_data(program: Program) -> bool:
    return any(w.wants_data for w in watchers(program) if isinstance(w, ActivationObserver))


def observe(program: Program, inputs: Sequence[Tensor], device: torch.device) -> None:
    """Runs as much of the graph as the observers depend on."""
    places = program.graph.find_nodes(op="call_module")
    active: list[Watcher] = watchers(program)
    try:
        for watcher in active:
            watcher.is_on = True
        with torch.no_grad():
            Interpreter(program, device).run(inputs, [], through=places)
    finally:
        for watcher in active:
            watcher.is_on = False
