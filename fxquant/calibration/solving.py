"""Choosing the codes of layers that share an input, from their moments."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.calibration import patches
from fxquant.calibration.rounding import choose_params, scale_groups, weight_quantizer
from fxquant.config.algorithms import (
    AdaQuantConfig,
    AdaRoundConfig,
    GPTQConfig,
    QronosConfig,
    RefitConfig,
    SolverConfig,
)
from fxquant.config.dtypes import ScaleType
from fxquant.ir.layers import kind_of
from fxquant.numerics import feedback, formats
from fxquant.numerics.feedback import Factor
from fxquant.numerics.grid import Affine, Grid, QParams
from fxquant.numerics.learned import AdaQuant, AdaRound, Learner, learn
from fxquant.numerics.moments import Moments
from fxquant.numerics.products import matmul
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.runs.team import Team

# With fewer tokens than inputs the Hessian is singular, and light damping would fit its noise.
SCARCE_DATA_DAMPING = 0.1
_REFITS_SCALES_BELOW = (
    4  # bits; it removes about 2% of the error, which is worth its time only where that is large
)
_VALUES_AT_ONCE = 1 << 22  # rounding with feedback holds about eight float32 copies of them


@dataclass
class Problem:
    """Layers with one grid and one input. `moments` stacks their output rows in order."""

    layers: Sequence[fx.Node]
    weights: Sequence[Tensor]  # float32, in the layers' own shapes
    moments: Moments
    searches: bool  # whether to search ranges
    remarks: list[str] = field(default_factory=list)  # fallbacks that the user should hear of
    team: Team = field(default_factory=Team)

    @property
    def grid(self) -> Grid:
        return weight_quantizer(self.layers[0]).grid

    @property
    def rows(self) -> list[slice]:
        sizes = [
            patches.as_stack(node, weight).shape[1]
            for node, weight in zip(self.layers, self.weights, strict=True)
        ]
        return [slice(a, b) for a, b in itertools.pairwise([0, *itertools.accumulate(sizes)])]

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        """Tensors that broadcast against the weights, as one [groups, out, in] stack."""
        parts = zip(self.layers, tensors, self.weights, strict=True)
        return torch.cat([patches.as_stack(node, x.expand(weight.shape)) for node, x, weight in parts], dim=1)

    def unstack(self, stack: Tensor) -> list[Tensor]:
        return [
            stack[:, rows].reshape(weight.shape) for rows, weight in zip(self.rows, self.weights, strict=True)
        ]

    def params(self, weights: Sequence[Tensor], column_costs: Tensor | None) -> list[QParams]:
        """Searched under the costs ([groups, 1, in]) if the problem asks for that; else the observer's."""
        chosen: dict[fx.Node, QParams] = {}
        for group in scale_groups(self.layers):
            members, costs = [weights[self.layers.index(node)] for node in group], None
            if column_costs is not None and self.searches:
                costs = column_costs / column_costs.mean(dim=2, keepdim=True).clamp(min=1e-30) + 1e-6
                if kind_of(group[0]) == "conv":
                    costs = costs.expand(-1, len(members[0]) // len(costs), -1).reshape(members[0].shape)
                costs = costs[0] if kind_of(group[0]) == "linear" else costs
            chosen |= zip(
                group,
                choose_params(group, members, search=costs is not None, costs=costs, mapper=self.team.map),
                strict=True,
            )
        return [chosen[node] for node in self.layers]

    def affine(self, params: Sequence[QParams]) -> Affine:
        spread = [
            own.spread(self.grid, weight.shape) for own, weight in zip(params, self.weights, strict=True)
        ]
        stacks: list[Any] = [
            None if parts[0] is None else self.stack(parts) for parts in zip(*spread, strict=True)
        ]
        return Affine(*stacks)

    def by_rows(self, work: Callable[[slice], Tensor]) -> Tensor:
        return torch.cat(self.row_pieces(work), dim=1)

    def row_pieces(self, work: Callable[[slice], Any]) -> list[Any]:
        """Works on the stack's rows in pieces, which the processes share. Given the Hessian, rows are independent."""
        count, values = self.rows[-1].stop, sum(weight.numel() for weight in self.weights)
        pieces = min(self.team.size * -(-values // (_VALUES_AT_ONCE * self.team.size)), count)
        rows = [slice(count * piece // pieces, count * (piece + 1) // pieces) for piece in range(pieces)]
        return self.team.map(work, rows, self.weights[0].device)

    def encoded(self, codes: Tensor, params: Sequence[QParams]) -> list[QuantizedTensor]:
        parts = zip(self.unstack(codes), params, strict=True)
        return [QuantizedTensor.from_codes(part, self.grid, own) for part, own in parts]

    def diagonal(self) -> Tensor:
        return self.moments.hessian.diagonal(dim1=1, dim2=2)[:, None]

    def factor(self, damping: Tensor, *, by_activity: bool) -> Factor | None:
        hessian, tokens = self.moments.hessian, self.moments.tokens
        is_scarce = (tokens < hessian.shape[1])[:, None]
        floor = SCARCE_DATA_DAMPING * feedback.mean_diagonal(hessian) * is_scarce
        if bool((floor > damping).any()):
            self.remarks.append(
                f"only {int(tokens.min())} tokens for {hessian.shape[1]} inputs, so the damping was raised to "
                f"{SCARCE_DATA_DAMPING:.0%}; more calibration data would help"
            )
        factor = feedback.factorize(hessian, torch.maximum(damping, floor), by_activity=by_activity)
        if factor is None:
            self.remarks.append(
                "its Hessian cannot be factorized at any damping, so it was rounded to nearest"
            )
        elif factor.extra_damping:
            self.remarks.append(
                f"its Hessian is singular, so the damping was raised by {factor.extra_damping:g}"
            )
        return factor


def solve(problem: Problem, solver: SolverConfig | None) -> list[QuantizedTensor]:
    solved = None
    if isinstance(solver, (GPTQConfig, QronosConfig)):
        solved = _by_columns(problem, solver)
    elif isinstance(solver, RefitConfig):
        solved = _refit(problem, solver)
    elif isinstance(solver, (AdaRoundConfig, AdaQuantConfig)):
        solved = _learned(problem, solver)
    return solved or nearest(problem)


def nearest(problem: Problem) -> list[QuantizedTensor]:
    params = problem.params(problem.weights, problem.diagonal())
    return [
        QuantizedTensor.from_float(w, problem.grid, own)
        for w, own in zip(problem.weights, params, strict=True)
    ]


def _by_columns(problem: Problem, config: GPTQConfig | QronosConfig) -> list[QuantizedTensor] | None:
    moments, grid = problem.moments, problem.grid
    if isinstance(config, GPTQConfig):
        damping = config.damp_percent * feedback.mean_diagonal(moments.hessian)
    else:
        damping = config.alpha * feedback.largest_eigenvalue(moments.hessian)
    factor = problem.factor(damping, by_activity=config.desc_act)
    if factor is None:
        return None
    target, first = problem.stack(problem.weights), None
    if isinstance(config, QronosConfig):
        # Qronos (Zhang et al., 2025) rounds its first column alone, then refits the rest to the float outputs.
        # Given that column, feedback from the full least-squares fit arrives at the very same weights.
        energy = factor.ordered(problem.diagonal())[:, 0]
        first = factor.ordered(target)[:, 0] + factor.ordered(moments.cross)[:, 0] / torch.where(
            energy > 0, energy, 1
        )
        target += problem.by_rows(lambda rows: factor.solve(moments.cross[:, rows]))
    params = problem.params(problem.weights, factor.column_costs())
    affine = problem.affine(params)

    def codes(rows: slice, regroup: _Regrouping | None = None) -> Tensor:
        elements = feedback.round_with_feedback(
            target[:, rows],
            factor,
            grid,
            affine.map(lambda stack: stack[:, rows]),
            block_size=config.block_size,
            first_column=None if first is None else first[:, rows],
            regroup=regroup,
        )
        return formats.encode(elements, grid.format)

    if not config.static_groups and grid.scope == "group" and not _groups_are_runs(problem):
        problem.remarks.append("its groups cannot be refitted one at a time, so they stayed static")
    if config.static_groups or not _groups_are_runs(problem):
        return problem.encoded(problem.by_rows(codes), params)
    regroup = _Regrouping(problem, factor)
    return problem.encoded(codes(slice(None), regroup), regroup.params())


def _groups_are_runs(problem: Problem) -> bool:
    """Whether each group is a run of columns whose parameters depend on no other group."""
    grid = problem.grid
    is_one_level = not grid.outer_group_size and grid.scale_type is not ScaleType.fp8_e4m3
    along_columns = kind_of(problem.layers[0]) != "conv" and grid.axes == (problem.weights[0].dim() - 1,)
    return grid.scope == "group" and is_one_level and along_columns


class _Regrouping:
    """Fits each group's parameters when its turn comes."""

    def __init__(self, problem: Problem, factor: Factor) -> None:
        self.problem, self.costs = problem, factor.column_costs()
        self.fitted: list[list[QParams]] = []

    def __call__(self, columns: Tensor, block: slice) -> Affine:
        shapes = [(*weight.shape[:-1], -1) for weight in self.problem.weights]
        weights = [
            columns[:, rows].reshape(shape) for rows, shape in zip(self.problem.rows, shapes, strict=True)
        ]
        part = dataclasses.replace(self.problem, weights=weights)
        self.fitted.append(part.params(weights, self.costs[..., block]))
        return part.affine(self.fitted[-1]).map(lambda stack: stack[..., :1])

    def params(self) -> list[QParams]:
        return [
            QParams(
                *(
                    None if parts[0] is None else torch.cat(parts, dim=-1)
                    for parts in zip(*groups, strict=True)
                )
            )
            for groups in zip(*self.fitted, strict=True)
        ]


def _refit(problem: Problem, config: RefitConfig) -> list[QuantizedTensor] | None:
    moments, grid = problem.moments, problem.grid
    mean = feedback.mean_diagonal(moments.hessian)
    # Half in proportion to each input's own energy, so that a few loud inputs do not drown the quiet ones.
    unit = (problem.diagonal()[:, 0] + mean) / 2
    move = _least_squares(problem, torch.maximum(config.ridge * unit, _scarcity(moments) * mean))
    factor = problem.factor(config.damp_percent * unit, by_activity=True)
    if factor is None or move is None:
        return None
    target = move.mul_(config.strength).add_(problem.stack(problem.weights))
    params = problem.params(problem.unstack(target), factor.column_costs())
    affine = problem.affine(params)

    scale_type = _free_scale_type(problem, params[0])

    def solved(rows: slice) -> tuple[Tensor, Tensor]:
        weight, own = target[:, rows], affine.map(lambda stack: stack[:, rows])
        elements = feedback.round_with_feedback(weight, factor, grid, own)
        for _ in range(config.sweeps):
            elements = feedback.descend(weight, elements, factor, grid, own, 1)
            if scale_type is not None:
                own = feedback.best_scales(weight, elements, factor, own, grid.group_size, scale_type)
        return formats.encode(elements, grid.format), own.scale[
            ..., :: grid.group_size or weight.shape[2]
        ].clone()

    codes, scales = (torch.cat(parts, dim=1) for parts in zip(*problem.row_pieces(solved), strict=True))
    if scale_type is not None:
        params = [
            own._replace(scale=scales[:, rows].reshape(grid.param_shape(weight.shape)).to(scale_type))
            for own, rows, weight in zip(params, problem.rows, problem.weights, strict=True)
        ]
    return problem.encoded(codes, params)


def _free_scale_type(problem: Problem, params: QParams) -> torch.dtype | None:
    """The scales' type, where each is any float and belongs to one run of a row."""
    grid, scale = problem.grid, params.scale
    is_free = _groups_are_runs(problem) and scale is not None and scale.is_floating_point()
    return scale.dtype if scale is not None and is_free and grid.format.bits < _REFITS_SCALES_BELOW else None


def _least_squares(problem: Problem, ridge: Tensor) -> Tensor | None:
    """The change to the weights that best makes up for what they miss."""
    factor = feedback.factorize(problem.moments.hessian, ridge, by_activity=False)
    return (
        None if factor is None else problem.by_rows(lambda rows: factor.solve(problem.moments.cross[:, rows]))
    )


def _scarcity(moments: Moments) -> Tensor:
    return SCARCE_DATA_DAMPING * (
        moments.hessian.shape[1] / moments.tokens.clamp(min=1)[:, None]
    ).square().clamp(max=10)


def learner_for(
    config: AdaRoundConfig | AdaQuantConfig, node: fx.Node, weight: Tensor, params: QParams
) -> Learner:
    grid = weight_quantizer(node).grid
    if isinstance(config, AdaRoundConfig):
        return AdaRound(weight, grid, params)
    return AdaQuant(weight, grid, params, learns_scale="scale_group" not in node.meta)


def _learned(problem: Problem, config: AdaRoundConfig | AdaQuantConfig) -> list[QuantizedTensor] | None:
    """The layer's error is quadratic, so each step takes its exact gradient over all the data at once."""
    start, plain = problem.stack(problem.weights), nearest(problem)
    hessian = problem.moments.hessian.clone()
    hessian.diagonal(dim1=1, dim2=2).add_(
        (0.01 + _scarcity(problem.moments)) * feedback.mean_diagonal(hessian)
    )
    moments = dataclasses.replace(problem.moments, hessian=hessian)

    def change(solved: Sequence[QuantizedTensor]) -> Tensor:
        return problem.stack([codes.dequantize() for codes in solved]) - start

    unit = float((matmul(change(plain), hessian) * change(plain)).sum())
    if not unit > 0:
        return plain

    def loss(weights: list[Tensor]) -> Tensor:
        stack = problem.stack(weights)
        slope = matmul(stack.detach() - start, hessian).sub_(moments.cross).mul_(2 / unit)
        return (stack * slope).sum()  # not the error itself, but it has the error's gradient

    parts = zip(problem.layers, problem.weights, plain, strict=True)
    learners = [learner_for(config, node, weight, codes.params) for node, weight, codes in parts]
    learned = learn(learners, loss, config.iterations, config.learning_rate)
    if not moments.error(change(learned)) < moments.error(change(plain)):
        problem.remarks.append("learning did not beat rounding to nearest, which was kept")
        return plain
    return learned
