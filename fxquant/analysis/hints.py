"""Quark's hints. They can only narrow what the graph shows, and one that contradicts it is an error."""

from __future__ import annotations

import re

from torch import fx

from fxquant.analysis.rules import near_matches
from fxquant.config.algorithms import AlgoConfig
from fxquant.errors import ConfigError
from fxquant.ir.layers import layer_nodes
from fxquant.ir.program import Program


def hinted_paths(program: Program, config: AlgoConfig, relative: str) -> list[str]:
    """The module paths that a hint names. It is relative to each decoder layer."""
    prefix = (
        re.escape(config.model_decoder_layers) + r"\.\d+\." if config.model_decoder_layers else r"(.*\.)?"
    )
    names = list(
        dict.fromkeys([*program.module_classes, *(n.meta["layer"].name for n in layer_nodes(program))])
    )
    paths = [name for name in names if re.fullmatch(prefix + re.escape(relative), name)]
    if not paths:
        where = f" under {config.model_decoder_layers!r}" if config.model_decoder_layers else ""
        raise ConfigError(
            f"The {config.name} hint {relative!r} names no module{where}. Hints are not needed, so it can be "
            f"left out. {near_matches(relative, names)}"
        )
    return paths


def check_modules(program: Program, config: AlgoConfig) -> None:
    for path in filter(None, [config.model_decoder_layers]):
        if path not in program.module_classes:
            raise ConfigError(
                f"model_decoder_layers is {path!r}, which is no module of this model. It is not needed, so it "
                f"can be left out. {near_matches(path, list(program.module_classes))}"
            )
    for name in config.embedding_layers:
        if not any(path == name or path.endswith(f".{name}") for path in program.module_classes):
            raise ConfigError(
                f"embedding_layers names {name!r}, which is no module of this model. Leave it out."
            )


def hinted_layers(program: Program, config: AlgoConfig) -> set[fx.Node] | None:
    """The layers that `inside_layer_modules` names, or None where it is not given."""
    check_modules(program, config)
    if not config.inside_layer_modules:
        return None
    found: set[fx.Node] = set()
    for relative in config.inside_layer_modules:
        paths = set(hinted_paths(program, config, relative))
        layers = {node for node in layer_nodes(program) if node.meta["layer"].name in paths}
        if not layers:
            raise ConfigError(
                f"inside_layer_modules names {relative!r}, which is no layer with weights. Remove it."
            )
        found |= layers
    return found
