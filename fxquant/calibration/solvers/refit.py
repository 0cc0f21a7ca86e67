"""The presets' solver; docs/algorithms.md describes its steps."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, fx

from fxquant.calibration.backprop import why_gradients_fail
from fxquant.calibration.block_tuning import BlockTuning
from fxquant.calibration.checkpoints import Findings
from fxquant.calibration.rounding import weight_quantizer
from fxquant.calibration.row_blocks import row_block
from fxquant.calibration.solvers.base import Solver, register_solver
from fxquant.calibration.solvers.problem import LayerProblem
from fxquant.config.algorithms import RefitConfig
from fxquant.ir.layers import kind_of, layer_of, weight_of
from fxquant.numerics import formats, gptq
from fxquant.numerics.fisher import TURNS, RowFeedback
from fxquant.numerics.gptq import Factor
from fxquant.numerics.grid import Affine, QParams, repeat_along
from fxquant.numerics.products import matmul
from fxquant.numerics.tensor import QuantizedTensor

if TYPE_CHECKING:
    from fxquant.calibration.engine import Engine

_TUNES_UP_TO_BITS = 4
# Refitting scales removes about 2% of the error, which is worth its time only where that is large.
_REFITS_SCALES_BELOW_BITS = 4
# A sampled Hessian is off by about inputs / tokens. Damping by this multiple of that does best on unseen tokens.
_SAMPLING_NOISE = 2.0


@register_solver(RefitConfig)
class Refit(Solver[RefitConfig]):
    aims_at_float = heals_stream = balances_tokens = refits_bias = improves_head = True

    def __init__(self, config: RefitConfig) -> None:
        super().__init__(config)
        # While a block that will be tuned is solved: the best of each weight's values, were it alone free.
        self.ideals: dict[fx.Node, Tensor] | None = None

    @property
    def uses_fisher(self) -> bool:
        return self.config.fisher

    def solve(self, problem: LayerProblem) -> list[QuantizedTensor] | None:
        config, moments, grid = self.config, problem.moments, problem.grid
        damping = damping_for(moments.hessian, moments.tokens, config.damp_percent)
        factor = problem.factor(damping, by_activity=True)
        if factor is None:
            return None
        move = problem.by_rows(lambda rows: factor.solve(moments.cross[:, rows]))
        target = move.mul_(config.strength).add_(problem.stack(problem.weights))
        params = problem.params(problem.unstack(target), factor.column_costs())
        scale_type = _free_scale_type(problem, params[0], takes_time=config.fisher)
        rounding = _Rounding(problem, factor, config.sweeps, scale_type)
        rounded = rounding.in_turns if any(problem.fishers) else rounding.at_once
        codes, scales = rounded(target, problem.affine(params))
        if scale_type is not None:
            params = [
                own._replace(scale=scales[:, rows].reshape(grid.param_shape(weight.shape)).to(scale_type))
                for own, rows, weight in zip(params, problem.rows, problem.weights, strict=True)
            ]
        solved = problem.encoded(codes, params)
        if self.ideals is not None:
            values = problem.stack([own.dequantize() for own in solved])
            ideal = values + factor.restored(matmul(factor.pull, factor.ordered(target - values)))
            self.ideals |= zip(map(weight_of, problem.layers), problem.unstack(ideal), strict=True)
        return solved

    def solve_block(self, engine: Engine, block: Sequence[fx.Node]) -> None:
        """With `steps`, the codes of a block of several layers are then tuned together."""
        layers = [node for node in block if node in engine.pending and _can_move(node)]
        if not self.config.steps or len(layers) < 2:
            engine.walk(block, self)
            return
        codes, detail = self._tuned(engine, block, layers)
        names = ", ".join(layer_of(node).name for node in layers)
        engine.accept(Findings(codes, {}, [], [("changed" if codes else "skipped", names, detail)]))

    def _tuned(
        self, engine: Engine, block: Sequence[fx.Node], layers: Sequence[fx.Node]
    ) -> tuple[dict[str, QuantizedTensor], str]:
        """Solves the block. Returns better codes if it finds any, and what to report."""
        main, reference = engine.sources.streams
        main.advance_to(block[0])
        reference.advance_to(block[0])
        rows = row_block(block, layers[-1], reference, engine.context.world)
        if rows is None:
            engine.walk(block, self)
            return {}, "codes not tuned: the block does not take each token or sample alone"
        ideals: dict[fx.Node, Tensor] = {}
        self.ideals = ideals
        try:
            engine.walk(
                block, self, dataclasses.replace(engine.sources, quantized=main.fork(engine.simulation))
            )
        finally:
            self.ideals = None
        reference.advance_past(rows.calls[-1])
        tuning = BlockTuning(engine, rows, engine.fisher if self.config.fisher else None)
        ideals = {node: ideals[node] for node in map(weight_of, layers) if node in ideals}
        if not ideals or not tuning.is_uniform():
            return {}, "codes not tuned: its layers were not solved, or its samples differ in size"
        try:
            codes, share = tuning.run(ideals, self.config.steps)
        except RuntimeError as error:
            return {}, f"codes not tuned: {why_gradients_fail(error)}"
        if not share < 1:
            return {}, "tuning their codes was undone: no gain on held-out data"
        return codes, f"tuning their codes took {1 - share:.0%} off the block's error on held-out data"


def _can_move(layer: fx.Node) -> bool:
    return (
        kind_of(layer) in ("linear", "conv") and weight_quantizer(layer).grid.format.bits <= _TUNES_UP_TO_BITS
    )


@dataclass
class _Rounding:
    """Its methods give the codes, and the scale of each run of columns."""

    problem: LayerProblem
    factor: Factor
    sweeps: int
    scale_type: torch.dtype | None  # of the scales, if they are refitted

    def at_once(self, target: Tensor, affine: Affine) -> tuple[Tensor, Tensor]:
        grid, factor = self.problem.grid, self.factor

        def solved(rows: slice) -> tuple[Tensor, Tensor]:
            weight, own = target[:, rows], affine.map(lambda stack: stack[:, rows])
            elements = gptq.round_columns(weight, factor, grid, own)
            for _ in range(self.sweeps):
                elements = gptq.descend(weight, elements, factor, grid, own, 1)
                if self.scale_type is not None:
                    own = gptq.best_scales(weight, elements, factor, own, grid.group_size, self.scale_type)
            scales = own.scale[..., :: grid.group_size or weight.shape[2]]
            return formats.encode(elements, grid.format), scales.clone()

        codes, scales = zip(*self.problem.row_pieces(solved, target.shape[1]), strict=True)
        return torch.cat(codes, dim=1), torch.cat(scales, dim=1)

    def in_turns(self, target: Tensor, affine: Affine) -> tuple[Tensor, Tensor]:
        """Later rows make up for the errors of earlier ones, as far as the model's output takes one for another."""
        problem, grid = self.problem, self.problem.grid
        noises = [affine.scale[0, rows].square().mean(dim=1) for rows in problem.rows]
        feedback, errors = RowFeedback(problem.fishers, noises), target[0].clone()
        turns, found = [], []
        for turn in range(TURNS):
            if not len(rows := feedback.rows(turn)):
                continue
            feedback.carry(turn, errors, target[0])
            own = affine.map(operator.itemgetter((slice(None), rows)))
            codes, scales = self.at_once(target[:, rows], own)
            if self.scale_type is not None:
                own = own._replace(scale=repeat_along(scales, 2, grid.group_size, codes.shape[2]))
            errors[rows] -= own.value(formats.decode(codes, grid.format))[0]
            turns.append(rows)
            found.append((codes, scales))
        order = torch.cat(turns).argsort()
        codes, scales = (torch.cat(parts, dim=1)[:, order] for parts in zip(*found, strict=True))
        return codes, scales


def damping_for(hessian: Tensor, tokens: Tensor, least_share: float) -> Tensor:
    # Half in proportion to each input's own energy, so that a few outliers do not drown the others.
    unit = (hessian.diagonal(dim1=1, dim2=2) + gptq.mean_diagonal(hessian)) / 2
    noise = _SAMPLING_NOISE * hessian.shape[1] / tokens.clamp(min=1)[:, None]
    return (least_share + noise.clamp(max=1)) * unit


def _free_scale_type(problem: LayerProblem, params: QParams, *, takes_time: bool) -> torch.dtype | None:
    """The scales' type, where each is any float and belongs to one run of a row."""
    grid, scale = problem.grid, params.scale
    is_wanted = problem.groups_are_runs and (takes_time or grid.format.bits < _REFITS_SCALES_BELOW_BITS)
    return scale.dtype if is_wanted and scale is not None and scale.is_floating_point() else None
