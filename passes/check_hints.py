"""Checks the algorithms' hints against the graph, so that a wrong one is found before calibration."""

from __future__ import annotations

from fxquant.analysis.hints import check_rotation_hints, hinted_groups, hinted_layers
from fxquant.analysis.residual import find_streams
from fxquant.analysis.scale_groups import find_scale_groups
from fxquant.config.algorithms import RotationConfig, ScalingConfig
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass


class CheckHints(Pass):
    """Refuses hints that name no layer, scaling groups that the graph lacks, and streams that it contradicts."""

    name = "check_hints"
    requires = ("annotations",)

    def run(self, program: Program, context: Context) -> None:
        for algorithm in context.config.algorithms:
            hinted_layers(program, context.table, algorithm)
            if isinstance(algorithm, ScalingConfig) and algorithm.scaling_layers:
                hinted_groups(program, context.table, algorithm, find_scale_groups(program))
            if isinstance(algorithm, RotationConfig):
                check_rotation_hints(
                    program,
                    context.table,
                    algorithm,
                    find_streams(program) if algorithm.scaling_layers else [],
                )
