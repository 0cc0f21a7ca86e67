"""prepare, calibrate, convert and lower in eager mode."""

from __future__ import annotations

import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from fxquant.api import eager_rules, recipes
from fxquant.api.pipeline import pipeline
from fxquant.api.prepared import Prepared, no_data_error
from fxquant.calibration.observing import needs_data
from fxquant.calibration.progress import progress
from fxquant.calibration.storage import Batches
from fxquant.capture import as_module, calls, hugging_face, padding
from fxquant.capture.general import positional_names
from fxquant.capture.tracing import evaluating, module_classes
from fxquant.config.algorithms import AlgoConfig, RangeSearchConfig
from fxquant.config.model import Config
from fxquant.config.spec import QuantizationConfig
from fxquant.eager import lockstep
from fxquant.eager.discovery import Site, UseWatcher, find_sites, layer_program
from fxquant.eager.installation import STATE, EagerState, install, state_of
from fxquant.eager.modules import QuantizedLayer, ReplacedModule, hide_parameters
from fxquant.errors import ConfigError, DataError, InputError, first_line, warn
from fxquant.ir.layers import decode_weights
from fxquant.ir.observer import ActivationObserver, watchers
from fxquant.ir.program import Event, Program
from fxquant.ir.runner import AfterPass, Context, announce, run_passes
from fxquant.passes.annotate import Annotate


class _Stage(nn.Module):
    """A layer during calibration: in float, with `handle` deciding what happens to each input."""

    def __init__(self, layer: _Layer) -> None:
        super().__init__()
        self.program, self.device = layer.annotated, layer.annotated.device
        self.handle: Callable[[Tensor], Tensor] = layer.in_float.forward

    def forward(self, x: Tensor) -> Tensor:
        return self.handle(x)


class _Layer:
    """One matrix on its way from float to frozen."""

    def __init__(self, site: Site, index: int, rule: QuantizationConfig, config: Config) -> None:
        self.site, self.index = site, index
        self.matrix, self.program = layer_program(site, index)
        self.config = Config(rule, {nn.Embedding: rule}, target=config.target, seed=config.seed)
        self.annotated = run_passes(self.program.copy(), [Annotate()], Context(self.config))
        self.in_float = as_module(self.program.copy())

    def prepared(self, algorithms: Sequence[AlgoConfig]) -> Prepared:
        config = dataclasses.replace(self.config, algo_config=list(algorithms))
        steps = pipeline(config)
        # Fitting to a target looks at the whole model; the exporter refuses what it cannot hold.
        front = [step for step in steps.prepare if step.name != "fit_target"]
        return Prepared(
            run_passes(self.program.copy(), front, Context(config), announces=False), config, steps
        )

    def module(self, run: nn.Module) -> QuantizedLayer:
        site = self.site
        return (
            ReplacedModule(self.matrix, run, site.owner)
            if site.replaces_owner
            else QuantizedLayer(self.matrix, run)
        )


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
            _Layer(site, i, rule, config) for site, rule in rules.items() for i in range(len(site.matrices))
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
        names = positional_names(self.model, len(args))[: len(args)]
        named = calls.name_arguments(names, args, kwargs)
        if hugging_face.is_pretrained_model(self.model):
            named = hugging_face.without_labels(named, self.model.config)
        config = self.model.config.to_dict() if hugging_face.is_pretrained_model(self.model) else {}  # type: ignore[operator,union-attr]
        parts, notice = padding.remove_named_padding(named, config)
        if notice and not any(event.detail == notice for event in self.events):
            self.events.append(Event("calibrate", "note", "padding", notice))
            warn(notice)
        for part in parts:
            leaves, structure = tree_flatten((tuple(part.pop(name) for name in names), part))
            self.batches.append([leaf for leaf in leaves if isinstance(leaf, Tensor)], number)
            self.structures.append(
                (structure, [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves])
            )

    def _call(self, index: int) -> None:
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
        frozen = _Conversion(self, device, after_pass, cache).run()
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
        self.undo = install(self.model, _by_site(modules), cache)
        vars(self.model)[STATE] = state
        return self.model.eval()


def _by_site(modules: dict[_Layer, QuantizedLayer]) -> dict[Site, list[QuantizedLayer]]:
    sites: dict[Site, list[QuantizedLayer]] = {}
    for layer, module in modules.items():
        sites.setdefault(layer.site, []).append(module)
    return sites


class _Conversion:
    def __init__(
        self, source: EagerPrepared, device: torch.device, after_pass: AfterPass | None, cache: Any
    ) -> None:
        self.source, self.device, self.after_pass, self.cache = source, device, after_pass, cache
        self.has_data = len(source.batches) > 0
        self.prepared = {layer: layer.prepared(self._algorithms(layer)) for layer in source.layers}
        self.frozen: dict[_Layer, Program] = {}
        self.tokens = dict.fromkeys(source.layers, 0)
        self.siblings: dict[str, list[_Layer]] = {}
        for layer in source.layers:
            self.siblings.setdefault(_siblings_key(layer), []).append(layer)

    def _algorithms(self, layer: _Layer) -> list[AlgoConfig]:
        config, site = self.source.quantization_config, layer.site
        algorithms = config.algorithms
        if config.algo_config == "auto":
            best = recipes.best_algorithms(layer.annotated, config, has_data=self.has_data)
            algorithms = [algorithm for algorithm in best if not recipes.is_rewrite(algorithm)]
        if (
            site.layer.kind == "embedding"
            or not site.sees_inputs
            or site.layer.role
            or len(site.origin.names) > 1
        ):
            return [a for a in algorithms if isinstance(a, RangeSearchConfig)]  # a tied weight must stay tied
        return [own for a in algorithms if (own := eager_rules.layer_algorithm(a, layer.matrix.layer.name))]

    def run(self) -> dict[_Layer, Program]:
        source = self.source
        if not self.has_data and any(spec and not spec.is_dynamic for spec in source.cache_specs or ()):
            raise no_data_error("The KV cache's range is static")
        stages = {layer: _Stage(layer) for layer in source.layers}
        undo = install(
            source.model,
            _by_site({layer: layer.module(stage) for layer, stage in stages.items()}),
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

    def _learn(self, layer: _Layer, x: Tensor, batch: int) -> None:
        prepared = self.prepared[layer]
        prepared.calls = self.source.batches.number(batch)
        prepared.learn((x,), {}, self.device)
        self.tokens[layer] += x.numel() // x.shape[-1]

    def _observe(self, stages: dict[_Layer, _Stage]) -> None:
        def watch(layer: _Layer, batch: int, x: Tensor) -> Tensor:
            self._learn(layer, x, batch)
            return layer.in_float(x)

        for batch in progress(range(len(self.source.batches)), "Calibrating"):
            for layer, stage in stages.items():
                stage.handle = functools.partial(watch, layer, batch)
            self.source._call(batch)

    def _solve_in_lockstep(self, stages: dict[_Layer, _Stage]) -> None:
        """Each batch runs twice over: through the layers solved so far, and through the float ones."""
        for layer, stage in stages.items():
            stage.handle = lambda x, layer=layer: lockstep.pause((layer, x))(x)  # type: ignore[misc]
        order = {layer: index for index, layer in enumerate(stages)}
        batches = range(len(self.source.batches))
        quantized, floats = (
            [lockstep.Call(functools.partial(self.source._call, b)) for b in batches] for _ in range(2)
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

    def _freeze(self, layer: _Layer, float_inputs: list[list[Tensor]] | None = None) -> None:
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
        self.frozen[layer] = program
        prepared.batches = Batches()

    def _borrow_ranges(self, layer: _Layer, prepared: Prepared) -> str:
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


def _siblings_key(layer: _Layer) -> str:
    """Equal for the experts of one layer, whose names differ only in their last number."""
    return re.sub(r"\d+(?=\D*$)", "#", layer.matrix.layer.name) + str(layer.matrix.shape)


def _float_twin(quantized: tuple[_Layer, Tensor], floating: tuple[_Layer, Tensor] | None) -> Tensor:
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
