"""prepare, calibrate, convert and lower in eager mode."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from fxquant.api import eager_rules, recipes
from fxquant.api.eager_conversion import Conversion
from fxquant.api.eager_layers import EagerLayer, by_site
from fxquant.calibration.storage import Batches
from fxquant.capture import as_module, calls, hugging_face
from fxquant.capture.module_calls import unpadded_calls
from fxquant.capture.tracing import evaluating, module_classes
from fxquant.config.model import Config
from fxquant.eager.discovery import UseWatcher, find_sites
from fxquant.eager.installation import STATE, EagerState, install, state_of
from fxquant.eager.modules import hide_parameters
from fxquant.errors import ConfigError, DataError, InputError, first_line, warn
from fxquant.ir.program import Event
from fxquant.ir.runner import AfterPass, announce


class EagerPrepared(nn.Module):
    """Keeps the batches that it is called with. The model is changed only when `convert` succeeds."""

    def __init__(self, model: nn.Module, config: Config, example: Any) -> None:
        super().__init__()
        if not isinstance(model, nn.Module) or state_of(model):
            raise InputError(
                "Eager mode takes a float nn.Module; this one is something else, or quantized already."
            )
        self.model, self.quantization_config = model, config
        self.batches, self.structures, self.calls = Batches(), list[Any](), 0
        self.events: list[Event] = []
        self.undo: Callable[[], None] = lambda: None
        self.example = hugging_face.default_example(model) if example is None else example
        sites, others = find_sites(model, self._uses())
        self.events += [
            Event("eager", "skipped", name, "stays float: no layer is known to read it") for name in others
        ]
        rules = eager_rules.layer_rules(model, config, sites, self.events)
        self.cache_specs = eager_rules.cache_specs(model, config, sites)
        self.layers = [
            EagerLayer(site, i, rule, config)
            for site, rule in rules.items()
            for i in range(len(site.matrices))
        ]
        # A call reaches one expert's matrices before the next expert's.
        owners = list(dict.fromkeys(site.owner for site in sites))
        self.layers.sort(key=lambda layer: (owners.index(layer.site.owner), layer.index))
        for algorithm in config.algorithms:
            if not any(
                eager_rules.layer_algorithm(algorithm, layer.matrix.layer.name) for layer in self.layers
            ):
                raise ConfigError(
                    f"The inside_layer_modules of {algorithm.name} name no layer. Leave the hint out."
                )
            if recipes.is_rewrite(algorithm):
                detail = "with no graph nothing can be folded, so it runs before each layer at run time"
                self.events.append(Event("eager", "fallback", algorithm.name, detail))
        announce(self.events)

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
            layer.prepared([]).uses_data or recipes.learns(layer.annotated, config) for layer in self.layers
        )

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

    def learn(self, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> None:
        number, self.calls = self.calls, self.calls + 1
        parts, notice = unpadded_calls(self.model, args, kwargs)
        if notice and not any(event.detail == notice for event in self.events):
            self.events.append(Event("calibrate", "note", "padding", notice))
            warn(notice)
        for part in parts:
            leaves, structure = tree_flatten(part)
            self.batches.append([leaf for leaf in leaves if isinstance(leaf, Tensor)], number)
            self.structures.append(
                (structure, [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves])
            )

    def replay(self, index: int) -> None:
        structure, leaves = self.structures[index]
        tensors = iter(self.batches[index])
        args, kwargs = tree_unflatten(
            [next(tensors).to(self.device, copy=True) if x is Tensor else x for x in leaves], structure
        )
        self.model(*args, **kwargs)

    def finish(self, device: torch.device, after_pass: AfterPass | None) -> nn.Module:
        self.undo()
        self.undo = lambda: None
        cache = None
        if self.cache_specs is not None:
            from fxquant.eager.cache import CacheCodec

            cache = CacheCodec(self.cache_specs)
        frozen = Conversion(self, device, after_pass, cache).run()
        modules = {
            layer: layer.module(hide_parameters(as_module(program))) for layer, program in frozen.items()
        }
        state = EagerState(events=list(self.events), cache=cache, example=self.example)
        state.module_classes = module_classes(self.model)
        state.metadata = hugging_face.describe(self.model) | {"config": self.quantization_config.to_dict()}
        for layer, program in frozen.items():
            state.events += [event for event in program.events if event.step != "canonicalize"]
            if layer.index == 0:
                own = [module for other, module in modules.items() if other.site is layer.site]
                state.layers.append((layer.site.layer.name, layer.site.origin, own))
        announce(state.events[len(self.events) :])
        self.undo = install(self.model, by_site(modules), cache)
        vars(self.model)[STATE] = state
        return self.model.eval()


def lower_eager(model: nn.Module, state: EagerState, lower: Callable[[Any], nn.Module]) -> nn.Module:
    """A copy of the model, sharing its float weights, with each layer on kernels."""
    layers = [layer for _, _, own in state.layers for layer in own]
    if any(layer.before_lowering for layer in layers):
        raise InputError("This model is lowered already.")
    memo: dict[int, Any] = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    memo |= {id(layer.run): hide_parameters(lower(layer.run)) for layer in layers}
    twin = copy.deepcopy(model, memo)
    lowered = vars(twin)[STATE]
    for original, layer in zip(layers, (layer for _, _, own in lowered.layers for layer in own), strict=True):
        layer.before_lowering = [original.run]
        lowered.events += [
            event for event in layer.run.program.events if event.outcome in ("kernel", "simulation")
        ]
    return twin
