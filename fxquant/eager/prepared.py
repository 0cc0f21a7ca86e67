"""prepare, calibrate, convert and lower in eager mode."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fxquant.backends import side_files
from fxquant.calibration import acceptance
from fxquant.calibration.storage import Batches
from fxquant.calibration.strays import Strays, clipped
from fxquant.compat.torch_api import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from fxquant.config.model import Config
from fxquant.eager import rules
from fxquant.eager.acceptance import accept
from fxquant.eager.conversion import Conversion
from fxquant.eager.discovery import UseWatcher, find_sites
from fxquant.eager.installation import STATE, EagerState, install, state_of
from fxquant.eager.layers import EagerLayer, by_site
from fxquant.eager.modules import hide_parameters
from fxquant.errors import ConfigError, DataError, InputError, first_line, warn
from fxquant.frontends.torch import carrying
from fxquant.ir.metadata import Metadata
from fxquant.ir.program import Event
from fxquant.ir.runner import AfterPass, announce
from fxquant.models import as_module, calls, hugging_face
from fxquant.models.calls import positional_names
from fxquant.models.float_model import evaluating, module_classes
from fxquant.models.module_calls import Arguments, unpadded_calls
from fxquant.recipes import best
from fxquant.runs.modes import plain_modes
from fxquant.workflow.learner import Calibrating
from fxquant.workflow.running import Run


class EagerPrepared(Calibrating):
    """Keeps the batches that it is called with. The model is changed only when `convert` succeeds."""

    def __init__(self, model: nn.Module, config: Config, example: Any) -> None:
        super().__init__()
        if not isinstance(model, nn.Module) or state_of(model):
            raise InputError(
                "Eager mode takes a float nn.Module; this one is something else, or quantized already."
            )
        self.model, self.quantization_config = model, config
        self.run = Run()
        self.forget()
        self.events: list[Event] = []
        self.undo: Callable[[], None] = lambda: None
        self.example = hugging_face.default_example(model) if example is None else example
        sites, others = find_sites(model, self._uses())
        self.events += [
            Event("eager", "skipped", name, "stays float: no layer is known to read it") for name in others
        ]
        settled = rules.layer_rules(model, config, sites, self.events)
        self.cache_specs = rules.cache_specs(model, config, sites)
        self.layers = [
            EagerLayer(site, i, rule, config)
            for site, rule in settled.items()
            for i in range(len(site.matrices))
        ]
        # A call reaches one expert's matrices before the next expert's.
        owners = list(dict.fromkeys(site.owner for site in sites))
        self.layers.sort(key=lambda layer: (owners.index(layer.site.owner), layer.index))
        for algorithm in config.algorithms:
            if not any(rules.layer_algorithm(algorithm, layer.matrix.layer.name) for layer in self.layers):
                raise ConfigError(
                    f"The inside_layer_modules of {algorithm.name} name no layer. Leave the hint out."
                )
            if best.is_rewrite(algorithm):
                detail = "with no graph nothing can be folded, so it runs before each layer at run time"
                self.events.append(Event("eager", "fallback", algorithm.name, detail))
        self.carried = carrying.from_files(model, self.events)
        announce(self.events)

    def forget(self) -> None:
        """Drops the batches."""
        self.batches, self.structures, self.calls = Batches(), list[Any](), 0
        self.strays, self.limits, self.notes = Strays(), dict[str, float](), list[Event]()
        self.probe = acceptance.Probe[int]()

    def __getattr__(self, name: str) -> Any:
        if name in ("config", "generation_config", "generate"):
            return getattr(self.model, name)
        return (
            hugging_face.device_of(self.model)
            if name in ("device", "compute_device")
            else super().__getattr__(name)
        )

    @property
    def uses_data(self) -> bool:
        """Whether calibration data would change the result."""
        config = self.quantization_config
        return any(spec and not spec.is_dynamic for spec in self.cache_specs or ()) or any(
            layer.prepared([]).uses_data or best.learns(layer.annotated, config) for layer in self.layers
        )

    @property
    def needs_data(self) -> bool:
        """Whether a range is static."""
        return any(spec and not spec.is_dynamic for spec in self.cache_specs or ()) or any(
            layer.prepared([]).needs_data for layer in self.layers
        )

    @property
    def language_model(self) -> Any:
        """What can write text, if the model is a causal one with values."""
        return self.model if hugging_face.is_causal_lm(self.model) and self.device.type != "meta" else None

    def source_tokenizer(self) -> Any:
        facts = hugging_face.describe(self.model, Metadata())
        stand_in = dataclasses.replace(self.layers[0].program, carried=self.carried, metadata=facts)
        return side_files.tokenizer_of(stand_in, None)

    def restore(self) -> None:
        """Puts back the float layers that an earlier `convert` replaced."""
        self.undo()
        self.undo = lambda: None

    def why_weights_are_fixed(self) -> str:
        return "each layer has been prepared with the weights that it has"

    def _apply(self, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        probes = [weight.new_zeros(1) for weight in self.model.parameters()]
        if any(change(probe) is not probe for probe in probes):
            raise InputError(
                "Its layers are prepared for this dtype and device. Change the model before fq.prepare."
            )
        return super()._apply(change, recurse)

    def __getstate__(self) -> dict[str, Any]:
        if state_of(self.model):
            raise InputError(
                "This model has been converted in place. Copy or pickle what fq.convert returned."
            )
        return {
            **super().__getstate__(),
            "undo": tuple,
        }  # there is nothing to undo, and a lambda cannot be pickled

    def _uses(self) -> dict[int, Any]:
        if self.example is None:
            return {}
        args, kwargs = tree_map_only(
            Tensor, lambda x: x.to(self.device, copy=True), calls.split_batch(self.example)
        )
        if hugging_face.is_pretrained_model(self.model):
            kwargs = hugging_face.without_labels(kwargs, self.model.config)
        try:
            with evaluating(self.model), UseWatcher() as watcher:
                self.model(*args, **kwargs)
        except Exception as error:
            raise DataError(
                f"The model itself fails on the example: {first_line(error)}. Check the batch."
            ) from error
        return watcher.uses

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.learn(args, kwargs, self.device)
        return self.model(*args, **kwargs)

    @plain_modes()
    def learn(self, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> None:
        number, self.calls = self.calls, self.calls + 1
        parts, notice = unpadded_calls(self.model, args, kwargs)
        if notice and all(note.detail != notice for note in self.notes):
            self.notes.append(Event("calibrate", "note", "padding", notice))
            warn(notice)
        for part in parts:
            leaves, structure = tree_flatten(part)
            tensors = self._named_tensors(*part)
            self.strays.add(tensors)
            self.probe.offer(lambda: len(self.batches))
            self.batches.append(list(tensors.values()), number)
            blanks = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            self.structures.append((structure, blanks, list(tensors)))

    def _named_tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        named = calls.name_arguments(positional_names(self.model, len(args)), args, kwargs)
        return {
            name if leaf is value else f"{name}[{index}]": leaf
            for name, value in named.items()
            for index, leaf in enumerate(tree_leaves(value))
            if isinstance(leaf, Tensor)
        }

    def _call(self, index: int) -> Arguments:
        structure, leaves, names = self.structures[index]
        tensors = (
            clipped(x.to(self.device, copy=True), self.limits.get(name))
            for name, x in zip(names, self.batches[index], strict=True)
        )
        return tree_unflatten([next(tensors) if x is Tensor else x for x in leaves], structure)

    def replay(self, index: int) -> None:
        args, kwargs = self._call(index)
        self.model(*args, **kwargs)

    def finish(self, device: torch.device, after_pass: AfterPass | None) -> nn.Module:
        self.restore()
        is_checked = len(self.batches) > 0 and self.uses_data
        self.limits, notices = self.strays.limits() if is_checked else ({}, [])
        for notice in notices:
            warn(notice)
        notes = [*self.notes, *(Event("calibrate", "fallback", "the data", text) for text in notices)]
        cache = None
        if self.cache_specs is not None:
            from fxquant.eager.cache import CacheCodec

            cache = CacheCodec(self.cache_specs)
        frozen = Conversion(self, device, after_pass, cache).run()
        modules = {
            layer: layer.module(hide_parameters(as_module(program))) for layer, program in frozen.items()
        }
        if is_checked:
            accept(self.model, frozen, cache, [self._call(index) for index in self.probe.batches])
        state = EagerState(events=[*self.events, *notes], cache=cache, example=self.example)
        state.module_classes, state.carried = module_classes(self.model), self.carried
        state.metadata = hugging_face.describe(self.model, Metadata(self.quantization_config.to_dict()))
        for layer, program in frozen.items():
            state.events += [event for event in program.events if event.step != "canonicalize"]
            if layer.index == 0:
                own = [module for other, module in modules.items() if other.site is layer.site]
                state.layers.append((layer.site.layer.name, layer.site.origin, own))
        announce(state.events[len(self.events) + len(notes) :])
        self.undo = install(self.model, by_site(modules), cache)
        vars(self.model)[STATE] = state
        return self.model.eval()


def lower_eager(model: nn.Module, state: EagerState, lower: Callable[[Any], nn.Module]) -> nn.Module:
    """A copy of the model, with each layer on kernels. It shares no weight, so neither changes with the other."""
    layers = [layer for _, _, own in state.layers for layer in own]
    if any(layer.run.source for layer in layers):
        raise InputError("This model is lowered already.")
    memo: dict[int, Any] = {id(layer.run): hide_parameters(lower(layer.run)) for layer in layers}
    twin = copy.deepcopy(model, memo)
    lowered = vars(twin)[STATE]
    for layer in (layer for _, _, own in lowered.layers for layer in own):
        lowered.events += [
            event for event in layer.run.program.events if event.outcome in ("kernel", "simulation")
        ]
    return twin
