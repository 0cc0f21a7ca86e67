"""The backend of `torch.compile(model, backend="fxquant", options={"config": ...})`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx, nn

from fxquant.analysis.layers import find_layers
from fxquant.backends.lowering.target import target_on
from fxquant.compat import torch_api
from fxquant.config.model import Config
from fxquant.config.presets import as_config
from fxquant.errors import ConfigError, DataError, InputError, suggest
from fxquant.frontends.dynamo.compiled_graph import CompiledGraph
from fxquant.ir import ops
from fxquant.ir.program import Program, argument
from fxquant.ir.runner import Context, run_passes
from fxquant.recipes.pipeline import canonical, pipeline
from fxquant.workflow.pieces import table_for
from fxquant.workflow.prepared import Prepared

_OPTIONS = ("config", "round_activations")
# Operators' arguments that turn training on, and those that then give it something to do.
_TRAINING_FLAGS = ("train", "training", "use_input_stats")
_TRAINING_WORK = ("p", "dropout", "dropout_p", "running_mean", "upper")
_CALIBRATE_FIRST = (
    "Calibrate first, with quantized = fq.quantize(model, config, data), and then call "
    'fq.lower(quantized) or torch.compile(quantized, backend="fxquant").'
)


def backend(
    module: fx.GraphModule, example_inputs: Sequence[object], options: Mapping[str, Any] | None = None
) -> CompiledGraph:
    """The work waits for the first call, whose errors Dynamo does not wrap in its own."""
    return CompiledGraph(module, functools.partial(_compile, options or {}))


def _compile(options: Mapping[str, Any], program: Program, model: nn.Module | None) -> Program | None:
    if unknown := options.keys() - set(_OPTIONS):
        name = min(unknown)
        raise ConfigError(
            f"Unknown option {name!r}; choose from {', '.join(_OPTIONS)}.{suggest(name, _OPTIONS)}"
        )
    config = None if options.get("config") is None else as_config(options["config"])
    is_frozen = any(program.calls(ops.dequantize_weight, ops.quantize, ops.fake_quantize))
    frozen = program if is_frozen else _freeze(program, model, config)
    if frozen is None:
        return None
    rounds = options.get("round_activations", True)
    return target_on(frozen.device).lower_program(frozen, round_activations=rounds)


def _freeze(program: Program, model: nn.Module | None, config: Config | None) -> Program | None:
    """None for a piece of the model that has nothing to quantize."""
    training = next(filter(_is_training, program.graph.nodes), None)
    canonical(program, config or Config())
    layers = find_layers(program).values()
    if all(layer.kind == "matmul" for layer in layers):
        return None
    if training is not None:
        raise InputError(
            f"The model runs {training.target} in training mode, and a quantized model is for inference. "
            "Call model.eval() first."
        )
    if config is None:
        raise ConfigError('A float model needs a config, as in options={"config": "w8a8-dynamic"}.')
    if config.kv_cache_quant_config:
        raise ConfigError(
            "torch.compile cannot quantize a KV cache. Use fq.lower(fq.quantize(model, config))."
        )
    table = table_for(program, model, config)
    if not any(entry and entry.is_quantized for entry in table.look_up(layers)):
        return None
    _, steps = pipeline(config).cut(before="annotate")
    try:
        run_passes(program, steps.prepare, Context(config, table=table, device=program.device))
        return Prepared(program, config, steps).finish(program.device, None)
    except DataError as error:
        raise DataError(
            f"This scheme needs calibration data, and torch.compile has none. {_CALIBRATE_FIRST}"
        ) from error


def _is_training(node: fx.Node) -> bool:
    names = set(torch_api.parameter_names(node.target))
    values = {name: argument(node, name) for name in names & {*_TRAINING_FLAGS, *_TRAINING_WORK}}
    is_on = all(values.get(name, True) for name in _TRAINING_FLAGS)
    is_marked = "dropout_p" in values or not names.isdisjoint(_TRAINING_FLAGS)
    return is_marked and is_on and any(values.get(name) for name in _TRAINING_WORK)
