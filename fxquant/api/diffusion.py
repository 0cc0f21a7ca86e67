"""Decorators by which the API's functions take a diffusers pipeline, and work on its denoiser."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from torch import nn

from fxquant.config.presets import as_config
from fxquant.data.amounts import Amount
from fxquant.data.recorded_calls import record_calls
from fxquant.data.samples import spread
from fxquant.errors import DataError, InputError
from fxquant.inspection.report import Report
from fxquant.ir.program import Event
from fxquant.libraries import diffusers_pipelines as pipelines
from fxquant.libraries.diffusers import Diffusers
from fxquant.workflow.calibrating import Calibrating
from fxquant.workflow.deferred import Deferred

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

P = ParamSpec("P")
R = TypeVar("R")

_UNCONDITIONAL_SAMPLES = (4,)  # one run, for four pictures


def gives_pipeline(kind: type[nn.Module] | None = None) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """The result is a copy of the pipeline, with the step's results for its denoisers and its parts of this `kind`."""

    def decorate(step: Callable[P, R]) -> Callable[P, R]:
        def on_pipeline(call: inspect.BoundArguments, pipe: DiffusionPipeline) -> DiffusionPipeline:
            parts = pipelines.modules_of(pipe)
            names = [name for name in parts if kind and isinstance(parts[name], kind)]
            return pipelines.replaced(pipe, _results(step, call, names or pipelines.denoiser_names(pipe)))

        return _dispatching(step, pipelines.is_pipeline, on_pipeline)

    return decorate


def takes_pipeline(step: Callable[P, R]) -> Callable[P, R]:
    """The result is that for the pipeline's denoiser."""

    def on_pipeline(call: inspect.BoundArguments, pipe: DiffusionPipeline) -> object:
        first, *others = pipelines.denoiser_names(pipe)
        if others:
            raise InputError(f"fq.{step.__name__} takes one denoiser: pass pipe.{first} or pipe.{others[0]}.")
        result = _results(step, call, [first])[first]
        if not isinstance(result, Report):
            return result
        detail = f"is left out of this report, which is on the pipeline's {first}"
        notes = [
            Event("pipeline", "note", name, detail) for name in pipelines.modules_of(pipe) if name != first
        ]
        return replace(result, summary=replace(result.summary, events=(*result.events, *notes)))

    return _dispatching(step, pipelines.is_pipeline, on_pipeline)


def runs_pipeline(calibrate: Callable[P, R]) -> Callable[P, R]:
    """A pipeline's prepared parts learn from its runs."""

    def on_pipeline(call: inspect.BoundArguments, pipe: DiffusionPipeline) -> DiffusionPipeline:
        if not any(isinstance(part, Calibrating) for part in pipelines.modules_of(pipe).values()):
            raise InputError(
                "fq.calibrate takes the result of fq.prepare, and this pipeline has no such part."
            )
        pipelines.run(pipe, _take_samples(call.arguments))
        return pipe

    return _dispatching(calibrate, pipelines.is_pipeline, on_pipeline)


def waits_for_example(prepare: Callable[P, R]) -> Callable[P, R]:
    """A denoiser that comes with no example is traced at its first call."""

    def on_denoiser(call: inspect.BoundArguments, model: nn.Module) -> object:
        if call.arguments.get("example_inputs") is not None:
            return _called(prepare, call)
        config = as_config(call.arguments["config"])
        return Deferred(model, config, lambda example: _called(prepare, call, example_inputs=example))

    return _dispatching(prepare, Diffusers().is_denoiser, on_denoiser)


def _dispatching(
    step: Callable[P, R],
    applies: Callable[[object], bool],
    special: Callable[[inspect.BoundArguments, Any], Any],
) -> Callable[P, R]:
    """`special` takes the step's place where `applies` holds for its first argument."""
    signature = inspect.signature(step)

    @functools.wraps(step)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
        model = args[0] if args else kwargs.get(next(iter(signature.parameters)))
        return special(signature.bind(*args, **kwargs), model) if applies(model) else step(*args, **kwargs)

    return dispatch


def _called(step: Callable[..., Any], call: inspect.BoundArguments, **changes: object) -> Any:
    changed = inspect.BoundArguments(call.signature, call.arguments.copy())
    changed.apply_defaults()
    changed.arguments.update(changes)
    return step(*changed.args, **changed.kwargs)


def _results(step: Callable[..., object], call: inspect.BoundArguments, names: list[str]) -> dict[str, Any]:
    """Of the step on each named part. The samples in `data` become the calls that the pipeline makes for them."""
    call.apply_defaults()
    arguments = call.arguments
    pipes = {key: value for key, value in arguments.items() if pipelines.is_pipeline(value)}
    changes = {name: {key: getattr(pipe, name) for key, pipe in pipes.items()} for name in names}
    pipe = pipes.get("reference") or next(iter(pipes.values()))
    if traces := "config" in arguments:
        as_config(arguments["config"])  # before the long runs
    if traces and arguments.get("data", ()) is None and pipelines.is_unconditional(pipe):
        arguments["data"] = _UNCONDITIONAL_SAMPLES
    if arguments.get("data") is not None:
        for name, batches in _recorded(pipe, names, _take_samples(arguments)).items():
            changes[name]["data"] = batches
    elif traces and arguments["example_inputs"] is None and step.__name__ != "prepare":
        # Only a prepared model can wait for its first call.
        for name, batches in _recorded(pipe, names, [pipelines.shortest_run(pipe)]).items():
            changes[name]["example_inputs"] = batches[0]
    return {name: _called(step, call, **changes[name]) for name in names}


def _take_samples(arguments: dict[str, Any]) -> list[object]:
    """`samples=` counts the pipeline's runs, so it is used up here."""
    data = arguments["data"]
    found = [] if isinstance(data, str | Mapping) or not isinstance(data, Iterable) else list(data)
    if not found or any(isinstance(x, os.PathLike | str) and os.path.isfile(x) for x in found):
        raise DataError(
            "A pipeline's data is a list of prompts, of class labels, or of dicts of its keywords. "
            "For one, pass [sample]; for a file of prompts, its lines."
        )
    if (count := Amount(arguments.get("samples")).count) is None:
        return found
    arguments["samples"] = None
    return spread(found, count)


def _recorded(
    pipe: DiffusionPipeline, names: list[str], samples: Iterable[object]
) -> dict[str, list[object]]:
    with contextlib.ExitStack() as stack:
        recorded = {name: stack.enter_context(record_calls(getattr(pipe, name))) for name in names}
        pipelines.run(pipe, samples)
    if idle := [name for name in names if not recorded[name]]:
        raise DataError(f"The pipeline never called its {idle[0]}. Pass more samples, or more steps.")
    return recorded
