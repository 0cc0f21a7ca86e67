"""From a float model to its regions, under one plan."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor, fx, nn

from fxquant.analysis.layer_table import table_of
from fxquant.analysis.layers import find_layers
from fxquant.analysis.planning import settle
from fxquant.compat.torch_api import is_hooked, tree_map_only
from fxquant.config.model import Config
from fxquant.eager.installation import state_of
from fxquant.errors import CaptureError, DataError, first_line
from fxquant.frontends.torch import carrying
from fxquant.ir.program import Event, Program
from fxquant.ir.runner import AfterPass, Context, announce, run_passes
from fxquant.ir.signature import Signature
from fxquant.ir.table import LayerTable
from fxquant.models import hugging_face, pretrained
from fxquant.models.float_model import attributes_kept, evaluating
from fxquant.models.module_calls import Arguments
from fxquant.models.quantized import QuantizedModel
from fxquant.recipes.pipeline import Pipeline
from fxquant.regions.module import Host, RegionModel, assemble, outer_modules, outer_tensors
from fxquant.regions.partitioning import partition, trial_calls
from fxquant.regions.prepared import PreparedRegions
from fxquant.workflow.prepared import Prepared
from fxquant.workflow.running import Run
from fxquant.workflow.sources import ModelSource
from fxquant.workflow.survey import Survey, survey

_STEP = "regions"


def can_split(model: object, example: object, config: Config) -> bool:
    """Regions are found by running a float model, and its own Python then keeps any KV cache, in float."""
    if (
        not isinstance(model, nn.Module)
        or config.kv_cache_quant_config
        or hugging_face.device_of(model).type == "meta"
    ):
        return False
    is_float = not (state_of(model) or any(isinstance(module, QuantizedModel) for module in model.modules()))
    return is_float and (example is not None or hugging_face.default_example(model) is not None)


def prepare_regions(
    source: ModelSource,
    example: object,
    config: Config,
    pipeline: Pipeline,
    run: Run,
    after_pass: AfterPass | None,
) -> PreparedRegions:
    """Raises CaptureError if no part of the model will serve."""
    model = source.model
    example = hugging_face.default_example(model) if example is None else example
    pretrained.refuse_missing(model, pretrained.record_of(model).missing)
    try:
        trials = trial_calls(model, example)
        with attributes_kept(model):
            found = survey(model, trials[0][1] or trials[0][0])
        programs = partition(model, trials, found.sites)
    except DataError as error:
        raise CaptureError(str(error)) from error
    if not programs:
        raise CaptureError("No module of it can be traced either.")
    host = _host_program(model, found)
    front, rest = pipeline.cut(before="annotate")
    for program in programs.values():
        program.scratch = source.scratch
        run_passes(program, front, Context(config, device=program.device), after_pass, announces=False)
    table = settle(
        table_of(list(programs.values()), dataclasses.replace(found.table, carried=host.carried)), config
    )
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
    outside = outer_modules(model, set(map(model.get_submodule, programs)))
    host.metadata.is_patched = any(is_hooked(module) for _, module in outside)
    host.events += [*table.events, *_coverage(model, programs, table)]
    fused_with = {entry.name: entries[0].name for entries in table.fused_sets() for entry in entries}
    result = assemble(
        model,
        Host(host, tuple(programs), fused_with, example),
        {path: p.source.copy() for path, p in prepared.items()},
    )
    _check_swap(model, result, programs, trials)
    announce([*host.events, *(event for part in prepared.values() for event in part.source.events)])
    return PreparedRegions(result, prepared, programs, table, config, run)


def _host_program(model: nn.Module, found: Survey) -> Program:
    graph = fx.Graph()
    graph.output([])
    host = Program(graph, {}, Signature((), ({}, {})), module_classes=found.table.module_classes)
    host.metadata = dataclasses.replace(found.table.metadata)
    host.carried = carrying.from_files(model, host.events)
    return host


def _coverage(model: nn.Module, programs: Mapping[str, Program], table: LayerTable) -> list[Event]:
    events = [
        Event(_STEP, "note", path, "traced as a region") for path, p in programs.items() if p.module_classes
    ]
    planned = {f"{entry.name}.weight" for entry in table.layers}
    for name, tensor in outer_tensors(model, programs).items():
        is_matrix = isinstance(tensor, nn.Parameter) and sum(size > 1 for size in tensor.shape) > 1
        if is_matrix and name not in planned:
            detail = "stays float: only Python outside the regions reads it; eager mode may quantize it"
            events.append(Event(_STEP, "fallback", name, detail))
    return events


def _check_swap(
    model: nn.Module, result: RegionModel, paths: Iterable[str], trials: Sequence[Arguments]
) -> None:
    """A function that the model holds may have the float modules in its closure, which no copy can change."""

    def refuse(module: nn.Module, args: object) -> None:
        raise CaptureError(f"a copy of it still calls the original's {type(module).__name__}")

    with contextlib.ExitStack() as hooks:
        for path in paths:
            hooks.enter_context(model.get_submodule(path).register_forward_pre_hook(refuse))
        try:
            for trial in trials:
                args, kwargs = tree_map_only(Tensor, Tensor.clone, trial)
                with evaluating(result), attributes_kept(result):
                    result(*args, **kwargs)
        except Exception as error:
            raise CaptureError(
                f"It does not run with its traceable modules swapped: {first_line(error)}."
            ) from error
