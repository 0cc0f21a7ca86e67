"""Calibrating and freezing the layers of a model in eager mode."""

from __future__ import annotations

import contextlib
import copy
import functools
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fxquant.calibration.observing import needs_data
from fxquant.calibration.storage import Batches
from fxquant.eager import lockstep
from fxquant.eager.installation import computing
from fxquant.eager.layers import EagerLayer
from fxquant.ir.layers import decode_weights
from fxquant.ir.observer import ActivationObserver, watchers
from fxquant.ir.program import Event, Program
from fxquant.ir.runner import AfterPass
from fxquant.models import as_module
from fxquant.models.float_model import evaluating
from fxquant.runs.progress import progress
from fxquant.workflow.parts import are_same_samples, restore_ties
from fxquant.workflow.prepared import Prepared
from fxquant.workflow.recording import Compute, Recording

if TYPE_CHECKING:
    from fxquant.eager.cache import CacheCodec


class Conversion:
    def __init__(
        self,
        data: Recording,
        layers: Sequence[EagerLayer],
        cache: CacheCodec | None,
        device: torch.device,
        after_pass: AfterPass | None,
    ) -> None:
        self.data, self.layers, self.cache = data, layers, cache
        self.device, self.after_pass = device, after_pass
        self.has_data = len(data.batches) > 0
        self.prepared = {layer: layer.prepared(layer.algorithms(has_data=self.has_data)) for layer in layers}
        self.batch = 0  # the one that is being observed
        self.frozen: dict[EagerLayer, Program] = {}
        self.tokens = dict.fromkeys(layers, 0)
        self.siblings: dict[str, list[EagerLayer]] = {}
        for layer in layers:
            self.siblings.setdefault(_siblings_key(layer), []).append(layer)

    def run(self) -> dict[EagerLayer, Program]:
        if any(prepared.pipeline.replays_data for prepared in self.prepared.values()):
            with self._computing(lambda layer, inputs: [lockstep.pause(layer, *inputs)]):
                self._solve_in_lockstep()
        else:
            with self._computing(self._observed):
                for batch in progress(range(len(self.data.batches)), "Calibrating"):
                    self.batch = batch
                    self.data.replay(batch)
        for layer in self.layers:
            if layer not in self.frozen:
                self._freeze(layer)
        for layers in self.siblings.values():
            counts = [self.tokens[layer] for layer in layers]
            if len(set(counts)) > 1:
                note = Event("calibrate", "note", layers[0].entry.name, f"tokens per expert: {counts}")
                self.frozen[layers[0]].events.append(note)
        if self.cache is not None:
            self.cache.is_frozen = True
        tied = {layer.entry.name for layer in self.layers if layer.entry.is_tied}
        restore_ties(self.frozen.values(), tied)
        return {layer: self.frozen[layer] for layer in self.layers}

    @contextlib.contextmanager
    def _computing(self, compute: Compute[EagerLayer]) -> Iterator[None]:
        model, floats = self.data.model, {layer: layer.in_float for layer in self.layers}
        with computing(model, floats, self.cache, compute), evaluating(model):
            yield

    def _learn(self, layer: EagerLayer, x: Tensor, batch: int) -> None:
        prepared = self.prepared[layer]
        prepared.calls = self.data.batches.number(batch)
        prepared.learn((x,), {}, self.device)
        self.tokens[layer] += x.numel() // x.shape[-1]

    def _observed(self, layer: EagerLayer, inputs: list[Tensor]) -> list[Tensor]:
        self._learn(layer, inputs[0], self.batch)
        return [layer.in_float(*inputs)]

    def _solve_in_lockstep(self) -> None:
        """Each batch runs twice over: through the layers solved so far, and through the float ones."""
        order = {layer: index for index, layer in enumerate(self.layers)}
        replays = [functools.partial(self.data.replay, batch) for batch in range(len(self.data.batches))]
        quantized, floats = ([lockstep.Coroutine[EagerLayer](replay) for replay in replays] for _ in range(2))
        calls = [*quantized, *floats]
        try:
            for call in calls:
                call.resume()
            rounds = iter(lambda: any(call.waiting for call in quantized), False)
            for _ in progress(rounds, "Solving layers", len(order)):
                layer = min((call.waiting[0] for call in calls if call.waiting), key=order.__getitem__)
                inputs = {b: x for b, call in enumerate(quantized) if (x := call.input_at(layer)) is not None}
                if inputs and layer not in self.frozen:
                    for batch, x in inputs.items():
                        self._learn(layer, x, batch)
                    self._freeze(
                        layer, [[_float_input(x, floats[b].input_at(layer))] for b, x in inputs.items()]
                    )
                if inputs:
                    # Its weight is decoded once, for the many batches that now pass through it.
                    decoded = as_module(decode_weights(self.frozen[layer].copy()))
                    for batch in inputs:
                        quantized[batch].resume(decoded)
                for call in floats:
                    if call.input_at(layer) is not None:
                        call.resume(layer.in_float)
        finally:
            for call in calls:
                call.abandon()

    def _freeze(self, layer: EagerLayer, float_inputs: list[list[Tensor]] | None = None) -> None:
        prepared, name = self.prepared[layer], layer.entry.name
        events = []
        if (
            self.has_data
            and not self.tokens[layer]
            and layer.site.sees_inputs
            and (prepared.pipeline.replays_data or needs_data(prepared.program))
        ):
            prepared = layer.prepared()
            detail = "no calibration token reached it, so it was rounded to nearest"
            events.append(Event("calibrate", "fallback", name, detail + self._borrow_ranges(layer, prepared)))
        program = prepared.finish(self.device, self.after_pass, float_inputs, announces=False)
        program.events += events
        self.frozen[layer] = program
        prepared.batches = Batches()

    def _borrow_ranges(self, layer: EagerLayer, prepared: Prepared) -> str:
        """Gives an unreached layer's static observers the ranges of a sibling's, or makes them dynamic."""
        siblings = sorted(self.siblings[_siblings_key(layer)], key=self.tokens.__getitem__, reverse=True)
        donors = [
            self.prepared[other]
            for other in siblings
            if self.tokens[other]
            and other.entry.plan == layer.entry.plan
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


def _static_observers(program: Program) -> list[ActivationObserver]:
    return [w for w in watchers(program) if isinstance(w, ActivationObserver) and w.needs_data]


def _siblings_key(layer: EagerLayer) -> str:
    """Equal for the experts of one layer, whose names differ only in their last number."""
    return re.sub(r"\d+(?=\D*$)", "#", layer.entry.name) + str(layer.matrix.shape)


def _float_input(x: Tensor, floating: Tensor | None) -> Tensor:
    """The float model's input to the layer that `x` has reached, unless routing sent it other tokens."""
    return floating if floating is not None and x.is_floating_point() and are_same_samples(x, floating) else x
