"""Runs the graphs that Dynamo hands to a backend as lowered programs.

Dynamo passes weights as inputs, and calls a backend only once for all the instances of a class and all the
values of their weights. So programs are made at call time, and looked up by the weights of each call.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, fx, nn

from fxquant.compat import torch_api
from fxquant.frontends.dynamo.graph import Argument, DynamoGraph, Traced, tensors_at
from fxquant.frontends.dynamo.layer_paths import Callers
from fxquant.frontends.dynamo.weight_watch import WeightWatch
from fxquant.frontends.torch import tracing
from fxquant.ir.placement import inputs_on
from fxquant.ir.program import Program

# Lowers a float or frozen program, given the model that it is a piece of. None leaves the graph to PyTorch.
Compiler = Callable[[Program, nn.Module | None], Program | None]

_MOST_VARIANTS = 16


@dataclass(eq=False)
class _Variant:
    traced: Traced
    run: Callable[..., Sequence[object]] | None
    watch: WeightWatch | None  # None where PyTorch runs the graph
    watchers: list[weakref.ref[Tensor]]  # to the weights


class CompiledGraph:
    def __init__(self, module: fx.GraphModule, compiler: Compiler) -> None:
        self.graph = DynamoGraph(module)
        self.compiler = compiler
        self._variants: dict[tuple[int, ...], list[_Variant]] = {}

    def __call__(self, *arguments: Argument) -> Sequence[object]:
        if not self.graph.weights:
            return self.graph.module(*arguments)
        key = tuple(id(arguments[place]) for place in self.graph.weights)
        with tracing.autocast(dict.fromkeys(self.graph.autocast)):  # a program's casts are explicit
            if (found := self._find(key, arguments)) is None:
                with torch_api.tracing_lock():
                    found = self._find(key, arguments) or self._build(key, arguments)
            variant, sizes = found
            if variant.run is not None:
                return variant.traced.call(variant.run, arguments, sizes)
        return self.graph.module(*arguments)

    def _find(
        self, key: tuple[int, ...], arguments: Sequence[Argument]
    ) -> tuple[_Variant, dict[str, int]] | None:
        for variant in self._variants.get(key, ()):
            if variant.watch is None:
                return variant, {}
            if (sizes := variant.traced.fit(arguments)) is not None:
                if not variant.watch.has_changed(tensors_at(arguments, variant.traced.constants)):
                    return variant, sizes
                self._variants.pop(key, None)
                break
        return None

    def _build(self, key: tuple[int, ...], arguments: Sequence[Argument]) -> tuple[_Variant, dict[str, int]]:
        weights = tensors_at(arguments, self.graph.weights)
        callers = Callers(weights)
        program, traced = self.graph.trace(arguments, callers)
        lowered_on = program.device
        lowered = self.compiler(program, callers.model)
        # An id can be reused once its tensor is gone, and the packed weights should go with the model.
        watchers = [weakref.ref(weight, lambda _: self._variants.pop(key, None)) for weight in weights]
        variant = _Variant(traced, None, None, watchers)
        if lowered is not None:
            variant.run = lowered.to_graph_module().forward
            if self.graph.devices - {lowered_on}:
                variant.run = functools.partial(self._run_across_devices, variant.run, lowered_on)
            variant.watch = WeightWatch(tensors_at(arguments, traced.constants))
        self._variants[key] = [*self._variants.get(key, ()), variant][-_MOST_VARIANTS:]
        return variant, traced.signature.probes[0]

    def _run_across_devices(
        self, run: Callable[..., Sequence[object]], device: torch.device, *inputs: Tensor
    ) -> list[object]:
        """A program has one device, and the code around it expects each result where the model left it."""
        outputs = list(run(*inputs_on(inputs, device)))
        for index, place in self.graph.result_devices.items():
            outputs[index] = cast(Tensor, outputs[index]).to(place)
        return outputs
