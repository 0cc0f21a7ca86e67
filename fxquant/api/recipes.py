"""From algorithms to passes, and the presets' choice of algorithms."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from fxquant.calibration.judging import output_error, reference_outputs
from fxquant.calibration.storage import Batches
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
from fxquant.ir.layers import layer_nodes, plan_of
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass, run_passes
from fxquant.passes.calibrate import Calibrate
from fxquant.passes.insert_observers import InsertObservers
from fxquant.passes.rescale import Rescale
from fxquant.passes.rotate import Rotate
from fxquant.passes.solve_weights import SolveWeights

_HELD_OUT_SHARE, _MOST_HELD_OUT = 16, 4


def needs_data(algorithm: AlgoConfig) -> bool:
    return not isinstance(algorithm, (RotationConfig, EqualizationConfig, RangeSearchConfig))


def is_rewrite(algorithm: AlgoConfig) -> bool:
    return isinstance(algorithm, (RotationConfig, ScalingConfig))


def passes_for(algorithms: Sequence[AlgoConfig]) -> tuple[list[Pass], list[Pass]]:
    """(the passes that can run before any data is seen, those that must wait for it).

    Rewrites run in the order given. The solver runs last wherever it is listed, since a rewrite would move
    weights off their grid.
    """
    rewrites = [algorithm for algorithm in algorithms if is_rewrite(algorithm)]
    steps: list[Pass] = [Rotate(r) if isinstance(r, RotationConfig) else Rescale(r) for r in rewrites]  # type: ignore[arg-type]
    early = len(list(itertools.takewhile(lambda algorithm: not needs_data(algorithm), rewrites)))
    solves = any(not is_rewrite(a) or (isinstance(a, AWQConfig) and a.search_clipping) for a in algorithms)
    if early == len(steps) and not solves:
        return [*steps, InsertObservers()], []
    return steps[:early], [*steps[early:], InsertObservers(), SolveWeights() if solves else Calibrate()]


def best_algorithms(program: Program, config: Config, *, has_data: bool) -> list[AlgoConfig]:
    """What measures best for the planned grids; docs/algorithms.md has the reasons."""
    body = [node for node in layer_nodes(program) if not node.meta["layer"].role] or list(
        layer_nodes(program)
    )
    plans = [plan_of(node) for node in body]
    weight_bits = min((plan.weight.grid.format.bits for plan in plans if plan.weight), default=16)
    inputs = [plan.input for plan in plans if plan.input and plan.input.grid.format.bits <= 8]
    is_coarse = weight_bits < 8
    if not inputs:
        return [RefitConfig() if has_data else RangeSearchConfig()] if is_coarse else []
    if 2 * sum(node.meta["layer"].kind == "conv" for node in body) > len(body):
        # Anything between two convolutions would take the values out of the integers.
        return [RangeSearchConfig(), RefitConfig()] if has_data else [RangeSearchConfig()] * is_coarse
    grid = min((quantizer.grid for quantizer in inputs), key=lambda grid: grid.format.bits)
    is_static = not all(quantizer.is_dynamic for quantizer in inputs)
    rewrites: list[AlgoConfig] = []
    # One outlier spoils all the values that share its scale, unless the elements are 8-bit floats.
    fears_outliers = grid.format.bits < 6 or (
        is_static and grid.format.is_integer and program.signature.is_causal_lm
    )
    if fears_outliers and config.runs_online_ops and (has_data or grid.format.is_integer):
        rewrites.append(RotationConfig(online_r1_rotation=True, r4=True))
    elif fears_outliers and grid.format.is_integer:
        rewrites.append(RotationConfig(r2=True))
    if not has_data:
        return [*rewrites, *[RangeSearchConfig()] * is_coarse]
    if grid.format.is_integer or fears_outliers:
        # 8-bit dynamic schemes do well without run-time scales, and so stay fit for every exporter.
        online = None if is_static or fears_outliers else False
        rewrites.append(AutoSmoothQuantConfig(wide_search=True, online_scales=online))
    is_fine = not is_coarse and not is_static and grid.format.is_integer
    return rewrites if is_fine else [*rewrites, RefitConfig()]


class BestRecipe(Pass):
    """Runs `best_algorithms`, and backs off where they do worse than plain rounding on held-out batches."""

    name = "best_recipe"

    def run(self, program: Program, context: Context) -> None:
        algorithms = best_algorithms(program, context.config, has_data=len(context.batches) > 0)
        context.batches, context.held_out = _split(context.batches) if algorithms else (context.batches, ())
        attempts = [algorithms, [algorithm for algorithm in algorithms if not is_rewrite(algorithm)], []]
        attempts = (
            [attempt for attempt, _ in itertools.groupby(attempts)] if context.held_out else [algorithms]
        )
        expected = reference_outputs(program, context)
        limit = (
            output_error(*self._attempt(program, _quick(context), []), expected) if context.held_out else 0.0
        )
        for attempt in attempts:
            result, used = self._attempt(program, context, attempt)
            names = ", ".join(algorithm.name for algorithm in attempt) or "plain rounding"
            if attempt is attempts[-1] or output_error(result, used, expected) <= limit:
                break
            self.record(program, "skipped", names, "plain rounding did better on the held-out batches")
        program.become(result)
        context.solved = used.solved
        self.record(program, "note", "the recipe", names)

    def _attempt(
        self, program: Program, context: Context, algorithms: list[AlgoConfig]
    ) -> tuple[Program, Context]:
        config = dataclasses.replace(context.config, algo_config=algorithms)
        context = dataclasses.replace(context, config=config, solved={})
        early, late = passes_for(algorithms)
        return run_passes(
            program.copy(), [*early, *(late or [Calibrate()])], context, announces=False
        ), context


def _split(batches: Sequence[list]) -> tuple[Sequence[list], Sequence[list]]:
    """(fitted, held out). With under four batches all are needed for fitting."""
    if not isinstance(batches, Batches) or len(batches) < 4:
        return batches, ()
    count = min(max(len(batches) // _HELD_OUT_SHARE, 1), _MOST_HELD_OUT)
    held = [(2 * index + 1) * len(batches) // (2 * count) for index in range(count)]
    return batches.pick([index for index in range(len(batches)) if index not in held]), batches.pick(held)


def _quick(context: Context) -> Context:
    """A few batches give plain rounding ranges that are good enough to compare with."""
    return dataclasses.replace(context, batches=context.batches[:_MOST_HELD_OUT])
