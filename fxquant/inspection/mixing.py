"""The choices of a mixed-precision search: which layers must choose together, and the config for a choice."""

from __future__ import annotations

import collections
import dataclasses
import glob
import math
import warnings
from collections.abc import Mapping, Sequence

from torch import fx

from fxquant.analysis.layer_table import layer_classes, table_of
from fxquant.analysis.planning import NothingToQuantizeError
from fxquant.analysis.rules import matches, rule_for
from fxquant.config.model import Config
from fxquant.config.spec import QuantizationConfig
from fxquant.config.targets import get_target
from fxquant.errors import ConfigError, FxQuantWarning, warn
from fxquant.inspection.dry_run import frozen_shell, stored_bytes, without_values
from fxquant.inspection.summary import summarize
from fxquant.ir.layers import LayerPlan, kind_of, layer_nodes, layer_of, plan_of, weight_of
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, run_passes
from fxquant.ir.types import dtype_of, sample_shape
from fxquant.passes.annotate import Annotate


def annotated(canonical: Program, config: Config) -> Program:
    """A copy with the config's plans, as the target leaves them. What it says of them is for `prepare` to tell."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FxQuantWarning)
        return run_passes(canonical.copy(), [Annotate()], Context(config))


class Mixture:
    """A unit is a list of layers that take one candidate. A choice has a candidate's index for each unit."""

    def __init__(self, canonical: Program, candidates: Sequence[Config], *, is_asked_for: bool) -> None:
        self.meta_program = without_values(canonical)
        self.candidates: list[Config] = []
        self.plans: list[dict[str, LayerPlan]] = []  # for each candidate, by the layer's name
        refusals, usable = [], []
        for config in candidates:
            try:
                layers = layer_nodes(annotated(self.meta_program, config))
                self.plans.append({layer_of(node).name: plan_of(node) for node in layers})
                usable.append(config)
            except NothingToQuantizeError:
                self.plans.append({})
            except ConfigError as error:
                refusals.append(error)
                continue
            self.candidates.append(config)
        if len(self.candidates) < 2 or not usable:
            raise refusals[0] if refusals else _no_choice_error()
        if is_asked_for:
            for refusal in refusals:
                warn(f"A candidate was left out of the search. {refusal}")
        self.program = annotated(canonical, usable[0])
        self.units = self._units(usable[0].target)
        if not self.units:
            raise _no_choice_error()

    def options(self, node: fx.Node) -> list[LayerPlan]:
        return [plans.get(layer_of(node).name, LayerPlan()) for plans in self.plans]

    def _units(self, target: str | None) -> list[list[fx.Node]]:
        import networkx  # slow to import

        layers = [node for node in layer_nodes(self.program) if len(set(self.options(node))) > 1]
        bonds = networkx.Graph()
        for node in layers:
            bonds.add_edge(node, layer_of(node).name)
            bonds.add_edge(node, weight_of(node) if kind_of(node) else node)
        for entries in get_target(target).bound_layers(table_of([self.program])):
            networkx.add_path(bonds, [entry.name for entry in entries])
        units = ([node for node in layers if node in part] for part in networkx.connected_components(bonds))
        return [unit for unit in units if unit]

    def costs(self, *, in_bytes: bool) -> list[list[int]]:
        """For each unit and candidate, its weights' stored bytes, or the bits of their codes."""

        def cost(node: fx.Node, plan: LayerPlan) -> int:
            shape = sample_shape(weight_of(node))
            if plan.weight is None:
                return math.prod(shape) * dtype_of(weight_of(node)).itemsize * (1 if in_bytes else 8)
            grid = plan.weight.grid
            return stored_bytes(grid, shape) if in_bytes else math.prod(shape) * grid.format.bits

        return [
            [sum(cost(node, self.options(node)[index]) for node in _owners(unit)) for index in self._indices]
            for unit in self.units
        ]

    def losses(self, measured: Mapping[fx.Node, Mapping[LayerPlan, float]]) -> list[list[float]]:
        return [
            [sum(measured[node][self.options(node)[index]] for node in unit) for index in self._indices]
            for unit in self.units
        ]

    @property
    def _indices(self) -> range:
        return range(len(self.candidates))

    @property
    def parameters(self) -> int:
        return sum(math.prod(sample_shape(weight_of(node))) for unit in self.units for node in _owners(unit))

    def config(self, choice: Sequence[int]) -> Config:
        """The most frequent candidate, with a rule by name for each layer that takes another."""
        usual = self.candidates[collections.Counter(choice).most_common(1)[0][0]]
        chosen = {
            node: self.candidates[i] for unit, i in zip(self.units, choice, strict=True) for node in unit
        }
        rules: dict[str, QuantizationConfig] = {}
        # A rule covers what lies under its path, so inner layers are named too, and listed first.
        for node in sorted(layer_nodes(self.program), key=lambda node: layer_of(node).name.count(".")):
            layer = layer_of(node)
            classes = layer_classes(self.program, node, layer) if kind_of(node) else []
            rule, default = (rule_for(c, layer, classes).rule for c in (chosen.get(node, usual), usual))
            if rule != default or any(matches(pattern, layer.name) for pattern in rules):
                rules[glob.escape(layer.name)] = rule
        inner_first = dict(sorted(rules.items(), key=lambda item: -item[0].count(".")))
        own = {pattern: rule for pattern, rule in usual.layer_quant_config.items() if pattern not in rules}
        return dataclasses.replace(usual, layer_quant_config=inner_first | own)

    def nbytes(self, config: Config) -> int:
        """Of all the weights that the config leaves. This also has the target check the mixture."""
        try:
            return summarize(frozen_shell(annotated(self.meta_program, config), config)).nbytes
        except NothingToQuantizeError:
            raise ConfigError("The budget is so wide that every layer would stay float. Lower it.") from None


def _owners(unit: list[fx.Node]) -> list[fx.Node]:
    """One layer for each weight."""
    return list({weight_of(node): node for node in unit if kind_of(node)}.values())


def _no_choice_error() -> ConfigError:
    return ConfigError(
        "The candidates give every layer the same format, so there is nothing to choose. Name formats that "
        "differ, and check exclude and the rules by name, which no candidate overrides."
    )
