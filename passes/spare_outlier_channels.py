"""Without data, gives each row of an 8-bit head the scale under which its outlier columns lose least."""

from __future__ import annotations

from fxquant.analysis.outlier_channels import outlier_heads
from fxquant.calibration.rounding import check_weight, may_search
from fxquant.ir.layers import layer_of, plan_of, weight_of
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass
from fxquant.numerics.grid import Grid
from fxquant.numerics.range_search import spare_columns
from fxquant.numerics.tensor import QuantizedTensor

# A channel with a huge norm weight tends to be large before the norm too, so its energy grows faster than the square.
_POWER = 4


class SpareOutlierChannels(Pass):
    """Finds a head's outlier channels by the last norm's weights, and widens each row's range until those columns
    fall near grid points. It takes only 8-bit integer rows whose observer the user did not choose.
    """

    name = "spare_outlier_channels"
    requires = ("annotations", "float")

    def run(self, program: Program, context: Context) -> None:
        for node, norm_weight, is_outlier in outlier_heads(program):
            quantizer, weight = plan_of(node).weight, program.constant(weight_of(node))
            if weight is None or not (quantizer and may_search(quantizer) and _has_fine_rows(quantizer.grid)):
                continue
            name = layer_of(node).name
            weight = weight.to(context.device)
            norm_weight = norm_weight.to(context.device)
            check_weight(weight, name)
            costs = (norm_weight / norm_weight.max()) ** _POWER
            params = spare_columns(weight, quantizer.grid, costs, is_outlier.to(context.device))
            codes = QuantizedTensor.from_float(weight, quantizer.grid, params)
            program.solved[weight_of(node).target] = codes.map(program.stored)
            self.record(
                program, "changed", name, f"scales that suit its {int(is_outlier.sum())} outlier channels"
            )


def _has_fine_rows(grid: Grid) -> bool:
    return (grid.scope, grid.axes, grid.format.is_integer, grid.format.bits) == ("channel", (0,), True, 8)
