"""The config of each layer in eager mode, where there is no graph to read it from."""

from __future__ import annotations

import dataclasses
import re

from torch import nn

from fxquant.analysis.quantizers import automatic_group_size
from fxquant.analysis.rules import check_patterns, matches, rule_for
from fxquant.config.algorithms import (
    AlgoConfig,
    EqualizationConfig,
    RotationConfig,
    ScalingConfig,
)
from fxquant.config.dtypes import Role
from fxquant.config.model import Config
from fxquant.config.quark_names import KV_PROJECTIONS
from fxquant.config.spec import QuantizationConfig, QuantizationSpec
from fxquant.eager.discovery import WeightSite
from fxquant.errors import ConfigError
from fxquant.ir.program import Event
from fxquant.models import hugging_face


def layer_rules(
    model: nn.Module, config: Config, sites: list[WeightSite], events: list[Event]
) -> dict[WeightSite, QuantizationConfig]:
    """The rule of each site that has anything to quantize, with "auto" group sizes settled."""
    check_patterns(config, [site.layer.name for site in sites], dict(model.named_modules()))
    if config.role_quant_config.get(Role.attention, QuantizationConfig()) != QuantizationConfig():
        raise ConfigError(
            "Eager mode cannot see attention's matrix products. Remove that rule, or use graph mode."
        )
    rulings = {site: rule_for(config, site.layer, site.classes) for site in sites}
    widths = [
        site.matrices[0].shape[1]
        for site in sites
        if site.layer.kind == "linear" and rulings[site].rule.weight
    ]
    size, rules = automatic_group_size(widths), {}
    for site, (rule, reason, pattern) in rulings.items():
        specs = {name: getattr(rule, name) for name in ("input_tensors", "output_tensors", "weight", "bias")}
        if pattern and pattern.endswith(KV_PROJECTIONS) and hugging_face.is_causal_lm(model):
            specs["output_tensors"] = None  # it is meant for the cache
        if not site.sees_inputs and (
            specs["output_tensors"] or (specs["input_tensors"] and site.layer.kind != "embedding")
        ):
            events.append(
                Event(
                    "eager",
                    "fallback",
                    site.layer.name,
                    "activations stay float: its module computes in its own way",
                )
            )
            specs["input_tensors"] = specs["output_tensors"] = None
        if specs["weight"] is None:
            events.append(Event("annotate", "skipped", site.layer.name, f"its weight stays float: {reason}"))
        if (
            specs["weight"]
            or specs["output_tensors"]
            or (specs["input_tensors"] and site.layer.kind != "embedding")
        ):
            settled = {
                n: dataclasses.replace(s, group_size=size) if s and s.group_size == "auto" else s
                for n, s in specs.items()
            }
            rules[site] = QuantizationConfig(**settled)
    if not rules and not cache_specs(model, config, sites):
        raise ConfigError(
            "Nothing in this model would be quantized: it has no layers, or all are excluded or have no spec."
        )
    return rules


def cache_specs(
    model: nn.Module, config: Config, sites: list[WeightSite]
) -> tuple[QuantizationSpec, QuantizationSpec] | None:
    """For the keys and the values. Quark's rules are read by their names."""
    rules = config.kv_cache_quant_config
    if not hugging_face.is_causal_lm(model):
        if rules:
            raise ConfigError(
                "In eager mode only a transformers causal language model has a KV cache. Leave kv_cache unset."
            )
        return None
    if isinstance(rules, QuantizationSpec):
        return rules, rules
    named = {**{p: r for p, r in config.layer_quant_config.items() if p.endswith(KV_PROJECTIONS)}, **rules}
    found = [
        next(
            (
                r.output_tensors
                for p, r in named.items()
                for s in sites
                if s.layer.name.endswith(end) and matches(p, s.layer.name)
            ),
            None,
        )
        for end in KV_PROJECTIONS
    ]
    if found[0] is not None and found[1] is not None:
        return found[0], found[1]
    if any(found) or rules:
        raise ConfigError(
            "In eager mode the KV cache needs rules for both *k_proj and *v_proj, or kv_cache='fp8' or 'int8'."
        )
    return None


def layer_algorithm(algorithm: AlgoConfig, name: str) -> AlgoConfig | None:
    """What an algorithm can do for one layer alone: nothing can be folded, so rewrites run at run time."""
    if isinstance(algorithm, EqualizationConfig):
        raise ConfigError(
            "cle moves scales between layers, which needs a graph. Leave it out, or use graph mode."
        )
    hinted = algorithm.inside_layer_modules
    if hinted and not any(re.search(rf"(^|\.){re.escape(relative)}(\.\d+)?$", name) for relative in hinted):
        return None
    if isinstance(algorithm, RotationConfig):
        return RotationConfig(r1=False, r4=True, rotation_size=algorithm.rotation_size)
    changes: dict[str, object] = {"online_scales": True} if isinstance(algorithm, ScalingConfig) else {}
    unhinted: dict[str, object] = {
        "model_decoder_layers": None,
        "scaling_layers": None,
        "inside_layer_modules": [],
        "embedding_layers": [],
    }
    return dataclasses.replace(algorithm, **unhinted, **changes)  # type: ignore[arg-type]
