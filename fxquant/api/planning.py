"""plan: a dry run, with no data and no weights."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fxquant.analysis.planning import NothingToQuantizeError
from fxquant.analysis.residual import find_streams
from fxquant.backends import saved
from fxquant.config.algorithms import AlgoConfig, RotationConfig, SolverConfig
from fxquant.config.dtypes import QuantizationMode
from fxquant.config.model import Config
from fxquant.config.presets import as_config
from fxquant.config.targets import TargetError, get_target
from fxquant.eager.prepared import EagerPrepared
from fxquant.errors import ConfigError, ExportError, FxQuantWarning, LoadError
from fxquant.frontends.meta_capture import capture_meta
from fxquant.frontends.torch import tracing
from fxquant.inspection import footprint
from fxquant.inspection.dry_run import META, frozen_shell, without_values
from fxquant.inspection.forecast import Forecast, Leftover, leftovers_of, pattern_matches, sites_of
from fxquant.inspection.summary import Summary, summarize
from fxquant.ir.layers import layer_of, weight_of
from fxquant.ir.program import Event, Program
from fxquant.ir.runner import Context, run_passes
from fxquant.ir.types import infer_types
from fxquant.models import pretrained
from fxquant.passes.annotate import Annotate
from fxquant.passes.check_hints import CheckHints
from fxquant.passes.plan_all_operators import PlanAllOperators
from fxquant.recipes import best
from fxquant.recipes.foreseeing import algorithms_for, canonical
from fxquant.runs.modes import plain_modes
from fxquant.workflow import sources


@plain_modes()
def plan(
    model: Any,
    config: Config | str,
    example_inputs: Any = None,
    *,
    dtype: str | torch.dtype = "auto",
    calibration_tokens: int = 32 * 512,
    trust_remote_code: bool = False,
) -> Forecast:
    """What `fq.quantize(model, config, data)` would do, found without reading a weight.

    `model` may be on the meta device. Of a hub name or folder only the config is read, and `dtype` is the type
    that the model would be loaded in. `calibration_tokens` serves the estimate of memory.
    """
    config = as_config(config)
    if (
        isinstance(calibration_tokens, bool)
        or not isinstance(calibration_tokens, int)
        or calibration_tokens < 0
    ):
        raise ConfigError(
            f"calibration_tokens is {calibration_tokens!r}; it must be a whole number, 0 or more."
        )
    if sources.is_named(model):
        if saved.is_saved_model(model):
            raise LoadError(f"{model} is quantized already. Plan its float model, or inspect this one.")
        with tracing.lean():
            model = pretrained.skeleton(model, dtype, trust_remote_code=trust_remote_code)
    elif dtype != "auto":
        raise ConfigError("dtype= is for a model that is given by name. Convert this one yourself.")
    with tracing.lean(), warnings.catch_warnings():  # the plan lists them
        warnings.simplefilter("ignore", FxQuantWarning)
        if config.quant_mode is QuantizationMode.eager_mode:
            return _plan_eager(model, config, example_inputs, calibration_tokens)
        return _plan_graph(without_values(capture_meta(model, example_inputs)), config, calibration_tokens)


def _plan_graph(program: Program, config: Config, tokens: int) -> Forecast:
    annotated, refusals = _fitted(canonical(program, config), config)
    if config.all_operators:
        run_passes(annotated, [PlanAllOperators()], Context(config, device=META))
        annotated.events.append(Event("plan", "note", "constants outside layers", "counted in float"))
    algorithms = algorithms_for(annotated, config)
    scale_groups, rotation_sites = sites_of(annotated)
    _untie_for_rotation(annotated, algorithms)
    frozen = frozen_shell(annotated, config)
    target = get_target(None if refusals else config.target)
    if not target.is_format:
        frozen.metadata.config = config.to_dict()
        file_bytes = footprint.weights_file_bytes(frozen) + footprint.json_bytes(_description(frozen))
    else:
        file_bytes = target.estimate_bytes(frozen)
    summary = summarize(frozen)
    demands = _demands(annotated, summary, algorithms, tokens)
    forecast = _forecast(summary, config, algorithms, demands, leftovers_of(frozen, frozen.events))
    return dataclasses.replace(
        forecast,
        format=target.name if target.is_format else "fxquant",
        file_bytes=file_bytes,
        scale_groups=scale_groups,
        rotation_sites=rotation_sites,
        refusals=refusals,
    )


def _fitted(program: Program, config: Config) -> tuple[Program, tuple[str, ...]]:
    """A target stops at its first objection, so it is asked again without the algorithms, and without the cache."""

    def annotated(variant: Config) -> Program:
        return run_passes(program.copy(), [Annotate(), CheckHints()], Context(variant, device=META))

    plain = dataclasses.replace(config, algo_config=None)
    refusals: list[str] = []
    for variant in (config, plain, dataclasses.replace(plain, kv_cache_quant_config={})):
        try:
            fitted = annotated(variant)
        except TargetError as error:
            refusals.append(str(error))
        except NothingToQuantizeError:
            if not refusals:  # or else only the cache was quantized
                raise
        if not refusals:
            return fitted, ()
    return annotated(dataclasses.replace(config, target=None)), tuple(dict.fromkeys(refusals))


def _untie_for_rotation(program: Program, algorithms: Sequence[AlgoConfig]) -> None:
    """A folded rotation gives a head its own copy of a tied table, which is all that it changes in the size."""
    if not any(isinstance(a, RotationConfig) and a.r1 and not a.online_r1_rotation for a in algorithms):
        return
    for stream in find_streams(program):
        written = {weight_of(layer) for layer in stream.writers if not stream.obstacle}
        for layer in (reader for reader in stream.readers if weight_of(reader) in written):
            own = program.own_weight(layer, weight_of(layer))
            program.weights[str(own.target)] = torch.empty_like(program.weight(own))
            program.events.append(Event("rotation", "note", layer_of(layer).name, "its tie will be undone"))
    infer_types(program)


def _description(frozen: Program) -> object:
    try:
        return saved.describe(frozen)
    except ExportError as error:
        frozen.events.append(Event("save", "note", "the model", str(error)))
        return {}


def _demands(
    annotated: Program, summary: Summary, algorithms: Sequence[AlgoConfig], tokens: int
) -> footprint.Demands:
    folds = any(event.step == "fold_batch_norm" for event in annotated.events)
    return footprint.demands_of(
        annotated,
        summary.float_bytes,
        summary.nbytes,
        tokens,
        rewrites=folds or any(map(best.is_rewrite, algorithms)),
        solves=any(isinstance(algorithm, SolverConfig) for algorithm in algorithms),
    )


def _forecast(
    summary: Summary,
    config: Config,
    algorithms: Sequence[AlgoConfig],
    demands: footprint.Demands,
    leftovers: list[Leftover],
) -> Forecast:
    return Forecast(
        layers=summary.layers,
        patterns=pattern_matches(config, summary.layers),
        quantized_fraction=summary.quantized_fraction,
        leftovers=tuple(sorted(leftovers, key=lambda leftover: -leftover.nbytes)),
        float_bytes=summary.float_bytes,
        nbytes=summary.nbytes,
        format="fxquant",
        file_bytes=summary.nbytes,
        memory_bytes=footprint.memory_needed(demands, is_streamed=False),
        streamed_memory_bytes=footprint.memory_needed(demands, is_streamed=True),
        recipe=tuple(algorithm.name for algorithm in algorithms),
        scale_groups=(),
        rotation_sites=(),
        refusals=(),
        events=tuple(event for event in summary.events if event.outcome != "changed"),
    )


def _plan_eager(model: nn.Module, config: Config, example: Any, tokens: int) -> Forecast:
    """Each layer is a program of its own. Eager mode folds nothing, and holds the whole model in memory."""
    prepared = EagerPrepared(model, config, example)
    layers, events, demands = [], list(prepared.events), []
    algorithms: dict[str, AlgoConfig] = {}
    stored: dict[
        tuple[object, ...], tuple[int, int]
    ] = {}  # (float, quantized) bytes; a tied weight counts once
    for layer in prepared.layers:
        own = [
            a for a in algorithms_for(layer.annotated, config) if config.algorithms or not best.is_rewrite(a)
        ]
        summary = summarize(frozen_shell(layer.annotated, config))
        entry = dataclasses.replace(summary.layers[0], name=layer.matrix.layer.name)
        if entry.weight != "float":
            key = (layer.site.origin.names, layer.index, entry.weight)
            stored[key] = (entry.parameters * layer.matrix.dtype.itemsize, entry.nbytes)
        layers.append(entry)
        algorithms |= {algorithm.name: algorithm for algorithm in own}
        demands.append(_demands(layer.annotated, summary, own, tokens))
    swapped = {f"{layer.site.path}.{layer.site.attribute}".lstrip(".") for layer in prepared.layers}
    reasons = {event.subject: event.detail.partition("stays float: ")[2] for event in events}
    kept = {
        id(w): (name, w) for name, w in model.named_parameters(remove_duplicate=False) if name not in swapped
    }
    leftovers = [
        Leftover(name, w.nbytes, reasons.get(name.removesuffix(".weight")) or "a bias or a gain")
        for name, w in kept.values()
    ]
    floats = sum(leftover.nbytes for leftover in leftovers)
    before, after = (sum(pair[side] for pair in stored.values()) for side in (0, 1))
    summary = Summary(tuple(layers), tuple(events), before + floats, before, after + floats)
    largest = max(demands, key=lambda own: footprint.memory_needed(own, is_streamed=True))
    largest = dataclasses.replace(largest, float_model=summary.float_bytes, result=summary.nbytes)
    forecast = _forecast(summary, config, list(algorithms.values()), largest, leftovers)
    return dataclasses.replace(forecast, streamed_memory_bytes=forecast.memory_bytes)
