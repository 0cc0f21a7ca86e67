"""Which of a config's rules applies to a layer."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from fxquant.config.dtypes import Role
from fxquant.config.fields import class_name
from fxquant.config.model import Config
from fxquant.config.spec import QuantizationConfig, QuantizationSpec
from fxquant.errors import ConfigError
from fxquant.ir.layers import Layer

FLOAT = QuantizationConfig()


class Ruling(NamedTuple):
    rule: QuantizationConfig
    reason: str
    pattern: str | None = None  # the name rule that decided, if one did


def matches(pattern: str, name: str) -> bool:
    """Whether a shell pattern matches the path, or the path of a module around it. ONNX nests with "/"."""
    paths = [name, *(name[:end] for end, letter in enumerate(name) if letter in "./" and end)]
    return any(path == pattern or fnmatch.fnmatchcase(path, pattern) for path in paths)


def rule_for(config: Config, layer: Layer, classes: Sequence[str]) -> Ruling:
    """`classes` are the full names of the layer's class and its bases, the most specific first."""
    for pattern in config.exclude:
        if matches(pattern, layer.name):
            return Ruling(FLOAT, f"excluded by {pattern!r}")
    if layer.role is Role.attention:
        return Ruling(config.role_quant_config.get(Role.attention, FLOAT), "the attention role")
    for pattern, rule in config.layer_quant_config.items():
        if matches(pattern, layer.name):
            return Ruling(rule, f"the rule for {pattern!r}", pattern)
    if layer.role is not None and layer.role in config.role_quant_config:
        return Ruling(config.role_quant_config[layer.role], f"the rule for the {layer.role.name} role")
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


def check_patterns(config: Config, layers: Collection[str], modules: Iterable[str]) -> None:
    """A pattern that matches nothing is a typo, and would silently quantize the wrong layers."""
    caches = config.kv_cache_quant_config
    uses = [
        ("exclude", config.exclude, [*layers, *modules]),
        ("layer_quant_config", config.layer_quant_config, layers),
        ("kv_cache_quant_config", () if isinstance(caches, QuantizationSpec) else caches, layers),
    ]
    for field, patterns, names in uses:
        for pattern in patterns:
            if not any(matches(pattern, name) for name in names):
                raise ConfigError(
                    f"The pattern {pattern!r} in {field} matches no layer. {near_matches(pattern, layers)}"
                )


def near_matches(pattern: str, names: Collection[str]) -> str:
    word = pattern.strip("*.")

    def likeness(name: str) -> float:
        tail = ".".join(name.split(".")[-word.count(".") - 1 :])
        return max(difflib.SequenceMatcher(None, word, text).ratio() for text in (name, tail))

    nearest = sorted(dict.fromkeys(names), key=likeness, reverse=True)[:3]
    return (
        f"Patterns match whole paths, with * for any text. The nearest are {', '.join(map(repr, nearest))}."
    )
