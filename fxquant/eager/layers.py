"""In eager mode each matrix is a program of its own, which takes its plan from the whole model's."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, fx, nn

from fxquant.analysis.planning import settle
from fxquant.config.algorithms import (
    AlgoConfig,
    DistillConfig,
    EqualizationConfig,
    LearnedTransformConfig,
    RangeSearchConfig,
    RefitConfig,
    RotationConfig,
    ScalingConfig,
)
from fxquant.config.dtypes import Role
from fxquant.config.model import Config
from fxquant.config.spec import QuantizationConfig
from fxquant.config.targets import get_target
from fxquant.eager.modules import ReplacedModule
from fxquant.errors import ConfigError
from fxquant.hosts.layers import Matrix, QuantizedLayer, empty_layer_program
from fxquant.ir.annotations import MODULE
from fxquant.ir.layers import Layer
from fxquant.ir.ops import aten
from fxquant.ir.program import Event, Origin, Program
from fxquant.ir.runner import Context, run_passes
from fxquant.ir.table import LayerEntry, LayerTable
from fxquant.ir.types import infer_types
from fxquant.models import as_module
from fxquant.models.module import ProgramModule
from fxquant.passes.annotate import Annotate
from fxquant.recipes import choice
from fxquant.recipes.pipeline import pipeline
from fxquant.runs.modes import ordinary
from fxquant.workflow.prepared import Prepared
from fxquant.workflow.survey import OPERATORS, Survey, WeightSite


class EagerLayer:
    """One matrix on its way from float to frozen. `table` has its entry first, then its scale group's others."""

    def __init__(
        self, site: WeightSite, index: int, weight: Tensor, table: LayerTable, config: Config
    ) -> None:
        self.site, self.index, self.table, self.config = site, index, table, config
        self.entry = table.layers[0]
        self.program = layer_program(site, self.entry.layer, weight)
        self.matrix = Matrix(self.entry.layer, tuple(weight.shape), weight.dtype, site.input_rank)
        self.annotated = run_passes(self.program.copy(), [Annotate()], Context(config, table=table))
        self.in_float = as_module(self.annotated.copy())

    def algorithms(self, *, has_data: bool) -> list[AlgoConfig]:
        algorithms = choice.algorithms_for(self.annotated, self.config, has_data=has_data)
        if self.config.algo_config == "auto":  # a preset's rewrites would all cost time at each call
            algorithms = [algorithm for algorithm in algorithms if not algorithm.is_rewrite]
        layer, site = self.entry.layer, self.site
        is_shared = len(site.origin.names) > 1  # a tied weight must stay tied
        if layer.kind == "embedding" or layer.role or is_shared or not site.sees_inputs:
            return [algorithm for algorithm in algorithms if isinstance(algorithm, RangeSearchConfig)]
        return [_for_one_layer(a) for a in algorithms if _is_hinted(a, layer.name)]

    def prepared(self, algorithms: Sequence[AlgoConfig] = ()) -> Prepared:
        config = Config(algo_config=list(algorithms), target=self.config.target, seed=self.config.seed)
        _, steps = pipeline(config).cut(before="annotate")  # one operator needs no canonicalizing
        context = Context(config, table=self.table)
        return Prepared(
            run_passes(self.program.copy(), steps.prepare, context, announces=False), config, steps
        )

    def module(self, run: ProgramModule) -> QuantizedLayer:
        return layer_module(self.site, self.matrix, run)


def layer_module(site: WeightSite, matrix: Matrix, run: ProgramModule) -> QuantizedLayer:
    return ReplacedModule(matrix, run, site.owner) if site.replaces_owner else QuantizedLayer(matrix, run)


def settle_eagerly(found: Survey, config: Config) -> None:
    """Settles the survey's table, within what can be done without a graph."""
    _check(config)
    for site in found.sites:
        if site.entry.inputs and not site.sees_inputs:
            site.entry.why_activations_stay_float = "its module computes in its own way"
    events = settle(found.table, config).events
    for name in found.other_matrices:
        events.append(Event("eager", "skipped", name, "stays float: no layer is known to read it"))
    for site in found.sites:
        if site.entry.plan.bias and not site.replaces_owner:
            site.entry.plan = dataclasses.replace(site.entry.plan, bias=None)
            events.append(Event("eager", "note", site.entry.name, "its module adds its bias, in float"))
    if config.effort == "max":
        detail = "it only solves for longer, since gradients from the model's output need a graph"
        events.append(Event("eager", "fallback", "the effort 'max'", detail))
    for algorithm in config.algorithms:
        if not any(_is_hinted(algorithm, entry.name) for entry in found.table.quantized):
            raise ConfigError(
                f"The inside_layer_modules of {algorithm.name} name no layer. Leave the hint out."
            )
        if algorithm.is_rewrite:
            detail = "with no graph nothing can be folded, so it runs before each layer at run time"
            events.append(Event("eager", "fallback", algorithm.name, detail))


def eager_layers(found: Survey, config: Config) -> list[EagerLayer]:
    """The matrices that the survey's settled table quantizes."""
    layers, groups = [], found.table.scale_groups()
    for site in (site for site in found.sites if site.entry.is_quantized):
        others = [entry for entry in groups.get(site.entry.scale_group or "", []) if entry is not site.entry]
        for index, (entry, weight) in enumerate(matrices(site)):
            table = LayerTable([entry, *others], weights=found.table.weights)
            layers.append(EagerLayer(site, index, weight, table, config))
    # A call reaches one expert's matrices before the next expert's.
    places = {site.owner: place for place, site in enumerate(found.sites)}
    return sorted(layers, key=lambda layer: (places[layer.site.owner], layer.index))


def _check(config: Config) -> None:
    if config.role_quant_config.get(Role.attention, QuantizationConfig()) != QuantizationConfig():
        raise ConfigError(
            "Eager mode cannot see attention's matrix products. Remove that rule, or use graph mode."
        )
    for algorithm in config.algorithms:
        if isinstance(algorithm, EqualizationConfig):
            raise ConfigError(
                "cle moves scales between layers, which needs a graph. Leave it out, or use graph mode."
            )
        is_trained = isinstance(algorithm, RefitConfig) and (algorithm.fisher or algorithm.steps)
        if isinstance(algorithm, DistillConfig | LearnedTransformConfig) or is_trained:
            raise ConfigError(
                f"{algorithm.name} takes gradients through the model, which needs a graph. Use graph mode."
            )
        if algorithm.is_rewrite and not config.runs_online_ops:
            way_out = "Leave it out, or use graph mode."
            get_target(config.target).refuse(algorithm.name, "in eager mode it adds operators", way_out)


def _is_hinted(algorithm: AlgoConfig, name: str) -> bool:
    hints = algorithm.inside_layer_modules
    return not hints or any(re.search(rf"(^|\.){re.escape(hint)}(\.\d+)?$", name) for hint in hints)


def _for_one_layer(algorithm: AlgoConfig) -> AlgoConfig:
    """Nothing can be folded, so rewrites run at run time. The hints have been followed already."""
    if isinstance(algorithm, RotationConfig):
        return RotationConfig(r1=False, r4=True, rotation_size=algorithm.rotation_size)
    if isinstance(algorithm, ScalingConfig):
        algorithm = dataclasses.replace(algorithm, online_scales=True)
    return dataclasses.replace(
        algorithm,
        model_decoder_layers=None,
        scaling_layers=None,
        inside_layer_modules=[],
        embedding_layers=[],
    )


def matrices(site: WeightSite) -> Iterator[tuple[LayerEntry, Tensor]]:
    """A stack of experts runs as one linear layer for each."""
    entry, weight = site.entry, site.weight.contiguous() if site.origin.transposed else site.weight
    if entry.layer.kind != "experts":
        yield entry, weight
        return
    plan = entry.plan
    if plan.weight is not None:
        plan = dataclasses.replace(
            plan, weight=dataclasses.replace(plan.weight, grid=plan.weight.grid.of_one_expert())
        )
    for index, matrix in enumerate(weight):
        yield dataclasses.replace(entry, layer=Layer(f"{entry.name}.{index}", "linear"), plan=plan), matrix


def layer_program(site: WeightSite, layer: Layer, weight: Tensor) -> Program:
    """Of the site's one operator, with this weight."""
    shape = site.entry.inputs[0].shape if site.entry.inputs and site.entry.inputs[0] else (None,)
    reach = max(weight.shape[2:], default=1) * max(getattr(site.owner, "dilation", (1,)))
    program = empty_layer_program(torch.int64 if layer.kind == "embedding" else weight.dtype, shape, reach)
    x, output = program.placeholders[0], program.output_node

    def add(name: str, value: Tensor | None) -> fx.Node | None:
        origin = Origin((f"{layer.name}.{name}",))
        return None if value is None else program.add_weight(name, ordinary(value), origin)

    bias = getattr(site.owner, "bias", None) if site.replaces_owner else None
    target, args = _call(site.owner, layer, x, add("weight", weight), add("bias", bias))
    output.args = ([node := program.insert_before(output, target, *args)],)
    MODULE.set(node, layer.name)
    infer_types(program)
    return program


def _call(
    owner: nn.Module, layer: Layer, x: fx.Node, weight: fx.Node | None, bias: fx.Node | None
) -> tuple[fx.node.Target, tuple[fx.node.Argument, ...]]:
    if layer.kind == "embedding":
        return aten.embedding.default, (weight, x)
    if layer.kind == "linear":
        return aten.linear.default, (x, weight, bias)
    target = next(operator for cls, operator in OPERATORS.items() if isinstance(owner, cls))
    if layer.kind == "conv_transpose":
        options = ["stride", "padding", "output_padding", "groups", "dilation"]
    else:
        options = ["stride", "padding", "dilation", "groups"]
        target = target.overloadpacket.padding if isinstance(owner.padding, str) else target
    return target, (x, weight, bias, *(getattr(owner, name) for name in options))
