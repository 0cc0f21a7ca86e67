"""AdaRound (Nagel et al., 2020) and AdaQuant (Hubara et al., 2021), by layer or by block."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor, fx

from fxquant.calibration.block_learning import learn_block
from fxquant.calibration.checkpoints import Findings
from fxquant.calibration.rounding import weight_quantizer
from fxquant.calibration.solvers.base import Solver, register_solver
from fxquant.calibration.solvers.problem import SCARCE_DATA_DAMPING, LayerProblem
from fxquant.config.algorithms import AdaQuantConfig, AdaRoundConfig
from fxquant.errors import DataError
from fxquant.ir.layers import SCALE_GROUP, layer_of
from fxquant.numerics import gptq
from fxquant.numerics.grid import QParams
from fxquant.numerics.learned import AdaQuant, AdaRound, Learner, learn
from fxquant.numerics.moments import Moments
from fxquant.numerics.products import matmul
from fxquant.numerics.tensor import QuantizedTensor

if TYPE_CHECKING:
    from fxquant.calibration.engine import Engine

_NO_BETTER = "learning did not beat rounding to nearest, which was kept"


class LearnedSolver(Solver[AdaRoundConfig | AdaQuantConfig]):
    aims_at_float = True

    def learner(self, layer: fx.Node, weight: Tensor, params: QParams) -> Learner:
        raise NotImplementedError

    def solve(self, problem: LayerProblem) -> list[QuantizedTensor]:
        """The layer's error is quadratic, so each step takes its exact gradient over all the data at once."""
        start, plain = problem.stack(problem.weights), problem.nearest()
        hessian = problem.moments.hessian.clone()
        hessian.diagonal(dim1=1, dim2=2).add_(
            (0.01 + _scarcity(problem.moments)) * gptq.mean_diagonal(hessian)
        )
        moments = dataclasses.replace(problem.moments, hessian=hessian)

        def change(solved: Sequence[QuantizedTensor]) -> Tensor:
            return problem.stack([codes.dequantize() for codes in solved]) - start

        unit = float((matmul(change(plain), hessian) * change(plain)).sum())
        if not unit > 0:
            return plain

        def loss(weights: list[Tensor]) -> Tensor:
            stack = problem.stack(weights)
            gradient = matmul(stack.detach() - start, hessian).sub_(moments.cross).mul_(2 / unit)
            return (stack * gradient).sum()  # not the error itself, but it has the error's gradient

        parts = zip(problem.layers, problem.weights, plain, strict=True)
        learners = [self.learner(node, weight, codes.params) for node, weight, codes in parts]
        learned = learn(learners, loss, self.config.iterations, self.config.learning_rate)
        if not moments.error(change(learned)) < moments.error(change(plain)):
            problem.remarks.append(_NO_BETTER)
            return plain
        return learned

    def solve_block(self, engine: Engine, block: Sequence[fx.Node]) -> None:
        if self.config.granularity == "layer":
            engine.walk(block, self)
            return
        world = engine.context.world
        if len(engine.context.batches) < world.size:
            raise DataError(
                f"Learning by block needs a batch for each of the {world.size} processes. Pass more."
            )
        main, reference = engine.sources.streams
        main.advance_to(block[0])
        reference.advance_to(block[0])
        layers = [node for node in block if node in engine.pending]
        ahead = dataclasses.replace(
            engine.sources, quantized=main.fork(engine.simulation), reference=reference.fork(None)
        )
        engine.walk(block, None, ahead)  # the ranges, and the rounding that learning starts from
        if not layers:
            return
        codes = learn_block(
            block, layers, (main, reference), engine.data.fitted, self, engine.generator, world
        )
        if codes is None:
            engine.accept(
                Findings({}, {}, [], [("fallback", layer_of(node).name, _NO_BETTER) for node in layers])
            )
        else:
            engine.accept(Findings(codes, {}, [], []))


@register_solver(AdaRoundConfig)
class AdaRoundSolver(LearnedSolver):
    def learner(self, layer: fx.Node, weight: Tensor, params: QParams) -> Learner:
        return AdaRound(weight, weight_quantizer(layer).grid, params)


@register_solver(AdaQuantConfig)
class AdaQuantSolver(LearnedSolver):
    refits_bias = True

    def learner(self, layer: fx.Node, weight: Tensor, params: QParams) -> Learner:
        return AdaQuant(weight, weight_quantizer(layer).grid, params, learns_scale=not SCALE_GROUP.has(layer))


def _scarcity(moments: Moments) -> Tensor:
    return SCARCE_DATA_DAMPING * (
        moments.hessian.shape[1] / moments.tokens.clamp(min=1)[:, None]
    ).square().clamp(max=10)
