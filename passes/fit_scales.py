"""Widens the scales that their type cannot hold."""

from __future__ import annotations

import dataclasses

from fxquant.config.targets import get_target
from fxquant.errors import ConfigError
from fxquant.ir.layers import PLAN, layer_nodes, layer_of, plan_of, weight_of
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass
from fxquant.ir.types import dtype_of
from fxquant.numerics.fitting import single_level, value_range
from fxquant.numerics.grid import Grid
from fxquant.numerics.scale_limits import loses_groups, scale_fault


class FitScales(Pass):
    """Looks at each weight's values, which planning does not.

    - Scales that would overflow or vanish become float32. If the target forbids that, the layer is refused.
    - Scales that would vanish only in some groups become float32 where the target allows it.
    """

    name = "fit_scales"
    requires = ("annotations", "float")

    def run(self, program: Program, context: Context) -> None:
        target = get_target(context.config.target)
        for node in layer_nodes(program):
            plan = plan_of(node)
            if plan.weight is None or (weight := program.constant(weight_of(node))) is None or weight.is_meta:
                continue
            grid, name = plan.weight.grid, layer_of(node).name
            ranges, wide = value_range(weight, grid), single_level(grid)
            fault = scale_fault(*ranges, grid)
            may_widen = target.holds_float32_scales(dtype_of(weight_of(node)))
            if fault is None and not (may_widen and loses_groups(*ranges, grid)):
                continue
            cause = f"too {fault or 'small in places'} for {_type_name(grid)}"
            can_widen = scale_fault(*ranges, wide) is None
            if not (can_widen and may_widen):
                fixed = f", which the target {target.name!r} needs" if can_widen else ""
                raise ConfigError(
                    f"The weights of {name}, which reach {float(weight.abs().max()):.2g}, are {cause}{fixed}. "
                    "Exclude that layer, or choose another scheme or target."
                )
            quantizer = dataclasses.replace(plan.weight, grid=wide)
            PLAN.set(node, dataclasses.replace(plan, weight=quantizer))
            self.record(program, "changed", name, f"float32 scales: its weights are {cause}")


def _type_name(grid: Grid) -> str:
    if not grid.format.is_scaled:
        return grid.element.name
    return f"{'float16' if grid.outer_group_size else grid.scale_type.name} scales"
