"""The backend of `torch.compile(model, backend="fxquant", options={"config": ...})`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from fxquant.analysis.rules import matches
from fxquant.analysis.sites import find_layers
from fxquant.api.pipeline import pipeline
from fxquant.api.prepared import Prepared
from fxquant.backends import cpu, cuda
from fxquant.backends.torch_compile import CompiledGraph
from fxquant.config.model import Config
from fxquant.config.presets import as_config
from fxquant.errors import ConfigError, DataError, suggest, warn
from fxquant.ir import ops
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, run_passes
from fxquant.passes.annotate import NothingToQuantizeError
from fxquant.passes.canonicalize import Canonicalize

_OPTIONS = ("config", "round_activations")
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
    lower = cpu.lower_program if program.device.type == "cpu" else cuda.lower_program
    return frozen and lower(frozen, round_activations=options.get("round_activations", True))


def _freeze(program: Program, config: Config | None) -> Program | None:
    """None for a piece of the model that has nothing to quantize."""
    run_passes(program, [Canonicalize()], Context(config or Config(), device=program.device))
    names = [layer.name for layer in find_layers(program).values() if layer.kind != "matmul"]
    if not names:
        return None
    if config is None:
        raise ConfigError('A float model needs a config, as in options={"config": "w8a8-dynamic"}.')
    if config.kv_cache_quant_config:
        raise ConfigError(
            "torch.compile cannot quantize a KV cache. Use fq.lower(fq.quantize(model, config))."
        )
    config = _for_piece(config, names, list(program.module_classes))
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


def _for_piece(config: Config, layers: list[str], modules: list[str]) -> Config:
    """A graph break cuts a model into pieces, so a pattern that matches nothing here need not be a typo."""
    patterns = [*config.exclude, *config.layer_quant_config]
    idle = [pattern for pattern in patterns if not any(matches(pattern, name) for name in layers + modules)]
    if idle:
        warn(
            f"{', '.join(map(repr, idle))} matches no layer of the graph that holds {layers[0]!r}. "
            "After a graph break, paths start at the module whose forward was broken."
        )
    rules = {pattern: rule for pattern, rule in config.layer_quant_config.items() if pattern not in idle}
    return dataclasses.replace(
        config, exclude=[p for p in config.exclude if p not in idle], layer_quant_config=rules
    )
