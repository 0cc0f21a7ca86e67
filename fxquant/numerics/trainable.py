"""A grid's parameters as variables for an optimizer, which always stand for values that can be stored."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from fxquant.config.dtypes import Dtype, ScaleType
from fxquant.numerics import formats
from fxquant.numerics.fitting import FP8, LEAST_FP8_SCALE, least_scale
from fxquant.numerics.grid import E8M0_BIAS, Grid, QParams, straight_through


class TrainableParams(nn.Module):
    """Each variable is the distance from the start, in units under which one learning rate suits all tensors.

    For a scale of either level that is the logarithm of a factor. A float offset moves in steps of its grid, and a
    zero point or an integer offset in whole numbers.
    """

    def __init__(self, grid: Grid, start: QParams) -> None:
        super().__init__()
        self.grid, self.shifts = grid, nn.ParameterDict()
        for name, part in start._asdict().items():
            self.register_buffer(f"first_{name}", None if part is None else part.clone())
            if part is not None and not (name == "zero_point" and grid.symmetric):
                self.shifts[name] = nn.Parameter(torch.zeros_like(part, dtype=torch.float32))

    @property
    def start(self) -> QParams:
        return QParams(*(self._buffers[f"first_{name}"] for name in QParams._fields))

    def tie_to(self, other: TrainableParams) -> None:
        """From now on their tensor-wide parameters, which must be equal, move together."""
        for name, shift in other.shifts.items():
            if shift.dim() == 0:
                self.shifts[name] = shift
        self.shifts.register_state_dict_post_hook(_without_ties)

    def continuous(self) -> list[nn.Parameter]:
        """The variables of the parts that are stored as floats. A step of any other is far more than it gains."""
        return [shift for name, shift in self.shifts.items() if getattr(self.start, name).is_floating_point()]

    def forward(self) -> QParams:
        """The values of `stored`, as floats. Gradients pass straight through their rounding."""
        parts = {}
        for name in self.shifts:
            exact = self._moved(name)
            parts[name] = straight_through(self._rounded(name, exact.detach()), exact)
        return self.start._replace(**parts)

    @torch.no_grad()
    def stored(self) -> QParams:
        parts = {}
        for name in self.shifts:
            values = self._rounded(name, self._moved(name))
            parts[name] = (
                formats.encode(values, FP8) if self._is_fp8(name) else values.to(getattr(self.start, name))
            )
        return self.start._replace(**parts)

    def _is_fp8(self, name: str) -> bool:
        return name == "scale" and self.grid.scale_type is ScaleType.fp8_e4m3

    def _moved(self, name: str) -> Tensor:
        """Within the range of the stored type. A scale keeps its sign, and never reaches zero."""
        grid, start, shift = self.grid, getattr(self.start, name), self.grid.tied(self.shifts[name])
        if name == "zero_point":
            return (formats.decode(start, grid.format) + shift).clamp(grid.lowest, grid.highest)
        if self._is_fp8(name):
            return _scaled(formats.decode(start, FP8), shift, LEAST_FP8_SCALE, FP8.highest)
        if start.is_floating_point():
            most = torch.finfo(start.dtype).max
            if name == "offset":
                return (start.float() + shift * self.start.affine(grid).scale).clamp(-most, most)
            return _scaled(start.float(), shift, least_scale(start.dtype), most)
        if grid.scale_type is ScaleType.pof2:
            return (start + shift / math.log(2)).clamp(0, 2 * E8M0_BIAS)
        inner = Dtype[grid.scale_type.name].format  # of two-level integers
        if name == "offset":
            return (start + shift).clamp(inner.lowest, inner.highest)
        return _scaled(start.float(), shift, 1, inner.highest)

    def _rounded(self, name: str, exact: Tensor) -> Tensor:
        if self._is_fp8(name):
            return formats.round_to_float(exact, FP8)
        start = getattr(self.start, name)
        return exact.to(start.dtype).float() if start.is_floating_point() else exact.round()


def _without_ties(module: nn.Module, state: dict[str, Tensor], prefix: str, _: object) -> None:
    """safetensors, which Trainer saves with, takes no tensor twice."""
    for name, _shift in module.named_parameters():
        state[prefix + name] = state[prefix + name].clone()


def _scaled(start: Tensor, log_factor: Tensor, least: float, most: float) -> Tensor:
    return (start.abs() * log_factor.exp()).clamp(least, most).copysign(start)
