"""The backend of `torch.compile(model, backend="fxquant", options={"config": ...})`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from fxquant.analysis.layers import find_layers
from fxquant.analysis.planning import NothingToQuantizeError
from fxquant.analysis.rules import matches
from fxquant.backends import cpu, gpu
from fxquant.compat import torch_api
from fxquant.config.model import Config
from fxquant.config.presets import as_config
from fxquant.errors import ConfigError, DataError, InputError, suggest
from fxquant.frontends.dynamo.compiled_graph import CompiledGraph
from fxquant.ir import ops
from fxquant.ir.program import Program, argument
from fxquant.ir.runner import Context, run_passes
from fxquant.passes.canonicalize import Canonicalize
from fxquant.recipes.pipeline import pipeline
from fxquant.workflow.prepared import Prepared

_OPTIONS = ("config", "round_activations")
# Operators' arguments that turn training on, and those that then give it something to do.
_TRAINING_FLAGS = ("train", "training", "use_input_stats")
_TRAINING_WORK = ("p", "dropout", "dropout_p", "running_mean", "upper")
_CALIBRATE_FIRST = (
    "Calibrate first, with quantized = fq.quantize(model, config, data), and then call "
    'fq.lower(quantized) or torch.compile(quantized, backend="fxquant").'
)


def backend(module: fx.GraphModule, example_inputs: Sequence[Any], options: Any = None) -> CompiledGraph:
    """The work waits for the first call, whose errors Dynamo does not wrap in its own."""
    return CompiledGraph(module, functools.partial(_compile, options or {}))


def _compile(options: Mapping[str, Any], program: Program) -> Program | None:
    for name in options.keys() - set(_OPTIONS):
        raise ConfigError(
            f"Unknown option {name!r}; choose from {', '.join(_OPTIONS)}.{suggest(name, _OPTIONS)}"
        )
    config = None if options.get("config") is None else as_config(options["config"])
    is_frozen = any(program.calls(ops.dequantize_weight, ops.quantize, ops.fake_quantize))
    frozen = program if is_frozen else _freeze(program, config)
    lower = cpu.lower_program if program.device.type == "cpu" else gpu.lower_program
    return frozen and lower(frozen, round_activations=options.get("round_activations", True))


def _freeze(program: Program, config: Config | None) -> Program | None:
    """None for a piece of the model that has nothing to quantize."""
    run_passes(program, [Canonicalize()], Context(config or Config(), device=program.device))
    names = [layer.name for layer in find_layers(program).values() if layer.kind != "matmul"]
    if not names:
        return None
    _refuse_training(program)
    if config is None:
        raise ConfigError('A float model needs a config, as in options={"config": "w8a8-dynamic"}.')
    if config.kv_cache_quant_config:
        raise ConfigError(
            "torch.compile cannot quantize a KV cache. Use fq.lower(fq.quantize(model, config))."
        )
    config = _for_piece(config, names, program)
    steps = pipeline(config)
    try:
        run_passes(program, steps.prepare, Context(config, device=program.device))
        return Prepared(program, config, steps).finish(program.device, None)
    except NothingToQuantizeError:
        return None
    except DataError as error:
        raise DataError(
            f"This scheme needs calibration data, and torch.compile has none. {_CALIBRATE_FIRST}"
        ) from error


def _refuse_training(program: Program) -> None:
    for node in program.graph.nodes:
        names = set(torch_api.parameter_names(node.target))
        values = {name: argument(node, name) for name in names & {*_TRAINING_FLAGS, *_TRAINING_WORK}}
        is_on = all(values.get(name, True) for name in _TRAINING_FLAGS)
        is_marked = "dropout_p" in values or not names.isdisjoint(_TRAINING_FLAGS)
        if is_marked and is_on and any(values.get(name) for name in _TRAINING_WORK):
            raise InputError(
                f"The model runs {node.target} in training mode, and a quantized model is for inference. "
                "Call model.eval() first."
            )


def _for_piece(config: Config, layers: list[str], program: Program) -> Config:
    """A graph break cuts a model into pieces, so a pattern that matches nothing here need not be a typo."""
    patterns, here = [*config.exclude, *config.layer_quant_config], [*layers, *program.module_classes]
    idle = [pattern for pattern in patterns if not any(matches(pattern, name) for name in here)]
    known = program.metadata.paths_in_model or here
    for pattern in idle:
        if not any(matches(pattern, name) for name in known):
            raise ConfigError(
                f"{pattern!r} matches nothing in the model that holds {layers[0]!r}.{suggest(pattern, known)} "
                "If it names a layer of another model, compile each model with its own config."
            )
    rules = {pattern: rule for pattern, rule in config.layer_quant_config.items() if pattern not in idle}
    return dataclasses.replace(
        config, exclude=[p for p in config.exclude if p not in idle], layer_quant_config=rules
    )
