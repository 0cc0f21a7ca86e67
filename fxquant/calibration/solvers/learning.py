"""AdaRound and AdaQuant, layer by layer."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from torch import Tensor, fx

from fxquant.calibration.rounding import weight_quantizer
from fxquant.calibration.solvers.problem import SCARCE_DATA_DAMPING, Problem, nearest
from fxquant.config.algorithms import (
    AdaQuantConfig,
    AdaRoundConfig,
)
from fxquant.ir.layers import SCALE_GROUP
from fxquant.numerics import gptq
from fxquant.numerics.grid import QParams
from fxquant.numerics.learned import AdaQuant, AdaRound, Learner, learn
from fxquant.numerics.moments import Moments
from fxquant.numerics.products import matmul
from fxquant.numerics.tensor import QuantizedTensor


def learner_for(
    config: AdaRoundConfig | AdaQuantConfig, node: fx.Node, weight: Tensor, params: QParams
) -> Learner:
    grid = weight_quantizer(node).grid
    if isinstance(config, AdaRoundConfig):
        return AdaRound(weight, grid, params)
    return AdaQuant(weight, grid, params, learns_scale=not SCALE_GROUP.has(node))


def by_learning(problem: Problem, config: AdaRoundConfig | AdaQuantConfig) -> list[QuantizedTensor] | None:
    """The layer's error is quadratic, so each step takes its exact gradient over all the data at once."""
    start, plain = problem.stack(problem.weights), nearest(problem)
    hessian = problem.moments.hessian.clone()
    hessian.diagonal(dim1=1, dim2=2).add_((0.01 + _scarcity(problem.moments)) * gptq.mean_diagonal(hessian))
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


def _scarcity(moments: Moments) -> Tensor:
    return SCARCE_DATA_DAMPING * (
        moments.hessian.shape[1] / moments.tokens.clamp(min=1)[:, None]
    ).square().clamp(max=10)
