"""Works out what a config would do to a model, with no data and no weights."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from fxquant import libraries
from fxquant.analysis.attention import query_key_sites
from fxquant.analysis.layer_table import table_of
from fxquant.analysis.planning import NothingToQuantizeError, settle
from fxquant.analysis.residual import find_streams
from fxquant.analysis.rules import matches
from fxquant.analysis.scale_groups import find_scale_groups
from fxquant.analysis.sizes import float_parameters
from fxquant.backends import saved
from fxquant.config.algorithms import AlgoConfig, DistillConfig, RotationConfig, SolverConfig
from fxquant.config.model import EFFORTS, Config
from fxquant.config.targets import TargetError, get_target
from fxquant.eager.prepared import EagerPrepared
from fxquant.errors import CaptureError, DataError, ExportError, InputError
from fxquant.frontends.meta_capture import capture_meta, guess_example
from fxquant.frontends.torch import blame
from fxquant.inspection import duration, footprint
from fxquant.inspection.dry_run import META, AnsweringNo, frozen_shell, weights_shell, without_values
from fxquant.inspection.forecast import CacheSize, Forecast, Leftover, Match, RewriteSite
from fxquant.inspection.summary import LayerSummary, Summary, summarize
from fxquant.ir.layers import LAYER, layer_of, weight_of
from fxquant.ir.ops import aten
from fxquant.ir.program import Event, Program
from fxquant.ir.runner import Context, run_passes
from fxquant.ir.table import LayerTable
from fxquant.ir.types import infer_types
from fxquant.recipes.choice import algorithms_for
from fxquant.recipes.pipeline import Pipeline, canonical, canonicalizing, planning
from fxquant.regions import joining
from fxquant.regions.prepared import PreparedRegions
from fxquant.regions.preparing import can_split, check_towers, needs_towers, prepare_regions
from fxquant.workflow.running import Run
from fxquant.workflow.sources import ModelSource

Planned = TypeVar("Planned")


def forecast_graph(
    model: object, config: Config, example: object, tokens: int, capture: Callable[[], Program]
) -> Forecast:
    """`capture` gives `captured(model, example)`, which several plans may share."""
    if isinstance(model, nn.Module) and needs_towers(model, example, config):
        check_towers(model, example, config)
        if not can_split(model, example, config):
            return forecast_eager(model, config, example, tokens)
        return _forecast_regions(model, config, example, tokens)
    try:
        program = capture().copy()
    except CaptureError as error:
        if not isinstance(model, nn.Module) or config.kv_cache_quant_config:
            raise
        return _forecast_untraceable(model, config, example, tokens, error)
    folds_norms = any(program.calls(aten.batch_norm.default))
    canonical(program, config)
    (annotated, table), refusals = _despite_refusals(functools.partial(_planned, program), config)
    return _forecast_parts(annotated, [annotated], table, config, tokens, refusals, folds_norms=folds_norms)


def captured(model: object, example: object) -> Program:
    return without_values(capture_meta(model, example))


def _forecast_untraceable(
    model: nn.Module, config: Config, example: object, tokens: int, failure: CaptureError
) -> Forecast:
    if libraries.example_for(model, example) is None and (example := guess_example(model)) is None:
        raise failure
    if not can_split(model, example, config):
        try:
            with AnsweringNo():
                forecast = forecast_eager(model, config, example, tokens)
        except DataError:  # it does not even run without its values
            raise failure from failure.__cause__
        detail = f"its regions and rewrites need its weights, so this lists its modules: {blame.short_cause(failure)}"
        return dataclasses.replace(
            forecast, events=(Event("plan", "note", "the model", detail), *forecast.events)
        )
    return _forecast_regions(model, config, example, tokens, failure)


def _forecast_regions(
    model: nn.Module, config: Config, example: object, tokens: int, failure: CaptureError | None = None
) -> Forecast:
    def split(variant: Config) -> PreparedRegions:
        steps = Pipeline((*canonicalizing(variant), *planning(variant)), ())
        return prepare_regions(ModelSource(model), example, variant, steps, Run(), None, failure)

    prepared, refusals = _despite_refusals(split, config)
    listed = without_values(joining.listing(prepared.model))
    listed.events += prepared.account.costs(has_data=True)
    parts = [part.source for part in prepared.parts.values()]
    return _forecast_parts(listed, parts, prepared.table, config, tokens, refusals)


def _forecast_parts(
    annotated: Program,
    parts: Sequence[Program],
    table: LayerTable,
    config: Config,
    tokens: int,
    refusals: tuple[str, ...],
    *,
    folds_norms: bool = False,
) -> Forecast:
    """`annotated` has all the layers. `parts` are its regions, or just itself."""
    if config.all_operators:
        annotated.events.append(Event("plan", "note", "constants outside layers", "counted in float"))
    algorithms = list({a.name: a for part in parts for a in algorithms_for(part, config)}.values())
    sites = list(map(_sites, parts))
    _untie_for_rotation(annotated, algorithms)
    frozen, target = frozen_shell(annotated, config), get_target(None if refusals else config.target)
    file_bytes = target.estimate_bytes(frozen) if target.is_format else _saved_bytes(frozen, config)
    summary = summarize(frozen)
    demands = _largest(
        [_demands(part, summary, algorithms, tokens, folds_norms=folds_norms) for part in parts]
    )
    return dataclasses.replace(
        _forecast(summary, config, algorithms, demands, _leftovers(frozen, table), refusals),
        format=target.name if target.is_format else "fxquant",
        file_bytes=file_bytes,
        caches=_cache_sizes(parts),
        seconds=_seconds(summary, parts, config, tokens),
        scale_groups=tuple(site for groups, _ in sites for site in groups),
        rotation_sites=tuple(site for _, rotations in sites for site in rotations),
    )


def _seconds(summary: Summary, parts: Sequence[Program], config: Config, tokens: int) -> dict[str, float]:
    found = {}
    for effort in EFFORTS if config.algo_config == "auto" else ["default"]:
        own = dataclasses.replace(config, effort=effort)
        algorithms = [algorithm for part in parts for algorithm in algorithms_for(part, own)]
        distills = any(isinstance(algorithm, DistillConfig) for algorithm in algorithms)
        found[effort] = duration.seconds_to_quantize(
            summary.layers,
            tokens if any(algorithm.uses_data for algorithm in algorithms) else 0,
            effort="max" if distills else "fast" if effort == "fast" else "default",
        )
    return found


def _cache_sizes(parts: Sequence[Program]) -> tuple[CacheSize, ...]:
    values: dict[int | None, float] = {}
    for signature in (part.signature for part in parts if part.signature.states):
        for state, kind in zip(signature.states, signature.state_types(1, 1), strict=True):
            tokens = 1 if state.axis is None else state.window
            values[tokens] = values.get(tokens, 0) + math.prod(kind.shape) / state.group_size
    return tuple(CacheSize(count, tokens) for tokens, count in values.items())


def _largest(demands: Sequence[footprint.Demands]) -> footprint.Demands:
    return max(demands, key=lambda own: footprint.memory_needed(own, is_streamed=True))


def forecast_eager(model: object, config: Config, example: object, tokens: int) -> Forecast:
    """Each layer is a program of its own. Eager mode folds nothing, and holds the whole model in memory."""
    if not isinstance(model, nn.Module):
        raise InputError(f"Eager mode takes a float nn.Module, not a {type(model).__name__}.")
    prepared, refusals = _despite_refusals(lambda variant: EagerPrepared(model, variant, example), config)
    layers, demands = [], []
    algorithms: dict[str, AlgoConfig] = {}
    shells: dict[object, Program] = {}  # a tied weight counts once
    for layer in prepared.layers:
        shell, own = frozen_shell(layer.annotated, config), layer.algorithms(has_data=True)
        summary = summarize(shell)
        layers.append(dataclasses.replace(summary.layers[0], name=layer.matrix.layer.name))
        shells[layer.site.origin.names, layer.index, layers[-1].weight] = shell
        algorithms |= {algorithm.name: algorithm for algorithm in own}
        demands.append(_demands(layer.annotated, summary, own, tokens))
    leftovers, target = _eager_leftovers(prepared), get_target(None if refusals else config.target)
    floats = {leftover.name: prepared.model.get_parameter(leftover.name) for leftover in leftovers}
    frozen = weights_shell(shells.values(), floats, prepared.table)
    summary = dataclasses.replace(summarize(frozen), layers=tuple(layers), events=tuple(prepared.events))
    largest = dataclasses.replace(_largest(demands), float_model=summary.float_bytes, result=summary.nbytes)
    forecast = _forecast(
        summary, config, list(algorithms.values()), largest, leftovers + _carried(frozen), refusals
    )
    parts = [layer.annotated for layer in prepared.layers]
    forecast = dataclasses.replace(forecast, seconds=_seconds(summary, parts, config, tokens))
    if target.is_format:
        forecast = dataclasses.replace(forecast, format=target.name, file_bytes=target.estimate_bytes(frozen))
    return dataclasses.replace(forecast, streamed_memory_bytes=forecast.memory_bytes)


def _planned(program: Program, config: Config) -> tuple[Program, LayerTable]:
    table, annotated = settle(table_of([program]), config), program.copy()
    annotated.events += table.events
    return run_passes(annotated, planning(config), Context(config, table=table, device=META)), table


def _despite_refusals(plan: Callable[[Config], Planned], config: Config) -> tuple[Planned, tuple[str, ...]]:
    """The plan; or, if the target refuses it, the plan without the target and all the objections.

    A target stops at its first, so it is asked again without the algorithms, and without the cache.
    """
    try:
        return plan(config), ()
    except TargetError as error:
        refusals = [str(error)]
    plain = dataclasses.replace(config, algo_config=None)
    for variant in (plain, dataclasses.replace(plain, kv_cache_quant_config={})):
        try:
            plan(variant)
        except TargetError as error:
            refusals.append(str(error))
        except NothingToQuantizeError:  # only the cache was quantized
            break
    return plan(dataclasses.replace(config, target=None, mix=None)), tuple(dict.fromkeys(refusals))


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


def _saved_bytes(frozen: Program, config: Config) -> int:
    frozen.metadata.config = config.to_dict()
    try:
        return footprint.weights_file_bytes(frozen) + footprint.json_bytes(saved.describe(frozen))
    except ExportError as error:
        frozen.events.append(Event("save", "note", "the model", str(error)))
        return footprint.weights_file_bytes(frozen)


def _demands(
    annotated: Program,
    summary: Summary,
    algorithms: Sequence[AlgoConfig],
    tokens: int,
    *,
    folds_norms: bool = False,
) -> footprint.Demands:
    return footprint.demands_of(
        annotated,
        summary.float_bytes,
        summary.nbytes,
        tokens,
        rewrites=folds_norms or any(algorithm.is_rewrite for algorithm in algorithms),
        solves=any(isinstance(algorithm, SolverConfig) for algorithm in algorithms),
    )


def _forecast(
    summary: Summary,
    config: Config,
    algorithms: Sequence[AlgoConfig],
    demands: footprint.Demands,
    leftovers: list[Leftover],
    refusals: tuple[str, ...],
) -> Forecast:
    return Forecast(
        layers=summary.layers,
        patterns=_pattern_matches(config, summary.layers),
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
        refusals=refusals,
        events=tuple(event for event in summary.events if event.outcome != "changed"),
    )


def _pattern_matches(config: Config, layers: tuple[LayerSummary, ...]) -> tuple[Match, ...]:
    def matching(pattern: str) -> tuple[str, ...]:
        return tuple(layer.name for layer in layers if matches(pattern, layer.name))

    found, taken = [], set[str]()
    for field, patterns in (
        ("exclude", config.exclude),
        ("layer_quant_config", list(config.layer_quant_config)),
    ):
        for pattern in patterns:
            names = matching(pattern)
            found.append(Match(field, pattern, names, tuple(name for name in names if name in taken)))
            taken.update(names)
    if isinstance(caches := config.kv_cache_quant_config, dict):
        found += [Match("kv_cache_quant_config", pattern, matching(pattern)) for pattern in caches]
    return tuple(found)


def _leftovers(frozen: Program, table: LayerTable) -> list[Leftover]:
    reasons = {entry.name: entry.why_weight_stays_float for entry in table.layers}
    nodes = {node.target: node for node in frozen.graph.find_nodes(op="get_attr")}
    leftovers = []
    for target in float_parameters(frozen):
        users = list(nodes[target].users)
        layers = {layer_of(user).name: reasons[layer_of(user).name] for user in users if LAYER.has(user)}
        otherwise = f"it is read by {getattr(users[0].target, '__name__', 'the output')}, not by a layer"
        leftovers.append(
            _leftover(frozen.origins[target].names[0], frozen.weights[target], layers, otherwise)
        )
    return leftovers + _carried(frozen)


def _carried(frozen: Program) -> list[Leftover]:
    tensors = frozen.carried.tensors.items()
    return [
        Leftover(name, x.nbytes, "the graph never reads it") for name, x in tensors if x.is_floating_point()
    ]


def _eager_leftovers(prepared: EagerPrepared) -> list[Leftover]:
    entries = {f"{site.path}.{site.attribute}".lstrip("."): site.entry for site in prepared.survey.sites}
    leftovers = {}
    for name, weight in prepared.model.named_parameters(remove_duplicate=False):
        entry = entries.get(name)
        if entry is None or entry.plan.weight is None:
            layers = {} if entry is None else {entry.name: entry.why_weight_stays_float}
            leftovers[id(weight)] = _leftover(name, weight, layers, "no layer is known to read it")
    return list(leftovers.values())


def _leftover(name: str, weight: Tensor, layers: Mapping[str, str | None], otherwise: str) -> Leftover:
    """`layers` has those that read the weight, each with the plan's reason for leaving it in float."""
    if sum(size > 1 for size in weight.shape) < 2:
        return Leftover(name, weight.nbytes, "a bias or a norm's weight")
    reason = next(filter(None, layers.values()), "its rule gives it no format" if layers else otherwise)
    return Leftover(name, weight.nbytes, reason, tuple(layers))


def _sites(annotated: Program) -> tuple[tuple[RewriteSite, ...], tuple[RewriteSite, ...]]:
    """(scale groups, rotation sites)"""
    analysis = find_scale_groups(annotated)
    groups = [RewriteSite(group.name) for group in analysis.groups]
    groups += [RewriteSite(group.name, reason) for group, reason in analysis.unfoldable]
    rotations = [
        RewriteSite(
            f"r1: {stream.name}, {len(stream.writers)} writers and {len(stream.readers)} readers",
            stream.obstacle,
        )
        for stream in find_streams(annotated)
    ]
    rotations += [RewriteSite(f"r2: {group.name}") for group in analysis.groups if group.heads is not None]
    rotations += [
        RewriteSite(f"r3, at run time: {site.name}", site.obstacle) for site in query_key_sites(annotated)
    ]
    return tuple(groups), tuple(rotations)
