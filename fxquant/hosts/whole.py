"""The result for a model that traces whole."""

from __future__ import annotations

import copy
import functools
from typing import Any, Self, cast

from torch import Tensor, fx, jit, nn

from fxquant import libraries
from fxquant.compat.torch_api import call_settings, is_compiled, is_hooked
from fxquant.errors import InputError, LoadError, first_line, warn
from fxquant.hosts.caches import caches_in
from fxquant.hosts.copying import Whole, weightless_copy
from fxquant.hosts.inside import IN_PYTHON, place_of
from fxquant.hosts.parts import own_class
from fxquant.hosts.traced import Traced, answer, install, instead, run_of
from fxquant.ir.program import Program
from fxquant.models import hugging_face
from fxquant.models.float_model import module_classes
from fxquant.models.module import ProgramModule
from fxquant.models.quantized import QuantizedModel

_CONFIGS = ("config", "generation_config")


class GraphModel(Traced, QuantizedModel):
    """It also has the attributes of its program's module, where the user's class has none of that name."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or not hasattr(run_of(self), name):
                raise
        return getattr(run_of(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _CONFIGS:
            _share_configs(self)

    def _fxquant_restored(self) -> Self:
        _share_configs(self)
        return super()._fxquant_restored()

    def extra_repr(self) -> str:
        return "\n".join(filter(None, ["quantized, as one graph", run_of(self).extra_repr()]))


def _share_configs(model: GraphModel) -> None:
    own, run = vars(model), vars(run_of(model))
    run.update({name: own[name] for name in _CONFIGS if name in own and name in run})


class GeneratingModel(GraphModel):
    """The graph has its own `generate`, which keeps the state on kernels."""

    def generate(self, *args: object, **kwargs: Any) -> Any:
        if (streamer := kwargs.get("streamer")) is not None:
            streamer = kwargs["streamer"] = _Streamer(streamer)

        _share_hooks(self)

        def python() -> object:
            if streamer is not None:
                streamer.start_again()
            return own_class(self).generate(self, *args, **kwargs)

        return answer(self, lambda: run_of(self).generate(*args, **kwargs), python, [*args, *kwargs.values()])


def _share_hooks(model: GraphModel) -> None:
    """The graph's `generate` calls its own module at each step, which must run the model's hooks and wrappers."""
    run = vars(run_of(model))
    run.update(call_settings(model))
    run.pop("forward", None)
    if "forward" in vars(model):
        run["forward"] = model.forward


class _Streamer:
    """`generate` streams the prompt before it calls the graph, which may then refuse."""

    def __init__(self, streamer: Any) -> None:
        self._streamer, self._sent, self._repeated = streamer, 0, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)

    def start_again(self) -> None:
        if self._sent > 1:
            raise InputError("New tokens have been streamed already.")
        self._repeated = self._sent

    def put(self, tokens: Tensor) -> None:
        self._sent += 1
        if self._sent > 2 * self._repeated:
            self._streamer.put(tokens)


class CalledModel(GraphModel):
    """For a class with a `__call__` of its own. The graph holds that, and so cannot stand for `forward`."""

    def __call__(self, *args: object, **kwargs: object) -> Any:
        python = functools.partial(super().__call__, *args, **kwargs)
        if is_hooked(self):  # they run inside the class's `__call__`
            return instead(self, python, caches_in([args, kwargs]), "it has a new hook")
        return answer(self, lambda: self._fxquant_run_graph(*args, **kwargs), python, [args, kwargs])

    def forward(self, *args: object, **kwargs: object) -> Any:
        python = functools.partial(own_class(self).forward, self, *args, **kwargs)
        if place_of(self).inside in IN_PYTHON.get():
            return python()
        return instead(
            self, python, caches_in([args, kwargs]), "its graph is that of `__call__`, not of `forward`"
        )


def hosted(model: object, run: ProgramModule) -> QuantizedModel:
    """A copy of the float `model` that runs `run`. What has no Python of its own gives `run` itself."""
    if (
        not isinstance(model, nn.Module)
        or isinstance(model, fx.GraphModule | jit.ScriptModule)
        or is_compiled(model)
    ):
        return run
    # A subclass's own generate() must run, and calls the graph at each step.
    generates = hasattr(run, "generate") and own_class(model).generate.__module__.startswith("transformers.")
    kind = GraphModel if type(model).__call__ is nn.Module.__call__ else CalledModel
    try:
        shell, shared = weightless_copy(model)
        hugging_face.forget_folder(shell)
        if "generation_config" in vars(run):
            vars(shell)["generation_config"] = run.generation_config
        host = install(shell, run, GeneratingModel if generates else kind)
    except Exception as error:
        warn(
            f"The result lacks the model's methods and attributes, as it cannot be copied: {first_line(error)}."
        )
        return run
    place_of(host).inside.shared = shared
    return host._fxquant_restored()


def with_run(model: QuantizedModel, run: ProgramModule) -> QuantizedModel:
    """A copy of what `hosted` gave, with all that was done to it, that runs `run`."""
    return copy.deepcopy(model, {id(run_of(model)): run}) if isinstance(model, GraphModel) else run


def become(model: nn.Module, result: nn.Module) -> None:
    """Makes the user's own object the `result` of quantizing it."""
    model.__class__ = type(result)
    vars(model).clear()
    if isinstance(result, GraphModel):  # its parts know their root
        Whole(result).copy_into(cast(GraphModel, model), {id(run_of(result)): run_of(result)})
    else:
        vars(model).update(vars(result))


def loaded(run: ProgramModule, model: nn.Module | None) -> QuantizedModel:
    """A saved graph in its class, which `model` supplies, or else its library builds."""
    metadata = run.program.metadata
    if model is not None:
        check_modules(run.program, model)
    elif (metadata.hf_class or metadata.library) and not metadata.is_patched:
        try:
            model = check_modules(run.program, libraries.built_from(run.program))
        except Exception as error:
            warn(
                f"The loaded model has only its graph ({first_line(error)}). For its methods, pass model= too."
            )
    return hosted(model, run)


def check_modules(program: Program, model: nn.Module) -> nn.Module:
    """Classes are compared by their names alone, as a script's module is `__main__` only while it runs."""
    saved, given = (
        {path: classes[0].rpartition(".")[2] for path, classes in table.items() if classes}
        for table in (program.module_classes, module_classes(model))
    )
    for path in (*saved, *given, *program.regions):
        if path not in given or saved.get(path) != given[path]:
            raise LoadError(
                f"The saved model has {saved.get(path, 'no module')} at {path!r}, and the float model has "
                f"{given.get(path, 'none')}"
            )
    return model
