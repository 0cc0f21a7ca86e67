"""Decorators by which the API's functions take a diffusers pipeline, and work on its denoiser."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from torch import nn

from fxquant.config.presets import as_config
from fxquant.data.recorded_calls import record_calls
from fxquant.errors import DataError, InputError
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
        return _results(step, call, [first])[first]

    return _dispatching(step, pipelines.is_pipeline, on_pipeline)


def runs_pipeline(calibrate: Callable[P, R]) -> Callable[P, R]:
    """A pipeline's prepared parts learn from its runs."""

    def on_pipeline(call: inspect.BoundArguments, pipe: DiffusionPipeline) -> DiffusionPipeline:
        if not any(isinstance(part, Calibrating) for part in pipelines.modules_of(pipe).values()):
            raise InputError(
                "fq.calibrate takes the result of fq.prepare, and this pipeline has no such part."
            )
        pipelines.run(pipe, call.arguments["data"])
        return pipe

    return _dispatching(calibrate, pipelines.is_pipeline, on_pipeline)


def waits_for_example(prepare: Callable[P, R]) -> Callable[P, R]:
    """A denoiser that comes with no example is traced at its first call."""

    def on_denoiser(call: inspect.BoundArguments, model: nn.Module) -> object:
        if call.arguments.get("example_inputs") is not None:
            return _called(prepare, call)
        as_config(call.arguments["config"])
        return Deferred(model, lambda example: _called(prepare, call, example_inputs=example))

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
    if takes_config := "config" in call.arguments:
        as_config(call.arguments["config"])  # before the long runs
    pipes = {key: value for key, value in call.arguments.items() if pipelines.is_pipeline(value)}
    changes = {name: {key: getattr(pipe, name) for key, pipe in pipes.items()} for name in names}
    pipe, data = pipes.get("reference") or next(iter(pipes.values())), call.arguments.get("data")
    if data is None and takes_config and "data" in call.arguments and pipelines.is_unconditional(pipe):
        data = _UNCONDITIONAL_SAMPLES
    if data is not None:
        for name, batches in _recorded(pipe, names, data).items():
            changes[name]["data"] = batches
    elif takes_config and call.arguments["example_inputs"] is None:
        for name, batches in _recorded(pipe, names, [pipelines.shortest_run(pipe)]).items():
            changes[name]["example_inputs"] = batches[0]
    return {name: _called(step, call, **changes[name]) for name in names}


def _recorded(
    pipe: DiffusionPipeline, names: list[str], samples: Iterable[object]
) -> dict[str, list[object]]:
    with contextlib.ExitStack() as stack:
        recorded = {name: stack.enter_context(record_calls(getattr(pipe, name))) for name in names}
        pipelines.run(pipe, samples)
    if idle := [name for name in names if not recorded[name]]:
        raise DataError(f"The pipeline never called its {idle[0]}. Pass more samples, or more steps.")
    return recorded
