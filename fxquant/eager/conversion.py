"""Calibrating and freezing the layers of a model in eager mode."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fxquant.analysis import ggml
from fxquant.calibration.observing import needs_data
from fxquant.calibration.storage import Batches
from fxquant.config.algorithms import AlgoConfig, RangeSearchConfig
from fxquant.config.model import Config
from fxquant.eager import fusion, lockstep, rules
from fxquant.eager.installation import install
from fxquant.eager.layers import EagerLayer, by_site
from fxquant.errors import ConfigError
from fxquant.ir.layers import FUSED_WITH, decode_weights, layer_nodes
from fxquant.ir.observer import ActivationObserver, watchers
from fxquant.ir.program import Carried, Event, Program
from fxquant.ir.runner import AfterPass
from fxquant.models import as_module, hugging_face
from fxquant.models.float_model import evaluating
from fxquant.recipes import best
from fxquant.runs.progress import progress
from fxquant.workflow.prepared import Prepared, no_data_error


class Recording(Protocol):
    """A float model, and the batches that it was called with."""

    model: nn.Module
    quantization_config: Config
    layers: list[EagerLayer]
    batches: Batches
    cache_specs: Any
    carried: Carried

    def replay(self, index: int) -> None: ...


class _Stage(nn.Module):
    """A layer during calibration: in float, with `handle` deciding what happens to each input."""

    def __init__(self, layer: EagerLayer) -> None:
        super().__init__()
        self.program, self.device = layer.annotated, layer.annotated.device
        self.handle: Callable[[Tensor], Tensor] = layer.in_float.forward

    def forward(self, x: Tensor) -> Tensor:
        return self.handle(x)


class Conversion:
    def __init__(
        self, source: Recording, device: torch.device, after_pass: AfterPass | None, cache: Any
    ) -> None:
        self.source, self.device, self.after_pass, self.cache = source, device, after_pass, cache
        if source.quantization_config.target == "gguf" and (
            reason := ggml.carried_objection(source.carried.extras)
        ):
            raise ConfigError(f"{reason}. Choose a checkpoint format, or save the model without them.")
        self.has_data = len(source.batches) > 0
        if hugging_face.is_pretrained_model(source.model):
            fusion.fuse(source.model, source.layers, self._short_runs())
        self.prepared = {layer: layer.prepared(self._algorithms(layer)) for layer in source.layers}
        self.frozen: dict[EagerLayer, Program] = {}
        self.tokens = dict.fromkeys(source.layers, 0)
        self.siblings: dict[str, list[EagerLayer]] = {}
        for layer in source.layers:
            self.siblings.setdefault(_siblings_key(layer), []).append(layer)

    def _short_runs(self) -> Iterator[Callable[[], Any]]:
        if self.has_data:
            yield functools.partial(self.source.replay, 0)
        elif (example := hugging_face.default_example(self.source.model)) is not None:
            yield functools.partial(self.source.model, **example)

    def _algorithms(self, layer: EagerLayer) -> list[AlgoConfig]:
        config, site = self.source.quantization_config, layer.site
        algorithms = config.algorithms
        if config.algo_config == "auto":
            chosen = best.best_algorithms(layer.annotated, config, has_data=self.has_data)
            algorithms = [algorithm for algorithm in chosen if not best.is_rewrite(algorithm)]
        if (
            site.layer.kind == "embedding"
            or not site.sees_inputs
            or site.layer.role
            or len(site.origin.names) > 1
        ):
            return [a for a in algorithms if isinstance(a, RangeSearchConfig)]  # a tied weight must stay tied
        return [own for a in algorithms if (own := rules.layer_algorithm(a, layer.matrix.layer.name))]

    def run(self) -> dict[EagerLayer, Program]:
        source = self.source
        if not self.has_data and any(spec and not spec.is_dynamic for spec in source.cache_specs or ()):
            raise no_data_error("The KV cache's range is static")
        stages = {layer: _Stage(layer) for layer in source.layers}
        undo = install(
            source.model,
            by_site({layer: layer.module(stage) for layer, stage in stages.items()}),
            self.cache,
        )
        try:
            with evaluating(source.model):
                if any(prepared.pipeline.replays_data for prepared in self.prepared.values()):
                    self._solve_in_lockstep(stages)
                else:
                    self._observe(stages)
        finally:
            undo()
        for layer in source.layers:
            if layer not in self.frozen:
                self._freeze(layer)
        for layers in self.siblings.values():
            counts = [self.tokens[layer] for layer in layers]
            if len(set(counts)) > 1:
                name = layers[0].matrix.layer.name
                self.frozen[layers[0]].events.append(
                    Event("calibrate", "note", name, f"tokens per expert: {counts}")
                )
        if self.cache is not None:
            self.cache.is_frozen = True
        self._restore_ties()
        return {layer: self.frozen[layer] for layer in source.layers}

    def _learn(self, layer: EagerLayer, x: Tensor, batch: int) -> None:
        prepared = self.prepared[layer]
        prepared.calls = self.source.batches.number(batch)
        prepared.learn((x,), {}, self.device)
        self.tokens[layer] += x.numel() // x.shape[-1]

    def _observe(self, stages: dict[EagerLayer, _Stage]) -> None:
        def watch(layer: EagerLayer, batch: int, x: Tensor) -> Tensor:
            self._learn(layer, x, batch)
            return layer.in_float(x)

        for batch in progress(range(len(self.source.batches)), "Calibrating"):
            for layer, stage in stages.items():
                stage.handle = functools.partial(watch, layer, batch)
            self.source.replay(batch)

    def _solve_in_lockstep(self, stages: dict[EagerLayer, _Stage]) -> None:
        """Each batch runs twice over: through the layers solved so far, and through the float ones."""
        for layer, stage in stages.items():
            stage.handle = lambda x, layer=layer: lockstep.pause((layer, x))(x)  # type: ignore[misc]
        order = {layer: index for index, layer in enumerate(stages)}
        batches = range(len(self.source.batches))
        quantized, floats = (
            [lockstep.Coroutine(functools.partial(self.source.replay, b)) for b in batches] for _ in range(2)
        )
        try:
            for call in (*quantized, *floats):
                call.resume()
            for _ in progress(
                iter(lambda: any(call.waiting for call in quantized), False), "Solving layers", len(order)
            ):
                layer = min(
                    (call.waiting[0] for call in (*quantized, *floats) if call.waiting), key=order.__getitem__
                )
                here = [b for b in batches if quantized[b].waiting and quantized[b].waiting[0] is layer]
                if here and layer not in self.frozen:
                    for batch in here:
                        self._learn(layer, quantized[batch].waiting[1], batch)
                    self._freeze(
                        layer, [[_float_twin(quantized[b].waiting, floats[b].waiting)] for b in here]
                    )
                run = _decoded(self.frozen[layer]) if here else None
                for call, reply in [
                    *((quantized[b], run) for b in here),
                    *((call, layer.in_float) for call in floats),
                ]:
                    if call.waiting and call.waiting[0] is layer:
                        call.resume(reply)
        finally:
            for call in (*quantized, *floats):
                call.abandon()

    def _freeze(self, layer: EagerLayer, float_inputs: list[list[Tensor]] | None = None) -> None:
        prepared, name = self.prepared[layer], layer.matrix.layer.name
        events = []
        if (
            self.has_data
            and not self.tokens[layer]
            and layer.site.sees_inputs
            and (prepared.pipeline.replays_data or needs_data(prepared.program))
        ):
            prepared = layer.prepared([])
            detail = "no calibration token reached it, so it was rounded to nearest"
            events.append(Event("calibrate", "fallback", name, detail + self._borrow_ranges(layer, prepared)))
        program = prepared.finish(self.device, self.after_pass, float_inputs, announces=False)
        program.events += events
        program.metadata.fused_set = layer.fused_set
        FUSED_WITH.pop(next(layer_nodes(program)))  # it would keep float weights alive
        self.frozen[layer] = program
        prepared.batches = Batches()

    def _borrow_ranges(self, layer: EagerLayer, prepared: Prepared) -> str:
        """Gives an unreached layer's static observers the ranges of a sibling's, or makes them dynamic."""
        siblings = sorted(self.siblings[_siblings_key(layer)], key=self.tokens.__getitem__, reverse=True)
        donors = [
            self.prepared[other]
            for other in siblings
            if self.tokens[other]
            and other.config == layer.config
            and not self.prepared[other].pipeline.replays_data
        ]
        own = _static_observers(prepared.program)
        if own and donors:
            prepared.program.modules.update(copy.deepcopy(donors[0].program.modules))
            for theirs, ours in zip(_static_observers(prepared.program), own, strict=True):
                theirs.subject = ours.subject
            return " and takes the activation ranges of its busiest sibling"
        for observer in own:
            observer.make_dynamic()
        return " and its activations are quantized dynamically" if own else ""

    def _restore_ties(self) -> None:
        first: dict[tuple[object, ...], Program] = {}
        for layer, program in self.frozen.items():
            other = first.setdefault((layer.site.origin.names, layer.index), program)
            for name, weight in program.weights.items():
                twin = other.weights.get(name)
                if (
                    twin is not None
                    and twin.dtype is weight.dtype
                    and torch.equal(twin, weight)
                    and "weight" in name
                ):
                    program.weights[name] = twin


def _static_observers(program: Program) -> list[ActivationObserver]:
    return [w for w in watchers(program) if isinstance(w, ActivationObserver) and w.needs_data]


def _siblings_key(layer: EagerLayer) -> str:
    """Equal for the experts of one layer, whose names differ only in their last number."""
    return re.sub(r"\d+(?=\D*$)", "#", layer.matrix.layer.name) + str(layer.matrix.shape)


def _float_twin(quantized: tuple[EagerLayer, Tensor], floating: tuple[EagerLayer, Tensor] | None) -> Tensor:
    """The float model's input to this layer, unless routing sent it other tokens."""
    layer, x = quantized
    if (
        floating is None
        or floating[0] is not layer
        or floating[1].shape != x.shape
        or not x.is_floating_point()
    ):
        return x
    distances = (floating[1] - x).float().norm(dim=-1) / x.float().norm(dim=-1).clamp(min=1e-30)
    return x if x.dim() == 2 and bool((distances > 0.9).any()) else floating[1]


def _decoded(program: Program) -> nn.Module:
    """The frozen layer with its weight decoded once, for the many batches that now pass through it."""
    return as_module(decode_weights(program.copy()))
