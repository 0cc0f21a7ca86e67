"""A solver's codes as variables, which gradients move a level at a time. The scales stay as they are."""

from __future__ import annotations

import torch
from torch import Tensor

from fxquant.numerics import formats
from fxquant.numerics.tensor import QuantizedTensor

_EDGE = 0.49  # of a level's own stretch of positions


class MovingCodes:
    """Each value has a position among the grid's sorted levels, and takes the nearest."""

    def __init__(self, start: QuantizedTensor, ideal: Tensor) -> None:
        """`ideal` has the best of each value, were it alone free.

        The solver's errors cancel, and most flips undo that. Those that nearly pay already start near their edge.
        """
        grid, self.start = start.grid, start
        self.affine, self.table = start.params.spread(grid, start.shape), None
        elements = formats.decode(start.codes(), grid.format)
        wanted = self.affine.positions(ideal).nan_to_num_(0.0)
        self.lowest, self.highest = grid.lowest, grid.highest
        if not grid.format.is_integer or grid.format.levels:
            self.table = ideal.new_tensor(sorted(set(formats.float_values(grid.format))))
            self.lowest, self.highest = 0, len(self.table) - 1
            elements, wanted = self._place(elements), self._place(wanted)
        self.positions = (wanted - elements).clamp_(-_EDGE, _EDGE).add_(elements)
        self.signs = self.affine.scale.sign() if grid.signed_scale else None

    def _place(self, elements: Tensor) -> Tensor:
        assert self.table is not None
        below = (torch.bucketize(elements.contiguous(), self.table) - 1).clamp_(0, len(self.table) - 2)
        return below + (elements - self.table[below]) / self.table.diff()[below]

    def _elements(self, levels: Tensor) -> Tensor:
        return levels if self.table is None else self.table[levels.long()]

    def weight(self, pull: float = 0.0) -> Tensor:
        """It then draws each position towards its level, or codes would swing between two (Nagel et al., 2022)."""
        levels = self.positions.clamp_(self.lowest - _EDGE, self.highest + _EDGE).round()
        if pull:
            self.positions.add_((levels - self.positions).sign_(), alpha=pull)
        return self.affine.value(self._elements(levels))

    def set_gradient(self, of_weight: Tensor) -> None:
        """For an optimizer such as Adam, which takes no notice of a variable's units."""
        gradient = of_weight.float().nan_to_num_(0, 0, 0).contiguous()
        self.positions.grad = gradient if self.signs is None else gradient.mul_(self.signs)

    def result(self) -> QuantizedTensor:
        grid, levels = self.start.grid, self.positions.round().clamp_(self.lowest, self.highest)
        codes = formats.encode(self._elements(levels), grid.format)
        return QuantizedTensor.from_codes(codes, grid, self.start.params)
