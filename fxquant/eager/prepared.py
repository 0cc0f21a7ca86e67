"""prepare, convert and lower in eager mode."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import nn

from fxquant import libraries
from fxquant.backends.files import side_files
from fxquant.config.model import Config
from fxquant.eager.conversion import Conversion
from fxquant.eager.installation import STATE, EagerState, SwappedWeight, by_site, computing, install, state_of
from fxquant.eager.layers import eager_layers, settle_eagerly
from fxquant.errors import InputError
from fxquant.frontends.torch import carrying
from fxquant.hosts.layers import QuantizedLayer
from fxquant.ir import losses
from fxquant.ir.metadata import Metadata
from fxquant.ir.program import Carried, Event
from fxquant.ir.runner import AfterPass, announce
from fxquant.models import as_module
from fxquant.models.module import ProgramModule
from fxquant.recipes import choice
from fxquant.workflow.prepared import no_data_error
from fxquant.workflow.recording import Recording
from fxquant.workflow.survey import WeightSite, survey

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from fxquant.eager.cache import CacheCodec


class EagerPrepared(Recording):
    """The model is changed only when `convert` succeeds."""

    def __init__(self, model: nn.Module, config: Config, example: object) -> None:
        if not isinstance(model, nn.Module) or state_of(model):
            raise InputError(
                "Eager mode takes a float nn.Module; this one is something else, or quantized already."
            )
        super().__init__(model, config)
        self.undo: Callable[[], None] | None = None
        self.example = libraries.example_for(model, example)
        self.survey = survey(model, self.example)
        self.table, self.events = self.survey.table, list[Event]()
        self.table.carried = carrying.from_files(model, self.events)
        settle_eagerly(self.survey, config)
        self.events += self.table.events
        self.layers = eager_layers(self.survey, config)
        announce(self.events)

    @property
    def _has_static_cache(self) -> bool:
        return any(cache.quantizer and not cache.quantizer.is_dynamic for cache in self.table.caches)

    @property
    def uses_data(self) -> bool:
        return self._has_static_cache or any(
            choice.uses_data(layer.annotated, self.quantization_config) or layer.prepared().uses_data
            for layer in self.layers
        )

    @property
    def needs_data(self) -> bool:
        return self._has_static_cache or any(layer.prepared().needs_data for layer in self.layers)

    def source_tokenizer(self) -> PreTrainedTokenizerBase | None:
        return side_files.tokenizer_of(self.table.empty_program(), None)

    @property
    def carried(self) -> Carried:
        return self.table.carried

    def carry(self, carried: Carried) -> None:
        self.table.carried = carried

    def restore(self) -> None:
        if self.undo is not None:
            self.undo()
            self.undo = None

    def __getstate__(self) -> dict[str, object]:
        if state_of(self.model):
            raise InputError(
                "This model has been converted in place. Copy or pickle what fq.convert returned."
            )
        return super().__getstate__()

    def convert(self, device: torch.device, after_pass: AfterPass | None) -> nn.Module:
        self.restore()
        if self._has_static_cache and not len(self.batches):
            raise no_data_error("The KV cache's range is static")
        is_checked = len(self.batches) > 0 and self.uses_data
        self.limits, notes = self.stray_limits() if is_checked else ({}, self.notes)
        cache = self._cache()
        frozen = Conversion(self, self.layers, cache, device, after_pass).run()
        runs = {layer: as_module(program).hide_parameters() for layer, program in frozen.items()}
        measured = losses.pooled(program.metadata.losses for program in frozen.values())
        if is_checked:
            plain = {layer: layer.prepared() for layer in self.layers}
            measured |= self.accept(plain, frozen, functools.partial(computing, self.model, runs, cache))
        events = [event for program in frozen.values() for event in program.events]
        for program in frozen.values():
            program.events = []  # the model's state keeps them
        announce(events)
        sites = by_site({layer: layer.module(run) for layer, run in runs.items()})
        state = self._state(sites, [*self.events, *notes, *events], cache)
        state.metadata.losses = measured
        self.undo = install(self.model, sites, cache)
        vars(self.model)[STATE] = state
        return self.model.eval()

    def _cache(self) -> CacheCodec | None:
        if not self.table.quantizes_cache:
            return None
        from fxquant.eager.cache import CacheCodec

        return CacheCodec(self.survey.caches)

    def _state(
        self, sites: dict[WeightSite, list[QuantizedLayer]], events: list[Event], cache: CacheCodec | None
    ) -> EagerState:
        table = self.table
        return EagerState(
            layers=[SwappedWeight(site.entry.name, site.origin, layers) for site, layers in sites.items()],
            float_layers={
                site.entry.layer: site.origin
                for site in self.survey.sites
                if site not in sites and site.entry.layer.kind in ("linear", "experts")
            },
            fused_with=table.fused_with(),
            metadata=libraries.describe(self.model, Metadata(self.quantization_config.to_dict())),
            module_classes=table.module_classes,
            carried=table.carried,
            events=events,
            cache=cache,
            example=self.example,
        )


def lower_eager(
    model: nn.Module, state: EagerState, lower: Callable[[ProgramModule], ProgramModule]
) -> nn.Module:
    """A copy of the model, with each layer on kernels. It shares no weight, so neither changes with the other."""
    if state.is_lowered:
        raise InputError("This model is lowered already.")
    runs = {id(layer.run): lower(layer.run).hide_parameters() for layer in state.modules}
    lowered = copy.deepcopy(model, dict(runs))
    vars(lowered)[STATE].events += [event for run in runs.values() for event in run.program.events]
    return lowered
