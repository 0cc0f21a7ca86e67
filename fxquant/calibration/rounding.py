"""The parameters of plain rounding for a weight."""

from __future__ import annotations

from torch import Tensor

from fxquant.errors import ConfigError
from fxquant.ir.layers import Quantizer
from fxquant.ir.observer import checked_range
from fxquant.numerics.fitting import fit, fit_range
from fxquant.numerics.grid import QParams


def observed_params(weight: Tensor, quantizer: Quantizer, name: str) -> QParams:
    grid = quantizer.grid
    if weight.is_meta:
        return fit(weight, grid)
    if not bool(weight.isfinite().all()):
        raise ConfigError(
            f"The weights of {name} hold NaN or infinity. Repair the model, or exclude that layer."
        )
    observer = quantizer.observer_cls(grid)
    observer.observe(grid.rows(weight.float()))
    return fit_range(*checked_range(observer, grid.param_shape(weight.shape)), grid)
