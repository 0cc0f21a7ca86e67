"""Which of a config's rules applies to a layer."""

from __future__ import annotations

import dataclasses
import difflib
import fnmatch
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from torch import nn

from fxquant.config.dtypes import QSchemeType, Role
from fxquant.config.fields import class_name
from fxquant.config.model import Config
from fxquant.config.spec import QuantizationConfig, QuantizationSpec
from fxquant.errors import ConfigError, warn
from fxquant.ir.annotations import is_inside
from fxquant.ir.layers import Layer
from fxquant.ir.table import LayerTable

FLOAT = QuantizationConfig()
DRAFT = "mtp"  # the path under which patterns find a model's draft layers


class Ruling(NamedTuple):
    rule: QuantizationConfig
    reason: str
    pattern: str | None = None  # the name rule that decided, if one did


def matches(pattern: str, name: str) -> bool:
    """Whether a shell pattern matches the path, or the path of a module around it. ONNX nests with "/"."""
    paths = [name, *(name[:end] for end, letter in enumerate(name) if letter in "./" and end)]
    return any(path == pattern or fnmatch.fnmatchcase(path, pattern) for path in paths)


def rule_for(config: Config, layer: Layer, classes: Sequence[str], towers: Sequence[str] = ()) -> Ruling:
    """`classes` are the full names of the layer's class and its bases, the most specific first."""
    for pattern in config.exclude:
        if matches(pattern, layer.name):
            return Ruling(FLOAT, f"excluded by {pattern!r}")
    if layer.role is Role.attention:
        return Ruling(config.role_quant_config.get(Role.attention, FLOAT), "the attention role")
    for pattern, rule in config.layer_quant_config.items():
        if matches(pattern, layer.name):
            return Ruling(rule, f"the rule for {pattern!r}", pattern)
    tower = config.role_quant_config.get(Role.tower, FLOAT) if is_inside(layer.name, towers) else None
    if tower == FLOAT:
        return Ruling(FLOAT, "a tower needs tower= or a name rule")
    if layer.role is not None and layer.role in config.role_quant_config:
        return Ruling(config.role_quant_config[layer.role], f"the rule for the {layer.role.name} role")
    if tower is not None and layer.kind != "embedding":
        return Ruling(tower, "the rule for the tower role")
    by_class = {
        k if isinstance(k, str) else class_name(k): r for k, r in config.layer_type_quant_config.items()
    }
    for name in classes:
        for key in (name, name.rpartition(".")[2]):
            if key in by_class:
                return Ruling(by_class[key], f"the rule for {name.rpartition('.')[2]}")
    if layer.kind == "embedding":
        return Ruling(FLOAT, "an embedding needs a name, role or type rule")
    return Ruling(config.global_quant_config, "the global rule")


def quantizes_towers(config: Config) -> bool:
    return config.role_quant_config.get(Role.tower, FLOAT) != FLOAT


def float_towers(table: LayerTable, config: Config) -> list[str]:
    """The towers in which the config quantizes nothing."""
    towers = table.metadata.towers
    ruled = [e.name for e in table.layers if rule_for(config, e.layer, e.classes, towers).rule != FLOAT]
    return [tower for tower in towers if not any(is_inside(name, [tower]) for name in ruled)]


def operator_rules(config: Config, table: LayerTable) -> dict[str, QuantizationSpec | None]:
    """By the operator's name, the spec of its result. Only a pattern that matches no layer or module names any."""
    paths, found = (
        [*(entry.name for entry in table.layers), *table.module_classes],
        dict[str, QuantizationSpec | None](),
    )
    for pattern, rule in [
        *((pattern, FLOAT) for pattern in config.exclude),
        *config.layer_quant_config.items(),
    ]:
        names = (
            []
            if any(matches(pattern, path) for path in paths)
            else _operators_named(pattern, table.operators)
        )
        spec = rule.output_tensors or rule.input_tensors
        if names and spec and (spec.is_dynamic or spec.qscheme is not QSchemeType.per_tensor):
            raise ConfigError(
                f"The rule for {pattern!r} names an operator, whose spec must be static and per_tensor."
            )
        found = dict.fromkeys(names, spec) | found
    return found


def _operators_named(pattern: str, operators: Iterable[str]) -> list[str]:
    return [name for name in operators if name == pattern or fnmatch.fnmatchcase(name, pattern)]


def check_patterns(
    config: Config, layers: Collection[str], modules: Collection[str], operators: Collection[str] = ()
) -> None:
    """A pattern that matches nothing is a typo, and would silently quantize the wrong layers."""
    caches = config.kv_cache_quant_config
    uses = [
        ("exclude", config.exclude, [*layers, *modules]),
        ("layer_quant_config", config.layer_quant_config, layers),
        ("kv_cache_quant_config", () if isinstance(caches, QuantizationSpec) else caches, layers),
    ]
    for field, patterns, names in uses:
        for pattern in patterns:
            if any(matches(pattern, name) for name in names):
                continue
            is_operators = field != "kv_cache_quant_config" and not any(
                matches(pattern, path) for path in modules
            )
            if not (is_operators and _operators_named(pattern, operators)):
                alike = [name for name in operators if name.rpartition(".")[2] == pattern]
                raise ConfigError(
                    f"The pattern {pattern!r} in {field} matches no layer. {near_matches(pattern, alike or layers)}"
                )


def without_idle_excludes(config: Config, model: nn.Module) -> Config:
    """As in Quark, where one list serves many models, a pattern that matches nothing is reported and dropped."""
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters(remove_duplicate=False))]
    names = [*(name for name in names if not name.endswith((".weight", ".bias"))), DRAFT]
    idle = [pattern for pattern in config.exclude if not any(matches(pattern, name) for name in names)]
    if idle:
        warn(f"No layer of this model matches {', '.join(map(repr, idle))} in exclude.")
    return dataclasses.replace(config, exclude=[pattern for pattern in config.exclude if pattern not in idle])


def near_matches(pattern: str, names: Collection[str]) -> str:
    word = pattern.strip("*.")

    def likeness(name: str) -> float:
        tail = ".".join(name.split(".")[-word.count(".") - 1 :])
        return max(difflib.SequenceMatcher(None, word, text).ratio() for text in (name, tail))

    nearest = sorted(dict.fromkeys(names), key=likeness, reverse=True)[:3]
    return (
        f"Patterns match whole paths, with * for any text. The nearest are {', '.join(map(repr, nearest))}."
    )
