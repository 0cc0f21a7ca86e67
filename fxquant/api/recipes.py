"""From algorithms to passes, and the presets' choice of algorithms."""

from __future__ import annotations

from collections.abc import Sequence

from fxquant.config.algorithms import AlgoConfig
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass, run_passes
from fxquant.passes.calibrate import Calibrate
from fxquant.passes.insert_observers import InsertObservers
from fxquant.passes.solve_weights import SolveWeights


def passes_for(algorithms: Sequence[AlgoConfig]) -> tuple[list[Pass], list[Pass]]:
    return ([], [InsertObservers(), SolveWeights()]) if algorithms else ([InsertObservers()], [])


class BestRecipe(Pass):
    name = "best_recipe"

    def run(self, program: Program, context: Context) -> None:
        run_passes(program, [InsertObservers(), Calibrate()], context)
