"""A weight's parameters, before any solver chooses its codes."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence

import torch
from torch import Tensor, fx

from fxquant.config.dtypes import ScaleRule
from fxquant.errors import ConfigError
from fxquant.ir.layers import (
    FUSED_WITH,
    SCALE_GROUP,
    Quantizer,
    kind_of,
    layer_nodes,
    layer_of,
    plan_of,
    weight_of,
)
from fxquant.ir.observer import checked_range
from fxquant.ir.program import Program
from fxquant.numerics.fitting import fit, fit_range
from fxquant.numerics.grid import Grid, QParams
from fxquant.numerics.observers import MinMaxObserver
from fxquant.numerics.range_search import Mapper, search_params
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.runs.distributed import World
from fxquant.runs.progress import progress
from fxquant.runs.resume import ResumeLog

# Between two checkpoints, at least this much is rounded, and enough to share among a machine's GPUs.
_ROUND_BYTES, _LEAST_GROUPS = 128 << 20, 8


def observed_params(weight: Tensor, quantizer: Quantizer, name: str) -> QParams:
    grid = quantizer.grid
    if weight.is_meta:
        return fit(weight, grid)
    check_weight(weight, name)
    observer = quantizer.observer_cls(grid)
    takes_extremes = type(observer).observe is MinMaxObserver.observe  # these need no copy in float32
    observer.observe(grid.rows(weight if takes_extremes else weight.float()))
    return fit_range(*checked_range(observer, grid.param_shape(weight.shape)), grid)


def check_weight(weight: Tensor, name: str) -> None:
    if not torch.stack(torch.aminmax(weight)).isfinite().all():
        raise ConfigError(
            f"The weights of {name} hold NaN or infinity. Repair the model, or exclude that layer."
        )


def weight_quantizer(node: fx.Node) -> Quantizer:
    quantizer = plan_of(node).weight
    assert quantizer is not None
    return quantizer


def scale_groups(layers: Sequence[fx.Node]) -> list[list[fx.Node]]:
    """The layers, with those together that a server fuses and that must therefore share a tensor-wide scale."""
    groups: dict[object, list[fx.Node]] = {}
    for node in layers:
        name = SCALE_GROUP.get(node) if kind_of(node) == "linear" else None
        groups.setdefault(node if name is None else (name, weight_quantizer(node)), []).append(node)
    return list(groups.values())


def may_search(quantizer: Quantizer) -> bool:
    """An observer that the user chose wins over a search."""
    observer = quantizer.observer_cls
    is_plain = issubclass(observer, MinMaxObserver) and observer.suits_dynamic
    return is_plain and observer.scale_rule is not ScaleRule.rceil


def error_power(grid: Grid, costs: Tensor | None) -> int:
    """The power of the error that a range search minimizes.

    A large weight tends to meet a large input just when its output matters. Costs are means over tokens, and hide that.
    In a long row with few bits the square would clip such weights hard, while the cube spares them.
    """
    return 3 if costs is None or (grid.scope != "group" and grid.format.bits < 8) else 2


def choose_params(
    layers: Sequence[fx.Node],
    weights: Sequence[Tensor],
    *,
    search: bool,
    costs: Tensor | None = None,
    mapper: Mapper = map,
) -> list[QParams]:
    """Parameters for one of `scale_groups`."""
    choose = functools.partial(_joint_params, layers[0], search=search, costs=costs, mapper=mapper)
    fused = FUSED_WITH.get(layers[0])
    if fused is None:
        return choose(weights)
    # Some members lie in other programs, and all must arrive at one tensor-wide scale.
    if weight_quantizer(layers[0]).grid.scope == "tensor":
        return choose([member.to(weights[0]) for member in fused])[:1] * len(weights)
    largest = max(float(member.abs().max()) for member in fused)  # NVFP4's follows from the largest value
    stand_in = torch.full_like(weights[0][:1], largest)
    return choose([stand_in, *(weight.clamp(-largest, largest) for weight in weights)])[1:]


def _joint_params(
    layer: fx.Node, weights: Sequence[Tensor], *, search: bool, costs: Tensor | None, mapper: Mapper
) -> list[QParams]:
    quantizer, name = weight_quantizer(layer), layer_of(layer).name
    joined = weights[0] if len(weights) == 1 else torch.cat(list(weights))
    if search and may_search(quantizer) and not joined.is_meta:
        check_weight(joined, name)
        params = search_params(joined, quantizer.grid, costs, error_power(quantizer.grid, costs), mapper)
    else:
        params = observed_params(joined, quantizer, name)
    if len(weights) == 1:
        return [params]
    sizes = [len(weight) for weight in weights]
    parts = [
        p.split(sizes) if p is not None and p.shape[:1] == joined.shape[:1] else [p] * len(sizes)
        for p in params
    ]
    return [QParams(*own).map(Tensor.clone) for own in zip(*parts, strict=True)]


def unsolved_layers(program: Program, solved: Container[str]) -> list[fx.Node]:
    """One layer for each weight that is planned but has no codes yet."""
    layers: dict[object, fx.Node] = {}
    for node in layer_nodes(program):
        if plan_of(node).weight and program.constant(weight_of(node)) is not None:
            layers.setdefault(weight_of(node).target, node)
    return [node for target, node in layers.items() if target not in solved]


def round_to_nearest(
    program: Program,
    layers: Sequence[fx.Node],
    device: torch.device,
    *,
    search: bool,
    world: World | None = None,
    resume: ResumeLog | None = None,
) -> dict[str, QuantizedTensor]:
    """Codes by weight. Rounding 8-bit rows loses too little for a search to pay."""

    def rounded(group: list[fx.Node]) -> dict[str, QuantizedTensor]:
        grid = weight_quantizer(group[0]).grid
        weights = [program.weight(weight_of(node)) for node in group]
        weights = [weight if weight.is_meta else weight.to(device) for weight in weights]
        chosen = choose_params(group, weights, search=search and grid.format.bits < 8)
        return {
            weight_of(node).target: QuantizedTensor.from_float(weight, grid, params)
            for node, weight, params in zip(group, weights, chosen, strict=True)
        }

    world, resume = world or World(), resume or ResumeLog()
    solved: dict[str, QuantizedTensor] = {}
    for groups in progress(_in_rounds(program, scale_groups(layers)), "Rounding weights"):
        for found in resume.step("rounded", functools.partial(world.map, rounded, groups)):
            solved |= {target: codes.map(program.stored) for target, codes in found.items()}
    return solved


def _in_rounds(program: Program, groups: list[list[fx.Node]]) -> list[list[list[fx.Node]]]:
    """The rounds must not depend on the number of processes, which may change when a run is resumed."""
    rounds: list[list[list[fx.Node]]] = []
    room = 0
    for group in groups:
        if room <= 0 and (not rounds or len(rounds[-1]) >= _LEAST_GROUPS):
            rounds.append([])
            room = _ROUND_BYTES
        rounds[-1].append(group)
        room -= sum(program.weight(weight_of(node)).nbytes for node in group)
    return rounds
