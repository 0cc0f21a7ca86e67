"""In eager mode each matrix is a program of its own, and goes through the usual passes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from torch import Tensor, nn

from fxquant.config.algorithms import AlgoConfig
from fxquant.config.model import Config
from fxquant.config.spec import QuantizationConfig
from fxquant.eager.discovery import WeightSite, layer_program
from fxquant.eager.modules import QuantizedLayer, ReplacedModule
from fxquant.ir.layers import FUSED_WITH, SCALE_GROUP, layer_nodes
from fxquant.ir.runner import Context, run_passes
from fxquant.models import as_module
from fxquant.passes.annotate import Annotate
from fxquant.recipes import best
from fxquant.recipes.pipeline import pipeline
from fxquant.workflow.prepared import Prepared


class EagerLayer:
    """One matrix on its way from float to frozen."""

    def __init__(self, site: WeightSite, index: int, rule: QuantizationConfig, config: Config) -> None:
        self.site, self.index = site, index
        self.matrix, self.program = layer_program(site, index)
        self.config = Config(rule, {nn.Embedding: rule}, target=config.target, seed=config.seed)
        self.annotated = run_passes(self.program.copy(), [Annotate()], Context(self.config))
        self.in_float = as_module(self.program.copy())
        # If a server fuses it with others: the first one's name and, if they share a scale, all their weights.
        self.fused_set: str | None = None
        self.fused_with: list[Tensor] | None = None

    def prepared(self, algorithms: Sequence[AlgoConfig]) -> Prepared:
        config = dataclasses.replace(self.config, algo_config=list(algorithms))
        steps = pipeline(config)
        # Fitting to a target looks at the whole model; the exporter refuses what it cannot hold.
        front = [step for step in steps.prepare if step.name != "fit_target"]
        program = run_passes(self.program.copy(), front, Context(config), announces=False)
        if self.fused_with and not any(map(best.is_rewrite, algorithms)):  # no server runs those
            node = next(layer_nodes(program))
            SCALE_GROUP.set(node, str(self.fused_set))
            FUSED_WITH.set(node, self.fused_with)
        return Prepared(program, config, steps)

    def module(self, run: nn.Module) -> QuantizedLayer:
        site = self.site
        return (
            ReplacedModule(self.matrix, run, site.owner)
            if site.replaces_owner
            else QuantizedLayer(self.matrix, run)
        )


def by_site(modules: dict[EagerLayer, QuantizedLayer]) -> dict[WeightSite, list[QuantizedLayer]]:
    sites: dict[WeightSite, list[QuantizedLayer]] = {}
    for layer, module in modules.items():
        sites.setdefault(layer.site, []).append(module)
    return sites
