"""Settles a config on the table of a model's layers: the rules, the group sizes and the KV cache."""

from __future__ import annotations

import dataclasses
import functools

from fxquant.analysis import quantizers
from fxquant.analysis.fitting import fit_target
from fxquant.analysis.rules import DRAFT, Ruling, check_patterns, matches, operator_rules, rule_for
from fxquant.config.dtypes import Dtype, Role
from fxquant.config.model import Config
from fxquant.config.spec import QuantizationConfig, QuantizationSpec
from fxquant.config.targets import get_target
from fxquant.errors import ConfigError
from fxquant.ir.annotations import is_inside
from fxquant.ir.layers import LayerPlan, Quantizer
from fxquant.ir.program import Event, Outcome
from fxquant.ir.table import ActivationType, CacheEntry, LayerEntry, LayerTable

_BYTES = (Dtype.int8, Dtype.uint8)


class NothingToQuantizeError(ConfigError):
    """The config leaves the whole model in float."""


def settle(table: LayerTable, config: Config) -> LayerTable:
    """Gives each entry its plan, in place, and refuses a config that does not suit the model."""
    # Only the files show whether a transformers model has draft layers, and a dry run reads none.
    modules = [*table.module_classes, *([DRAFT] if table.metadata.hf_config else [])]
    check_patterns(config, [entry.name for entry in table.layers], modules, table.operators)
    if Role.tower in config.role_quant_config and not table.metadata.towers:
        raise ConfigError(
            "The config has a rule for towers, but this is no causal language model with a tower for pictures or "
            "sound. Leave tower unset; exclude keeps any module in float."
        )
    if not plan_layers(table, config):
        found = "all its layers are excluded or have no spec"
        if not table.layers:
            found = "it has no layer with weights"
            if table.metadata.onnx is not None:
                found += " outside the nodes and subgraphs that stay as they are"
        raise NothingToQuantizeError(
            f"Nothing in this model would be quantized: {found}. fxquant quantizes linear layers, "
            "convolutions, embeddings and experts; check exclude and the rules."
        )
    return table


def plan_layers(table: LayerTable, config: Config) -> bool:
    """Plans afresh, but keeps a group size that the table has. Returns whether the rules quantize anything."""
    table.events = []
    for entry in table.layers:
        entry.scale_group, entry.why_weight_stays_float, entry.adjustments = None, None, []
    table.results = operator_rules(config, table)
    _Planner(table, config).run()
    if not table.quantized and not table.quantizes_cache:
        return False
    fit_target(table, config)
    table.events += map(functools.partial(_tower_event, table), table.metadata.towers)
    return True


def _tower_event(table: LayerTable, tower: str) -> Event:
    layers = [entry for entry in table.layers if is_inside(entry.name, [tower])]
    if count := sum(entry.is_quantized for entry in layers):
        return Event(
            "annotate", "note", tower, f"a tower, with {count} of its {len(layers)} layers quantized"
        )
    return Event("annotate", "note", tower, 'a tower, in float; tower="w8a16" or --tower w8a16 quantizes it')


class _Planner:
    def __init__(self, table: LayerTable, config: Config) -> None:
        self.table, self.config = table, config
        self.rulings = {
            entry: rule_for(config, entry.layer, entry.classes, table.metadata.towers)
            for entry in table.layers
        }
        self.group_size = table.group_size = table.group_size or quantizers.automatic_group_size(
            entry.weight.shape[quantizers.input_axis(entry.layer.kind)]
            for entry, ruling in self.rulings.items()
            if entry.weight and entry.layer.kind in ("linear", "experts") and ruling.rule.weight
        )

    def run(self) -> None:
        self._plan_caches()
        config = self.config
        is_from_onnx = self.table.metadata.onnx is not None
        if config.reduce_range_for_onnx and is_from_onnx and not get_target(config.target).sums_int8_exactly:
            self._reduce_ranges()
        for entry, ruling in self.rulings.items():
            entry.plan = self._plan(entry, ruling)

    def _record(self, outcome: Outcome, subject: str, detail: str) -> None:
        self.table.events.append(Event("annotate", outcome, subject, detail))

    def _change_rule(self, entry: LayerEntry, **specs: QuantizationSpec | None) -> None:
        ruling = self.rulings[entry]
        self.rulings[entry] = ruling._replace(rule=dataclasses.replace(ruling.rule, **specs))

    def _reduce_ranges(self) -> None:
        count = 0
        for entry, ruling in self.rulings.items():
            weight, inputs = ruling.rule.weight, ruling.rule.input_tensors
            is_byte = weight and weight.dtype is Dtype.int8 and not (weight.group_size or weight.reduce_range)
            if weight and is_byte and entry.layer.kind == "linear" and inputs and inputs.dtype in _BYTES:
                self._change_rule(entry, weight=dataclasses.replace(weight, reduce_range=True))
                count += 1
        if count:
            detail = "7-bit weights, for ONNX Runtime's fast kernel; reduce_range_for_onnx=False keeps 8"
            self._record("note", f"{count} linear layers", detail)

    def _plan(self, entry: LayerEntry, ruling: Ruling) -> LayerPlan:
        rule, name = ruling.rule, entry.name
        plan, why_float = LayerPlan(), self._why_activations_stay_float(entry, rule)
        if self._is_short_convolution(entry):
            if rule.input_tensors or rule.output_tensors:
                self._record(
                    "note", name, "activations stay float: it only mixes a few tokens of each channel"
                )
        elif why_float is None:
            plan = self._plan_activations(entry, rule.input_tensors, rule.output_tensors)
        elif rule.input_tensors or rule.output_tensors:
            self._record("fallback", name, f"activations stay float: {why_float}")
        if entry.weight is None:
            return plan
        shape, dtype = entry.weight
        if rule.bias and entry.has_bias:
            plan = dataclasses.replace(
                plan, bias=quantizers.bias_quantizer(rule.bias, dtype, self.group_size)
            )
        if rule.weight is None:
            entry.why_weight_stays_float = ruling.reason
            self._record("skipped", name, f"its weight stays float: {ruling.reason}")
            return plan
        quantizer = quantizers.weight_quantizer(
            rule.weight, entry.layer.kind, shape, dtype, self.group_size, f"the weight of {name}"
        )
        grid = quantizer.grid
        if grid.scope == "group" and (rest := shape[grid.axes[0]] % grid.group_size):
            self._record("note", name, f"its last group has {rest} values, not {grid.group_size}")
        elif rule.weight.group_size and grid.scope != "group":
            self._record("note", name, "per channel: it has too few input channels for groups")
        return dataclasses.replace(plan, weight=quantizer)

    def _is_short_convolution(self, entry: LayerEntry) -> bool:
        """A language model's depthwise one. Integers would save it nothing, and its errors enter the state."""
        is_depthwise = (
            entry.layer.kind == "conv" and entry.weight is not None and entry.weight.shape[1:-1] == (1,)
        )
        return is_depthwise and self.table.is_causal_lm and not self.config.all_operators

    def _why_activations_stay_float(self, entry: LayerEntry, rule: QuantizationConfig) -> str | None:
        is_dynamic = any(spec and spec.is_dynamic for spec in (rule.input_tensors, rule.output_tensors))
        is_conv1d = entry.layer.kind == "conv" and entry.weight is not None and len(entry.weight.shape) == 3
        if is_dynamic and is_conv1d and self.table.is_causal_lm:
            return "a dynamic scale would span its tokens, and so look ahead"
        return entry.why_activations_stay_float

    def _plan_activations(
        self, entry: LayerEntry, inputs: QuantizationSpec | None, output: QuantizationSpec | None
    ) -> LayerPlan:
        def quantizer(
            spec: QuantizationSpec | None, value: ActivationType | None, side: str, axis: int = -1
        ) -> Quantizer | None:
            if spec is None or value is None:
                return None
            features = [axis]
            if entry.weight and entry.layer.kind.startswith("conv"):
                features = list(range(1 - len(entry.weight.shape), 0))
            subject = f"the {side} of {entry.name}"
            return quantizers.activation_quantizer(spec, *value, features, self.group_size, subject)

        # Keys come transposed into the scores.
        axes = (-1, -2 if entry.name.endswith("scores") else -1)
        return LayerPlan(
            output=quantizer(output, entry.output, "output"),
            inputs=tuple(
                quantizer(inputs, x, "input", axis) for x, axis in zip(entry.inputs, axes, strict=False)
            ),
        )

    def _plan_caches(self) -> None:
        rules, caches = self.config.kv_cache_quant_config, self.table.caches
        if rules and not caches:
            raise ConfigError(
                "The config quantizes a KV cache, but this model has none: it is no causal language model "
                "with a plain key/value cache. Leave kv_cache unset."
            )
        producers = {entry for cache in caches for entry in cache.producers}
        # Quark's way: output specs on a pattern that picks out the key or value projections alone.
        general = {
            None,
            *(ruling.pattern for entry, ruling in self.rulings.items() if entry not in producers),
        }
        moved = {
            entry: spec
            for entry in producers
            if self.rulings[entry].pattern not in general
            and (spec := self.rulings[entry].rule.output_tensors)
        }
        for cache in caches:
            spec = self._cache_spec(cache, moved)
            cache.quantizer = quantizers.cache_quantizer(spec, *cache.value, cache.name) if spec else None
        for entry in moved:
            self._change_rule(entry, output_tensors=None)
        if isinstance(rules, QuantizationSpec):
            return
        for pattern in rules:
            if not any(matches(pattern, entry.name) for entry in producers):
                names = ", ".join(sorted({entry.name.rpartition(".")[2] for entry in producers}))
                raise ConfigError(f"No layer that {pattern!r} matches feeds the KV cache. These do: {names}.")

    def _cache_spec(
        self, cache: CacheEntry, moved: dict[LayerEntry, QuantizationSpec]
    ) -> QuantizationSpec | None:
        rules = self.config.kv_cache_quant_config
        if isinstance(rules, QuantizationSpec):
            return rules
        for entry in cache.producers:
            for pattern, rule in rules.items():
                if matches(pattern, entry.name):
                    return rule.output_tensors
            if entry in moved:
                return moved[entry]
        return None
