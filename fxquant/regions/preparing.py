"""From a float model to its regions, under one plan."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from torch import nn

from fxquant import frontends, libraries
from fxquant.analysis.layer_table import table_of
from fxquant.analysis.layers import find_layers
from fxquant.analysis.planning import settle
from fxquant.analysis.rules import float_towers, quantizes_towers
from fxquant.compat.torch_api import hook_count, is_hooked, is_patched
from fxquant.compat.transformers_api import cache_argument
from fxquant.config.model import Config
from fxquant.config.targets import get_target
from fxquant.eager.installation import state_of
from fxquant.errors import CaptureError, ConfigError, DataError, warn
from fxquant.frontends.torch import blame, carrying
from fxquant.ir.annotations import is_inside
from fxquant.ir.program import Program
from fxquant.ir.runner import AfterPass, Context, announce, run_passes
from fxquant.models import hugging_face, pretrained
from fxquant.models.float_model import attributes_kept
from fxquant.models.module_calls import Arguments
from fxquant.models.quantized import QuantizedModel
from fxquant.models.towers import has_media, towers_of
from fxquant.recipes.pipeline import Pipeline
from fxquant.regions import trials
from fxquant.regions.account import Account, float_weights, localize
from fxquant.regions.checking import SwapCheck
from fxquant.regions.module import Host, assemble, outer_modules, plain_tensors
from fxquant.regions.partitioning import Partition, Partitioner, Refusal
from fxquant.regions.prepared import PreparedRegions
from fxquant.regions.watching import Observations, holds_its_hooks
from fxquant.workflow.prepared import Prepared
from fxquant.workflow.running import Run
from fxquant.workflow.sources import ModelSource
from fxquant.workflow.survey import Survey, survey


def capture_or_split(
    source: ModelSource,
    example: object,
    config: Config,
    pipeline: Pipeline,
    run: Run,
    after_pass: AfterPass | None,
) -> Program | PreparedRegions:
    """The model's one program; or its prepared regions, if it does not trace or its library keeps its Python."""
    model = source.model
    if not can_split(model, example, config):
        return frontends.capture(model, example)
    if libraries.library_of(model).keeps_python(model) or needs_towers(model, example, config):
        try:
            return prepare_regions(source, example, config, pipeline, run, after_pass)
        except CaptureError as error:
            if needs_towers(model, example, config) and not has_media(example):
                raise  # a graph for text would leave them in float
            warn(f"The model cannot be cut into its parts, so it is traced whole. {error}")
            return frontends.capture(model, example)
    try:
        return frontends.capture(model, example)
    except CaptureError as error:
        try:
            return prepare_regions(source, example, config, pipeline, run, after_pass, error)
        except CaptureError as second:
            error.add_note(f"Nor can it be cut into regions. {second}")
            raise error from error.__cause__


def needs_towers(model: nn.Module, example: object, config: Config) -> bool:
    """Whether a language model's graph for text would not do. Its Python then puts pictures among the tokens."""
    return (has_media(example) or quantizes_towers(config)) and bool(towers_of(model))


def needs_one_graph(config: Config) -> bool:
    return bool(config.kv_cache_quant_config) or get_target(config.target).needs_graph


def check_towers(model: nn.Module, example: object, config: Config, *, regions: bool = True) -> None:
    """Refuses, before any tracing, what takes both the towers and one graph."""
    if not needs_towers(model, example, config):
        return
    if config.kv_cache_quant_config:
        raise ConfigError(
            "A quantized KV cache needs one graph, which holds only this model's text decoder. Use eager mode; or "
            "leave kv_cache unset; or calibrate on text alone, with the towers in float."
        )
    if regions and get_target(config.target).needs_graph:
        raise ConfigError(
            f"The target {config.target!r} needs one graph, which holds only this model's text decoder. Choose "
            "another format; or calibrate on text alone, with the towers in float."
        )
    if not (regions or has_media(example)):
        raise ConfigError(
            "With regions=False the graph holds only what the example runs, and it has no picture or sound for the "
            "towers. Leave regions unset, or leave the towers in float."
        )


def can_split(model: object, example: object, config: Config) -> bool:
    """Regions are found by running a float model, whose own KV cache stays in float."""
    if (
        not isinstance(model, nn.Module)
        or config.kv_cache_quant_config
        or hugging_face.device_of(model).type == "meta"
    ):
        return False
    is_float = not (state_of(model) or any(isinstance(module, QuantizedModel) for module in model.modules()))
    return is_float and libraries.example_for(model, example) is not None


def prepare_regions(
    source: ModelSource,
    example: object,
    config: Config,
    pipeline: Pipeline,
    run: Run,
    after_pass: AfterPass | None,
    failure: CaptureError | None = None,
) -> PreparedRegions:
    """`failure` is that of tracing the model whole. Raises CaptureError if no part of it will serve."""
    model = source.model
    example = libraries.example_for(model, example)
    pretrained.refuse_missing(model, pretrained.record_of(model).missing)
    try:
        call = trials.example_call(model, example)
        with attributes_kept(model):
            found = survey(model, call[1] or call[0])
    except DataError as error:
        raise CaptureError(str(error)) from error
    host, seen = found.table.empty_program(), Observations(model)
    host.carried = carrying.from_files(model, host.events)
    untraced = float_towers(found.table, config)
    programs, refusals = _checked_partition(seen, call, found, host, untraced)
    if failure is not None:
        refusals = {"": Refusal.of(failure, model)} | refusals
    front, rest = pipeline.cut(before="annotate")
    for program in programs.values():
        program.scratch, program.metadata.in_language_model = source.scratch, found.table.is_causal_lm
        program.metadata.in_embedder = host.metadata.in_embedder
        run_passes(program, front, Context(config, device=program.device), after_pass, announces=False)
    table = table_of(list(programs.values()), dataclasses.replace(found.table, carried=host.carried))
    table.layers += [entry for entry in found.table.layers if is_inside(entry.name, untraced)]
    settle(table, config)
    # A part with nothing to quantize stays as the model wrote it.
    quantized = {entry.name for entry in table.quantized}
    programs = {
        path: p for path, p in programs.items() if any(x.name in quantized for x in find_layers(p).values())
    }
    prepared = {}
    for path, program in programs.items():
        context = Context(config, table=table, device=program.device)
        annotated = run_passes(program.copy(), rest.prepare, context, after_pass, announces=False)
        run.check(annotated)
        prepared[path] = Prepared(
            annotated, config, rest, dataclasses.replace(run, part=path), source.device, table=table
        )
    sources = {path: part.source for path, part in prepared.items()}
    localize(sources)
    account, outside = Account(seen, sources, refusals, config, untraced), outer_modules(model, programs)
    host.metadata.is_patched = any(map(is_patched, outside.values())) or any(
        hook_count(module) and not holds_its_hooks(module) for module in map(model.get_submodule, programs)
    )
    host.events += [*table.events, *float_weights(model, programs, table, untraced)]
    announce([*host.events, *(event for program in sources.values() for event in program.events)])
    host.events[:0] = account.events()
    if warning := account.warning():
        warn(warning)
    written = {id(vars(module).get(name)) for module, names in seen.written.items() for name in names}
    constants = tuple(name for name, x in plain_tensors(outside.items()).items() if id(x) not in written)
    in_float = {path: program.copy() for path, program in sources.items()}
    result = assemble(model, Host(host, tuple(programs), table.fused_with(), constants, example), in_float)
    return PreparedRegions(result, prepared, programs, table, account, run, _pure_towers(seen, host))


def _pure_towers(seen: Observations, host: Program) -> list[str]:
    """Those whose calls do nothing but return their results."""
    towers = {path: seen.model.get_submodule(path) for path in host.metadata.towers}
    return [
        path
        for path, tower in towers.items()
        if seen.calls[tower] and not (seen.objection(tower) or any(map(is_patched, tower.modules())))
    ]


def _checked_partition(
    seen: Observations, example: Arguments, found: Survey, host: Program, untraced: Sequence[str]
) -> Partition:
    """The largest regions outside the `untraced` modules with which the model still gives its own results."""
    model = seen.model
    runs = trials.of_example(model, example)
    seen.watch(runs)
    # Some language models keep a cache only when they are given one, which the example does not do.
    itself = {model: False} if hugging_face.is_causal_lm(model) and cache_argument(model) else {}
    steps = trials.of_decoders(model, seen.decoders or itself)
    seen.watch(steps)
    partitioner, swap = Partitioner(seen, found, untraced), SwapCheck(model, [*runs, *steps], example)

    def attempt(avoided: dict[nn.Module, str]) -> Partition:
        partition = partitioner.partition(avoided)
        if not partition.programs:
            raise CaptureError("No module of it can be traced either.")
        # With no originals, no Python can stand in for a graph.
        copies = {
            path: dataclasses.replace(p.copy(), originals=None) for path, p in partition.programs.items()
        }
        swap.check(assemble(model, Host(host, tuple(copies)), copies))
        return partition

    avoided: dict[nn.Module, str] = {}
    for suspects in filter(None, _suspects(seen)):
        with contextlib.suppress(CaptureError):
            return attempt(avoided)
        avoided = suspects | avoided
    return attempt(avoided)


def _suspects(seen: Observations) -> Iterator[dict[nn.Module, str]]:
    """The modules that a value may leave unseen, through a hook or the cache, and those that wrap their `forward`."""

    def blamed(modules: Iterable[nn.Module], carrier: str) -> dict[nn.Module, str]:
        return {m: f"{carrier} may take a value out of it, in {blame.defining_place(m)}" for m in modules}

    def hides_hooks(module: nn.Module) -> bool:
        return holds_its_hooks(module) or any(map(is_hooked, list(module.modules())[1:]))

    yield blamed(filter(hides_hooks, seen.model.modules()), "a hook")
    yield blamed(
        (m for m, calls in seen.calls.items() if any(c.cache is not None for c in calls)), "the cache"
    )
    yield {
        m: f"its class has a __call__ of its own, around {blame.defining_place(m)}"
        for m in seen.model.modules()
        if type(m).__call__ is not nn.Module.__call__
    }
