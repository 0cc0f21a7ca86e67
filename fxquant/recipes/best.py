"""From algorithms to passes, and the presets' choice of algorithms."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from fxquant.calibration.storage import Batches
from fxquant.calibration.validation import output_error, reference_outputs
from fxquant.config.algorithms import (
    AlgoConfig,
    AutoSmoothQuantConfig,
    AWQConfig,
    EqualizationConfig,
    RangeSearchConfig,
    RefitConfig,
    RotationConfig,
    ScalingConfig,
)
from fxquant.config.model import Config
from fxquant.ir.layers import kind_of, layer_nodes, layer_of, plan_of
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass, run_passes
from fxquant.passes.calibrate import Calibrate
from fxquant.passes.fit_scales import FitScales
from fxquant.passes.insert_observers import InsertObservers
from fxquant.passes.rescale import Rescale
from fxquant.passes.rotate import Rotate
from fxquant.passes.solve_weights import SolveWeights
from fxquant.passes.spare_outlier_channels import SpareOutlierChannels

_HELD_OUT_SHARE, _MOST_HELD_OUT = 16, 4
_ONLINE_GAIN = 0.8  # of the error of plain rounding
# Wins back more than the eighth bit, needs no data, and costs 32 float products for each input value.
_SMALL_ROTATION = RotationConfig(r1=False, r2=True, r4=True, rotation_size=32)


def needs_data(algorithm: AlgoConfig) -> bool:
    return not isinstance(algorithm, (RotationConfig, EqualizationConfig, RangeSearchConfig))


def is_rewrite(algorithm: AlgoConfig) -> bool:
    return isinstance(algorithm, (RotationConfig, ScalingConfig))


def _rewrite_pass(algorithm: AlgoConfig) -> Pass:
    assert isinstance(algorithm, (RotationConfig, ScalingConfig))
    return Rotate(algorithm) if isinstance(algorithm, RotationConfig) else Rescale(algorithm)


def passes_for(algorithms: Sequence[AlgoConfig]) -> tuple[list[Pass], list[Pass]]:
    """(the passes that can run before any data is seen, those that must wait for it).

    Rewrites run in the order given. The solver runs last wherever it is listed, since a rewrite would move
    weights off their grid.
    """
    rewrites = [algorithm for algorithm in algorithms if is_rewrite(algorithm)]
    steps = [_rewrite_pass(algorithm) for algorithm in rewrites]
    early = len(list(itertools.takewhile(lambda algorithm: not needs_data(algorithm), rewrites)))
    solves = any(not is_rewrite(a) or (isinstance(a, AWQConfig) and a.search_clipping) for a in algorithms)
    if any(isinstance(algorithm, ScalingConfig) for algorithm in rewrites):
        early += early == len(steps)
        steps.append(FitScales())  # the weights have new magnitudes
    if early == len(steps) and not solves:
        return [*steps, InsertObservers()], []
    return steps[:early], [*steps[early:], InsertObservers(), SolveWeights() if solves else Calibrate()]


def best_algorithms(program: Program, config: Config, *, has_data: bool) -> list[AlgoConfig]:
    """What measures best for the planned grids; docs/algorithms.md has the reasons."""
    body = [node for node in layer_nodes(program) if not layer_of(node).role] or list(layer_nodes(program))
    plans = [plan_of(node) for node in body]
    weight_bits = min((plan.weight.grid.format.bits for plan in plans if plan.weight), default=16)
    inputs = [plan.input for plan in plans if plan.input and plan.input.grid.format.bits <= 8]
    is_coarse = weight_bits < 8
    if not inputs:
        return [RefitConfig() if has_data else RangeSearchConfig()] if is_coarse else []
    if 2 * sum(layer_of(node).kind == "conv" for node in body) > len(body):
        # Anything between two convolutions would take the values out of the integers.
        return [RangeSearchConfig(), RefitConfig()] if has_data else [RangeSearchConfig()] * is_coarse
    grid = min((quantizer.grid for quantizer in inputs), key=lambda grid: grid.format.bits)
    is_static = not all(quantizer.is_dynamic for quantizer in inputs)
    # Dynamic 8-bit schemes lose little as they are, and without run-time operators every exporter takes them.
    needs_help = grid.format.bits < 8 or is_static
    rotates = grid.format.bits < 6 or (
        is_static and grid.format.is_integer and program.signature.is_causal_lm
    )
    rewrites: list[AlgoConfig] = []
    if rotates and config.runs_online_ops and (has_data or grid.format.is_integer):
        rewrites.append(RotationConfig(online_r1_rotation=True, r4=True))
    elif rotates and grid.format.is_integer:
        rewrites.append(RotationConfig(r2=True))
    if not has_data:
        return [*rewrites, *[RangeSearchConfig()] * is_coarse]
    # A float's error is relative, so scaling a channel helps only where a rotation or a block mixes it.
    if grid.format.is_integer or grid.format.bits < 6 or rewrites:
        rewrites.append(AutoSmoothQuantConfig(wide_search=True, online_scales=None if needs_help else False))
    is_fine = not is_coarse and not is_static and grid.format.is_integer
    return rewrites if is_fine else [*rewrites, RefitConfig()]


def fixed_algorithms(program: Program, config: Config) -> list[AlgoConfig]:
    """What runs before `best_algorithms`, and is never backed off."""
    is_wanted = program.signature.is_file and config.runs_online_ops and _has_narrow_products(program)
    return [_SMALL_ROTATION] if is_wanted else []


def _has_narrow_products(program: Program) -> bool:
    """Whether dynamic inputs meet the 7-bit weights that ONNX Runtime's fast kernel needs."""
    plans = [plan_of(node) for node in layer_nodes(program) if kind_of(node) == "linear"]
    return any(p.input and p.input.is_dynamic and p.weight and p.weight.grid.reduce_range for p in plans)


def learns(program: Program, config: Config) -> bool:
    """Whether the config's algorithms would use calibration data, given some."""
    algorithms = (
        best_algorithms(program, config, has_data=True) if config.algo_config == "auto" else config.algorithms
    )
    return any(needs_data(algorithm) or isinstance(algorithm, RangeSearchConfig) for algorithm in algorithms)


class BestRecipe(Pass):
    """Runs `best_algorithms`, and backs off each step that does not pay on batches which it has not seen."""

    name = "best_recipe"

    def run(self, program: Program, context: Context) -> None:
        _apply(program, context, list(map(_rewrite_pass, fixed_algorithms(program, context.config))))
        algorithms = best_algorithms(program, context.config, has_data=len(context.batches) > 0)
        is_judged = bool(algorithms) and len(context.batches) > 0
        if is_judged and program.metadata.sizes_follow_data:  # speech or boxes do not line up
            detail = "not compared with plain rounding: the outputs' sizes follow the data"
            self.record(program, "note", "the recipe", detail)
            is_judged = False
        result, used = program.copy(), _with(context, algorithms)
        if is_judged and isinstance(context.batches, Batches):
            used.batches, used.held_out = _split(context.batches)
            result, used = self._run_guarded(result, used)
        else:
            early, late = passes_for(algorithms)
            _apply(result, used, [*early, *(late or [Calibrate()])])
        program.become(result)
        context.solved = used.solved
        if not any(isinstance(algorithm, RefitConfig) for algorithm in used.config.algorithms):
            _apply(program, context, [SpareOutlierChannels()])
        names = ", ".join(algorithm.name for algorithm in used.config.algorithms)
        self.record(program, "note", "the recipe", names or "plain rounding")

    def _run_guarded(self, program: Program, context: Context) -> tuple[Program, Context]:
        algorithms = context.config.algorithms
        rewrites, solvers = ([a for a in algorithms if is_rewrite(a) == wanted] for wanted in (True, False))
        judge = _Judge(program, context)
        chosen = program
        if rewrites:
            chosen = _apply(program.copy(), context, [*map(_rewrite_pass, rewrites), FitScales()])
            # Operators at run time cost speed and shut some exporters out, so they must earn their place.
            share = _ONLINE_GAIN if len(chosen.graph.nodes) > len(program.graph.nodes) else 1.0
            if not judge.rounded(chosen) <= share * judge.plain:
                self._back_off(program, rewrites)
                chosen, algorithms = program, solvers
        result, used = chosen.copy(), _with(context, algorithms)
        _apply(result, used, [InsertObservers(), SolveWeights() if solvers else Calibrate()])
        if solvers and context.held_out and not judge.error(result, used) <= judge.plain:
            result, used = chosen, _with(context, [a for a in algorithms if is_rewrite(a)])
            self._back_off(result, solvers)
            _apply(result, used, [InsertObservers(), Calibrate()])
        return result, used

    def _back_off(self, program: Program, algorithms: list[AlgoConfig]) -> None:
        names = ", ".join(algorithm.name for algorithm in algorithms)
        self.record(program, "skipped", names, "no gain over plain rounding on the held-out batches")


class _Judge:
    """Scores programs on the held-out batches, or on the first one where all are needed for fitting."""

    def __init__(self, program: Program, context: Context) -> None:
        # A few batches give ranges that are good enough to compare by.
        held_out = context.held_out or context.batches[:1]
        self.context = dataclasses.replace(context, batches=context.batches[:2], held_out=held_out)
        self.expected = functools.cache(functools.partial(reference_outputs, program.copy(), self.context))
        self.plain = self.rounded(program)

    def error(self, program: Program, context: Context) -> float:
        scoring = dataclasses.replace(self.context, solved=context.solved)
        return context.resume.step("error", lambda: output_error(program, scoring, self.expected()))

    def rounded(self, program: Program) -> float:
        context, steps = _with(self.context, []), [InsertObservers(), Calibrate()]
        return context.resume.step(
            "error", lambda: self.error(_apply(program.copy(), context, steps), context)
        )


def _with(context: Context, algorithms: list[AlgoConfig]) -> Context:
    return dataclasses.replace(
        context, config=dataclasses.replace(context.config, algo_config=algorithms), solved={}
    )


def _apply(program: Program, context: Context, steps: list[Pass]) -> Program:
    """Fallbacks are announced later, and only those of the attempt that is kept."""
    return run_passes(program, steps, context, announces=False)


def _split(batches: Batches) -> tuple[Batches, Batches]:
    """(fitted, held out). With under four batches all are needed for fitting."""
    count = min(max(len(batches) // _HELD_OUT_SHARE, 1), _MOST_HELD_OUT) if len(batches) >= 4 else 0
    held = [(2 * index + 1) * len(batches) // (2 * count) for index in range(count)]
    return batches.pick([index for index in range(len(batches)) if index not in held]), batches.pick(held)
