"""Chooses the weights' codes with the configured solver, and takes the activations' ranges on the way."""

from __future__ import annotations

import functools

from torch import fx

from fxquant.analysis.hints import hinted_layers
from fxquant.calibration.engine import Engine, Task
from fxquant.calibration.im2col import is_matrix_product
from fxquant.calibration.rounding import round_to_nearest, unsolved_layers, weight_quantizer
from fxquant.config.algorithms import (
    AdaQuantConfig,
    AdaRoundConfig,
    AWQConfig,
    BiasCorrectionConfig,
    RangeSearchConfig,
    RefitConfig,
    SolverConfig,
)
from fxquant.config.dtypes import Role
from fxquant.ir.layers import LAYER, bias_of, ensure_bias, layer_of, takes_bias, weight_of
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass


class SolveWeights(Pass):
    name = "solve_weights"

    def run(self, program: Program, context: Context) -> None:
        task = _task(context)
        label = task.solver.name if task.solver else "searched ranges" if task.searches else "plain rounding"
        planned = unsolved_layers(program, context.solved)
        allowed = hinted_layers(program, task.solver) if task.solver else None
        solvable, heads = [], []
        for node in planned if len(context.batches) else ():
            reason = _obstacle(node, allowed)
            if reason and isinstance(task.solver, RefitConfig) and (head := _head_of(node, allowed)):
                heads.append(head)
            elif reason:
                self.record(program, "skipped", layer_of(node).name, f"rounded to nearest: {reason}")
            else:
                solvable.append(node)
        rest = sorted(set(planned) - set(solvable))
        context.solved.update(
            round_to_nearest(
                program,
                rest,
                context.device,
                search=task.searches,
                world=context.world,
                resume=context.resume,
            )
        )
        if not len(context.batches):
            self.record(program, "changed", "the weights", f"{label}, with no data")
            return
        for node in solvable if task.corrects_bias else ():
            if takes_bias(node) and len(weight_of(node).users) == 1 and bias_of(node) is None:
                ensure_bias(program, node)
                self.record(program, "note", layer_of(node).name, "it was given a bias to correct")
        layers = sorted(user for node in solvable for user in weight_of(node).users)
        biases = Engine(program, context, layers, task, functools.partial(self.record, program), heads).run()
        program.weights.update(biases)
        for node in solvable:
            self.record(program, "changed", layer_of(node).name, label)


def _task(context: Context) -> Task:
    algorithms = context.config.algorithms
    solver = next((algorithm for algorithm in algorithms if isinstance(algorithm, SolverConfig)), None)
    searches = any(
        isinstance(algorithm, (RangeSearchConfig, RefitConfig, AdaRoundConfig, AdaQuantConfig))
        or (isinstance(algorithm, AWQConfig) and algorithm.search_clipping)
        for algorithm in algorithms
    )
    return Task(
        solver, searches, any(isinstance(algorithm, BiasCorrectionConfig) for algorithm in algorithms)
    )


def _head_of(node: fx.Node, allowed: set[fx.Node] | None) -> fx.Node | None:
    """The head that reads this layer's weight, if its codes can be improved."""
    users = [user for user in weight_of(node).users if allowed is None or user in allowed]
    heads = (user for user in users if LAYER.has(user) and layer_of(user).role is Role.head)
    return next(heads, None) if weight_quantizer(node).grid.format.bits <= 8 else None


def _obstacle(node: fx.Node, allowed: set[fx.Node] | None) -> str | None:
    users, format = weight_of(node).users, weight_quantizer(node).grid.format
    if not all(map(is_matrix_product, users)):
        return "a table, a transposed convolution or gathered experts have no Hessian here"
    if format.bits > 8 or (format.bits == 8 and layer_of(node).role is Role.head):
        return "there is too little to gain"
    if allowed is not None and node not in allowed:
        return "the hints leave it out"
    return None
