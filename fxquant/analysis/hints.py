"""Quark's hints. They can only narrow what the graph shows, and one that contradicts it is an error.

Where a program is only a part of a model, `table` is the whole model's. A hint must then name something in that, and
may name nothing in the part.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence

from torch import fx

from fxquant.analysis.residual import ResidualStream
from fxquant.analysis.rules import near_matches
from fxquant.analysis.scale_groups import ScaleAnalysis, ScaleGroup, Sink
from fxquant.config.algorithms import AlgoConfig, RotationConfig, ScalingConfig
from fxquant.errors import ConfigError
from fxquant.ir.annotations import module_of
from fxquant.ir.layers import layer_nodes, layer_of
from fxquant.ir.program import Program
from fxquant.ir.table import LayerTable


def _modules(program: Program, table: LayerTable | None) -> list[str]:
    return list((table or program).module_classes)


def _layers(program: Program, table: LayerTable | None = None) -> list[str]:
    return [e.name for e in table.layers] if table else [layer_of(n).name for n in layer_nodes(program)]


def _hinted_paths(program: Program, table: LayerTable | None, config: AlgoConfig, relative: str) -> list[str]:
    """The module paths that a hint names. It is relative to each decoder layer."""
    prefix = (
        re.escape(config.model_decoder_layers) + r"\.\d+\." if config.model_decoder_layers else r"(.*\.)?"
    )
    names = list(dict.fromkeys([*_modules(program, table), *_layers(program, table)]))
    paths = [name for name in names if re.fullmatch(prefix + re.escape(relative), name)]
    if not paths:
        where = f" under {config.model_decoder_layers!r}" if config.model_decoder_layers else ""
        raise ConfigError(
            f"The {config.name} hint {relative!r} names no module{where}. Hints are not needed, so it can be "
            f"left out. {near_matches(relative, names)}"
        )
    return paths


def _check_modules(modules: list[str], config: AlgoConfig) -> None:
    if (blocks := config.model_decoder_layers) and blocks not in modules:
        raise ConfigError(
            f"model_decoder_layers is {blocks!r}, which is no module of this model. It is not needed, so it "
            f"can be left out. {near_matches(blocks, modules)}"
        )
    for name in config.embedding_layers:
        if not any(path == name or path.endswith(f".{name}") for path in modules):
            raise ConfigError(
                f"embedding_layers names {name!r}, which is no module of this model. Leave it out."
            )


def hinted_layers(program: Program, table: LayerTable | None, config: AlgoConfig) -> set[fx.Node] | None:
    """The layers that `inside_layer_modules` names, or None where it is not given."""
    _check_modules(_modules(program, table), config)
    if not config.inside_layer_modules:
        return None
    found: set[fx.Node] = set()
    for relative in config.inside_layer_modules:
        paths = set(_hinted_paths(program, table, config, relative))
        if paths.isdisjoint(_layers(program, table)):
            raise ConfigError(
                f"inside_layer_modules names {relative!r}, which is no layer with weights. Remove it."
            )
        found |= {node for node in layer_nodes(program) if layer_of(node).name in paths}
    return found


def hinted_groups(
    program: Program, table: LayerTable | None, config: ScalingConfig, analysis: ScaleAnalysis
) -> set[ScaleGroup] | None:
    """The groups that `scaling_layers` names, or None where it is not given."""
    _check_modules(_modules(program, table), config)
    if not config.scaling_layers:
        return None
    groups = analysis.all_groups
    by_layer = {
        layer_of(s.layer).name: (group, _producer_name(group, s)) for group in groups for s in group.sinks
    }
    found, elsewhere = set(), set(_layers(program, table)) - set(_layers(program))
    inside = {*program.module_classes, *_layers(program)}
    for entry in config.scaling_layers:
        sources = _hinted_paths(program, table, config, entry["prev_op"])
        for path in (
            path for relative in entry["layers"] for path in _hinted_paths(program, table, config, relative)
        ):
            if path in elsewhere:
                continue
            group, producer = by_layer.get(path, (None, None))
            is_fed_from_outside = group is not None and group.source is None and inside.isdisjoint(sources)
            if group is None or not (producer in sources or is_fed_from_outside):
                actual = (
                    f"it is fed by {producer or 'the input'}"
                    if group
                    else "it is no layer that can be scaled"
                )
                raise ConfigError(
                    f"scaling_layers says that {entry['prev_op']!r} feeds {path!r}, but in the graph {actual}. "
                    "Correct the hint, or leave scaling_layers out: the groups are found without it."
                )
            found.add(group)
    return found


def _producer_name(group: ScaleGroup, sink: Sink) -> str:
    """Where no weight can take the scale, a hint names the module that computes the input."""
    return group.source.name if group.source else module_of(sink.entry.all_input_nodes[0])


def check_rotation_hints(
    program: Program, table: LayerTable | None, config: RotationConfig, streams: Sequence[ResidualStream]
) -> None:
    """A stream is rotated whole or not at all, so these hints are only checked."""
    _check_modules(_modules(program, table), config)
    anywhere = dataclasses.replace(config, model_decoder_layers=None)
    for name in filter(None, (config.backbone, config.self_attn, config.mlp, config.v_proj, config.o_proj)):
        _hinted_paths(program, table, anywhere, name)
    writers = [layer_of(layer).name for stream in streams for layer in stream.writers]
    edges = [
        (module_of(norm.node), layer_of(layer).name)
        for stream in streams
        for norm in stream.norm_weights
        for layer in norm.readers
    ]

    if table is not None:  # a stream may run through several parts, so only the names can be checked
        writers = _layers(program, table)

    def fits(hint: object, path: str) -> bool:
        return bool(re.fullmatch(re.sub(r"(pre_)?layer_id", r"\\d+", re.escape(str(hint))), path))

    def reads(norm: object, layer: object) -> bool:
        if table is None:
            return any(fits(norm, module) and fits(layer, name) for module, name in edges)
        return any(fits(norm, path) for path in table.module_classes) and any(fits(layer, n) for n in writers)

    for entries in (config.scaling_layers or {}).values():
        for entry in entries if isinstance(entries, (list, tuple)) else [entries]:
            if not isinstance(entry, Mapping):
                raise ConfigError("Each rotation hint must have prev_modules, norm_module and next_modules.")
            wrong = [
                hint
                for hint in entry.get("prev_modules", ())
                if not any(fits(hint, name) for name in writers)
            ]
            wrong += [
                hint for hint in entry.get("next_modules", ()) if not reads(entry.get("norm_module"), hint)
            ]
            if wrong:
                raise ConfigError(
                    f"The rotation hint puts {wrong[0]!r} beside {entry.get('norm_module')!r} on a residual "
                    "stream, but the graph does not. Correct it, or leave scaling_layers out: it is not needed."
                )
