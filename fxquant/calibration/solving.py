"""From the moments of layers that share an input to their codes and biases."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from fxquant.calibration import im2col
from fxquant.calibration.checkpoints import Findings
from fxquant.calibration.solvers.base import Solver, solver_for
from fxquant.calibration.solvers.problem import LayerProblem
from fxquant.calibration.validation import beats_rounding
from fxquant.config.algorithms import AlgoConfig, SolverConfig
from fxquant.errors import PassError
from fxquant.ir.layers import bias_of, kind_of, layer_of, weight_of
from fxquant.ir.program import Program
from fxquant.ir.runner import Context
from fxquant.numerics.fisher import OutputFisher
from fxquant.numerics.moments import Moments
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.runs.transfers import on_device


@dataclass(frozen=True)
class Task:
    """What the algorithms that choose codes ask for together."""

    solver: Solver[SolverConfig] | None = None  # with none, weights are rounded to nearest
    searches: bool = False
    adds_biases: bool = False
    simulates: bool = True  # ranges are taken on the quantized model's values, not the float one's

    @staticmethod
    def of(algorithms: Sequence[AlgoConfig]) -> Task:
        return Task(
            next((solver_for(a) for a in algorithms if isinstance(a, SolverConfig)), None),
            searches=any(algorithm.searches_ranges for algorithm in algorithms),
            adds_biases=any(algorithm.adds_biases for algorithm in algorithms),
        )

    @property
    def aims_at_float(self) -> bool:
        return self.adds_biases or (self.solver is not None and self.solver.aims_at_float)

    def refits_bias_of(self, program: Program, layer: fx.Node) -> bool:
        is_wanted = self.adds_biases or (self.solver is not None and self.solver.refits_bias)
        return is_wanted and program.constant(bias_of(layer)) is not None and len(bias_of(layer).users) == 1


def solve_layers(
    program: Program,
    context: Context,
    task: Task,
    solver: Solver[SolverConfig] | None,
    layers: Sequence[fx.Node],
    moments: Moments,
    held_out_moments: Callable[[], Moments] | None = None,
    fishers: Sequence[OutputFisher | None] = (),
) -> Findings:
    """A layer keeps plain rounding where that does better on the held-out batches."""
    weights = [on_device(program.weight(weight_of(node)), context.device).float() for node in layers]
    refits_bias = task.refits_bias_of(program, layers[0])
    fitted = moments.centred() if refits_bias else moments
    problem = LayerProblem(layers, weights, fitted, task.searches, world=context.world, fishers=fishers)
    if kind_of(layers[0]) == "experts" and (unreached := (moments.tokens == 0).nonzero()[:, 0].tolist()):
        problem.remarks.append(
            f"no calibration token reached experts {unreached}, which were rounded to nearest"
        )
    elif not moments.tokens.any():
        problem.remarks.append("rounded to nearest: no calibration batch ran its branch or loop")
        solver = None
    solved = _solved(problem, solver)
    held_out = held_out_moments() if held_out_moments else None
    plain = dataclasses.replace(problem, searches=False).nearest() if held_out else solved
    found = Findings.none()
    for node, weight, rows, codes, rounded in zip(layers, weights, problem.rows, solved, plain, strict=True):
        name, shift = layer_of(node).name, None
        if refits_bias or held_out:
            change = im2col.as_stack(node, codes.dequantize() - weight)
            shift = moments.rows(rows).best_bias_change(change) if refits_bias else None
        if held_out:
            rounding = im2col.as_stack(node, rounded.dequantize() - weight)
            fisher = fishers[layers.index(node)] if fishers else None
            if not beats_rounding(held_out.rows(rows), change, shift, rounding, context.world, fisher):
                detail = "plain rounding did better on the held-out batches, and was kept"
                found.events.append(("skipped", name, detail))
                codes, shift = rounded, None
        found.codes[weight_of(node).target] = codes
        if shift is not None:
            found.biases[bias_of(node).target] = _shifted(program.weight(bias_of(node)), shift)
        found.events.extend(("fallback", name, remark) for remark in problem.remarks)
    codes_by_weight, biases = context.world.agree((found.codes, found.biases))
    return found._replace(codes=codes_by_weight, biases=biases)


def white_moments(program: Program, layers: Sequence[fx.Node], device: torch.device) -> Moments:
    """For a solver that is given no data: the inputs are taken to be uncorrelated, and all of one size."""
    stacks = [im2col.as_stack(node, program.weight(weight_of(node))) for node in layers]
    moments = Moments.zeros(torch.cat(stacks, dim=1).to(device, torch.float32))
    moments.hessian.diagonal(dim1=1, dim2=2).fill_(1)
    for count in (moments.tokens, moments.mass):
        count.fill_(moments.hessian.shape[1])
    return moments


def _solved(problem: LayerProblem, solver: Solver[SolverConfig] | None) -> Sequence[QuantizedTensor]:
    solved = None if solver is None else solver.solve(problem)
    if solver is None or solved is None:
        return problem.nearest()
    wanted = [(problem.grid, tuple(weight.shape)) for weight in problem.weights]
    are_codes = isinstance(solved, Sequence) and all(isinstance(codes, QuantizedTensor) for codes in solved)
    if not are_codes or [(codes.grid, codes.shape) for codes in solved] != wanted:
        raise PassError(
            f"The solver {solver.config.name!r} gave no valid codes for {layer_of(problem.layers[0]).name}. It must "
            "return a QuantizedTensor for each of problem.weights, of its shape and on problem.grid."
        )
    return solved


def _shifted(bias: Tensor, shift: Tensor) -> Tensor:
    return (bias.float() + shift.flatten().to(bias.device)).to(bias.dtype)
