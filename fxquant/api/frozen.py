"""Finding the frozen program behind whatever the user hands over as a quantized model."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import nn

from fxquant import frontends
from fxquant.config.model import Config
from fxquant.eager.catalogue import Catalogue
from fxquant.eager.installation import EagerState, state_of
from fxquant.eager.prepared import EagerPrepared
from fxquant.errors import CaptureError, ExportError, InputError
from fxquant.ir.annotations import module_of
from fxquant.ir.layers import LAYER, kind_of
from fxquant.ir.runner import Context, run_passes
from fxquant.models import as_module
from fxquant.models.module import ProgramModule
from fxquant.passes.canonicalize import Canonicalize
from fxquant.workflow.prepared import Prepared

# The child under which `ModelQuantizer` keeps a frozen graph inside the user's own model.
ADOPTED = "fxquant_model"


def without_host(model: Any) -> Any:
    """The frozen graph that `ModelQuantizer` put into a model; anything else is returned as it is."""
    return model._modules.get(ADOPTED, model) if isinstance(model, nn.Module) else model


def quantized_model(model: Any, step: str) -> Any:
    """A program's module, frozen or lowered, or a model in eager mode."""
    model = without_host(model)
    if isinstance(model, (Prepared, EagerPrepared)):
        raise InputError(f"fq.{step} takes a converted model. Call fq.convert on this prepared one first.")
    if not isinstance(model, ProgramModule) and state_of(model) is None:
        raise InputError(
            f"fq.{step} takes the result of fq.quantize, fq.convert or fq.load, not a {type(model).__name__}."
        )
    return model


def frozen_module(model: Any, step: str, *, needs_graph: bool = True, example: Any = None) -> Any:
    """A module with a frozen `.program`. An eager model is traced for it, or only listed where that is enough."""
    model = quantized_model(model, step)
    state = state_of(model)
    if any(event.outcome in ("kernel", "simulation") for event in (state or model.program).events):
        raise InputError(
            f"fq.{step} takes the model from before fq.lower: kernels keep weights in this CPU's layout."
        )
    if state is None:
        return model
    return (
        _traced(model, state, step, example)
        if needs_graph
        else Catalogue(model, state, stacks_experts=True, example=example)
    )


def _traced(model: nn.Module, state: EagerState, step: str, example: Any) -> ProgramModule:
    way_out = "Export it with format='quark' or 'compressed-tensors', or to GGUF, which need no graph."
    if state.cache is not None:
        raise ExportError(
            f"fq.{step} cannot trace eager mode's quantized KV cache. Use graph mode. {way_out}"
        )
    try:
        program = frontends.capture(model, state.example if example is None else example, holds_programs=True)
    except CaptureError as error:
        cause = str(error).partition(". ")[0]
        raise ExportError(f"fq.{step} needs this eager model's graph. {cause}. {way_out}") from error
    paths = {module: path for path, module in model.named_modules()}
    layers = {paths[layer]: layer.matrix.layer for _, _, own in state.layers for layer in own}
    run_passes(program, [Canonicalize()], Context(Config()))
    for node in filter(kind_of, program.graph.nodes):
        if layer := layers.get(module_of(node).removesuffix(".run")):
            LAYER.set(node, layer)
    program.carried = dataclasses.replace(state.carried, weights=program.carried.weights)
    program.events = list(state.events)
    program.metadata.config = state.metadata.config
    return as_module(program)
