"""From a float model to its regions, under one plan."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Mapping, Sequence

from torch import Tensor, nn

from fxquant import libraries
from fxquant.analysis.layer_table import table_of
from fxquant.analysis.layers import find_layers
from fxquant.analysis.planning import settle
from fxquant.compat.torch_api import is_hooked
from fxquant.config.model import Config
from fxquant.eager.installation import state_of
from fxquant.errors import CaptureError, DataError
from fxquant.frontends.torch import carrying
from fxquant.ir.program import Event, Program
from fxquant.ir.runner import AfterPass, Context, announce, run_passes
from fxquant.ir.table import LayerTable
from fxquant.models import hugging_face, pretrained
from fxquant.models.float_model import attributes_kept
from fxquant.models.module_calls import Arguments
from fxquant.models.quantized import QuantizedModel
from fxquant.recipes.pipeline import Pipeline
from fxquant.regions.checking import check_swap
from fxquant.regions.module import Host, assemble, outer_modules, outer_tensors, plain_tensors
from fxquant.regions.partitioning import partition, trial_calls
from fxquant.regions.prepared import PreparedRegions
from fxquant.regions.watching import Observations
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
    return is_float and libraries.example_for(model, example) is not None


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
    example = libraries.example_for(model, example)
    pretrained.refuse_missing(model, pretrained.record_of(model).missing)
    try:
        trials = trial_calls(model, example)
        with attributes_kept(model):
            found = survey(model, trials[0][1] or trials[0][0])
    except DataError as error:
        raise CaptureError(str(error)) from error
    host, seen = found.table.empty_program(), Observations(model, trials)
    host.carried = carrying.from_files(model, host.events)
    programs = _checked_partition(model, host, seen, found, trials)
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
    outside = list(outer_modules(model, set(map(model.get_submodule, programs))))
    host.metadata.is_patched = any(is_hooked(module) for _, module in outside)
    host.events += [*table.events, *_coverage(model, programs, table)]
    fused_with = table.fused_with()
    written = {id(vars(module).get(name)) for module, names in seen.written.items() for name in names}
    constants = tuple(name for name, x in plain_tensors(outside).items() if id(x) not in written)
    in_float = {path: part.source.copy() for path, part in prepared.items()}
    result = assemble(model, Host(host, tuple(programs), fused_with, constants, example), in_float)
    announce([*host.events, *(event for part in prepared.values() for event in part.source.events)])
    return PreparedRegions(result, prepared, programs, table, config, run)


def _checked_partition(
    model: nn.Module, host: Program, seen: Observations, found: Survey, trials: Sequence[Arguments]
) -> dict[str, Program]:
    def attempt(avoided: Container[nn.Module]) -> dict[str, Program]:
        if not (programs := partition(model, seen, found.sites, avoided)):
            raise CaptureError("No module of it can be traced either.")
        copies = {path: program.copy() for path, program in programs.items()}
        check_swap(model, assemble(model, Host(host, tuple(programs)), copies), trials)
        return programs

    try:
        return attempt(())
    except CaptureError:  # a hook may hand values out of its module, which a graph would keep in
        if hooked := set(filter(is_hooked, model.modules())):
            return attempt(hooked)
        raise


def _coverage(model: nn.Module, programs: Mapping[str, Program], table: LayerTable) -> list[Event]:
    events = [
        Event(_STEP, "note", path, "traced as a region") for path, p in programs.items() if p.module_classes
    ]
    for program in programs.values():
        detail = "stays float, and is carried: its region's graph never reads it"
        events += [
            Event(_STEP, "fallback", name, detail)
            for name, x in program.carried.weights.items()
            if _is_matrix(x)
        ]
    planned = {entry.name for entry in table.layers}
    for name, tensor in outer_tensors(model, programs).items():
        if (
            isinstance(tensor, nn.Parameter)
            and _is_matrix(tensor)
            and name.removesuffix(".weight") not in planned
        ):
            detail = "stays float: only Python outside the regions reads it; eager mode may quantize it"
            events.append(Event(_STEP, "fallback", name, detail))
    return events


def _is_matrix(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and sum(size > 1 for size in tensor.shape) > 1
