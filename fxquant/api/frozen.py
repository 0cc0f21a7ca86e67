"""Finding the frozen program behind whatever the user hands over as a quantized model."""

from __future__ import annotations

from typing import Any, TypeVar

from torch import nn

from fxquant.eager.installation import EagerState, state_of
from fxquant.eager.listing import listing
from fxquant.errors import CaptureError, ExportError, InputError, warn
from fxquant.hosts.inside import Edit
from fxquant.hosts.traced import edit_of, run_of
from fxquant.hosts.whole import GraphModel
from fxquant.ir.metadata import Metadata
from fxquant.ir.program import Carried, Program
from fxquant.models.module import ProgramModule, is_lowered
from fxquant.models.quantized import QuantizedModel
from fxquant.regions import joining
from fxquant.regions.module import RegionModel, host_of
from fxquant.regions.module import edit_of as edit_of_regions
from fxquant.workflow.calibrating import Calibrating
from fxquant.workflow.catalogue import Catalogue

Given = TypeVar("Given")
_QUANTIZE_AGAIN = "Make the change in the float model, and quantize that."


def without_host(model: Given) -> Given | nn.Module:
    """The module of the one graph that runs inside the user's class. Anything else is returned as it is, and so is
    such a model that has been changed since, as the graph then no longer stands for it."""
    return run_of(model) if isinstance(model, GraphModel) and edit_of(model) is None else model


def quantized_model(model: object, step: str) -> nn.Module:
    """A program's module, a model of regions or one in eager mode; frozen or lowered."""
    model = without_host(model)
    if isinstance(model, GraphModel):
        _check_edit(edit_of(model), step)
        model = run_of(model)
    elif isinstance(model, RegionModel) and step in ("save", "export"):  # the other steps keep its modules
        _check_edit(edit_of_regions(model), step)
    if isinstance(model, Calibrating):
        raise InputError(f"fq.{step} takes a converted model. Call fq.convert on this prepared one first.")
    if isinstance(model, nn.Module) and (isinstance(model, QuantizedModel) or state_of(model)):
        return model
    raise InputError(
        f"fq.{step} takes the result of fq.quantize, fq.convert or fq.load, not a {type(model).__name__}."
    )


def _check_edit(edit: Edit | None, step: str) -> None:
    if edit is None:
        return
    if edit.changes_weights:
        raise InputError(f"fq.{step} takes the graph, but since that was traced {edit}. {_QUANTIZE_AGAIN}")
    warn(f"fq.{step} takes the graph as it was traced, though {edit}. {_QUANTIZE_AGAIN}")


def record_of(model: nn.Module) -> Program | EagerState:
    """Where a quantized model of any kind keeps its metadata, its events and what it carries."""
    if (state := state_of(model)) is not None:
        return state
    run: Any = run_of(model) if isinstance(model, GraphModel) else model
    return host_of(run).program if isinstance(run, RegionModel) else run.program


def facts_of(model: nn.Module) -> tuple[Metadata, Carried]:
    """What a quantized model of any kind knows of itself and of its source."""
    record = record_of(model)
    return record.metadata, record.carried


def frozen_model(model: object, step: str) -> nn.Module:
    model = quantized_model(model, step)
    if is_lowered(model):
        raise InputError(
            f"fq.{step} takes the model from before fq.lower: kernels keep weights in this CPU's layout."
        )
    return model


def frozen_module(
    quantized: object, step: str, *, needs_graph: bool = True, example: object = None
) -> ProgramModule | Catalogue:
    """A module with one frozen `.program`. A model of several is traced for it, or only listed where that is enough."""
    model = frozen_model(quantized, step)
    if isinstance(model, ProgramModule):
        return model
    way_out = "Export it with format='quark' or 'compressed-tensors', or to GGUF, which need no graph."
    if isinstance(model, RegionModel):
        listed, own_example = joining.listing(model), host_of(model).example
    else:
        state = state_of(model)
        assert state is not None
        if needs_graph and state.cache is not None:
            raise ExportError(
                f"fq.{step} cannot trace eager mode's quantized KV cache. Use graph mode. {way_out}"
            )
        listed, own_example = listing(model, state, as_graph=not needs_graph), state.example
    example = own_example if example is None else example
    if not needs_graph:
        return Catalogue(model, listed, example)
    try:
        return joining.traced_whole(model, listed, example)
    except CaptureError as error:
        cause = str(error).partition(". ")[0]
        if example is None:
            way_out = f"It has no example to be traced with, so try example_inputs. {way_out}"
        raise ExportError(f"fq.{step} needs one graph of this model. {cause}. {way_out}") from error
