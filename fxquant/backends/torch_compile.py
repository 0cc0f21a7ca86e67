"""Runs the graphs that Dynamo hands to a backend as lowered programs.

Dynamo passes weights as inputs, and calls a backend only once for all the instances of a class and all the
values of their weights. So programs are made at call time, and looked up by the weights of each call.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.backends.dynamo_graph import DynamoGraph, Traced
from fxquant.ir.program import Program

# Turns a float or frozen program into a lowered one; None leaves the graph to PyTorch.
Compiler = Callable[[Program], Program | None]

_MOST_VARIANTS = 16


def _state(weight: Tensor) -> tuple[int, int]:
    return 0 if weight.is_inference() else weight._version, weight.data_ptr()


@dataclass(eq=False)
class _Variant:
    traced: Traced
    run: Callable[..., Sequence[Any]] | None
    states: list[tuple[int, int]]
    held: list[Any]  # weak references to the weights, and their storages, whose addresses must not be reused


class CompiledGraph:
    def __init__(self, module: fx.GraphModule, compiler: Compiler) -> None:
        self.graph = DynamoGraph(module)
        self.compiler = compiler
        self._variants: dict[tuple[int, ...], list[_Variant]] = {}
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        variant = self._variant(arguments) if self.graph.weights else None
        if variant is None or variant.run is None:
            return self.graph.module(*arguments)
        with torch.no_grad():
            return variant.traced.call(variant.run, arguments)

    def _variant(self, arguments: Sequence[Any]) -> _Variant:
        weights = [arguments[place] for place in self.graph.weights]
        key = tuple(map(id, weights))
        with self._lock:
            variants = self._variants.setdefault(key, [])
            for variant in list(variants):
                if variant.states != [_state(arguments[place]) for place in variant.traced.constants]:
                    variants.remove(variant)
                elif variant.traced.fits(arguments):
                    return variant
            program, traced = self.graph.trace(arguments)
            lowered = self.compiler(program)
            constants = [arguments[place] for place in traced.constants]
            # An id can be reused once its tensor is gone, and the packed weights should go with the model.
            watchers = [weakref.ref(weight, lambda _: self._variants.pop(key, None)) for weight in weights]
            run = None if lowered is None else lowered.to_graph_module().forward
            held = [*watchers, *(weight.untyped_storage() for weight in constants)]
            variants.append(_Variant(traced, run, list(map(_state, constants)), held))
            del variants[:-_MOST_VARIANTS]
            return variants[-1]
