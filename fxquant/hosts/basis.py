"""From the channels that the model's Python sees to those of a rewritten layer, and back."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fxquant.ir.originals import Change
from fxquant.numerics.hadamard import Rotation
from fxquant.numerics.kronecker import kronecker_transform


class Basis:
    """Each method takes a tensor with the channels last, and computes in float32 or more."""

    def __init__(self, changes: Sequence[Change], device: torch.device) -> None:
        self.inputs = [_Step(change, device) for change in changes if change.side == "input"]
        self.outputs = [_Step(change, device) for change in reversed(changes) if change.side == "output"]

    def to_layer(self, x: Tensor) -> Tensor:
        for step in self.inputs:
            if step.matrices:
                x = kronecker_transform(_widened(x), *step.matrices)
            else:
                x = step.turned(x) if step.rotation else step.divided(x - step.shift)
        return x

    def from_layer(self, y: Tensor) -> Tensor:
        for step in self.outputs:
            y = step.undone(y - step.shift)
        return y

    def original_columns(self, weight: Tensor) -> Tensor:
        for step in reversed(self.inputs):
            weight = step.undone(weight)
        return weight

    def original_rows(self, weight: Tensor) -> Tensor:
        for step in self.outputs:
            weight = step.undone(weight)
        return weight


class _Step:
    def __init__(self, change: Change, device: torch.device) -> None:
        factors, block = change.factors, change.block
        self.rotation, self.matrices = None, None
        if change.left is not None and change.right is not None:
            self.matrices = change.left.to(device), change.right.to(device)
        if block:
            self.rotation = Rotation(len(factors), block, keeps_ones=change.keeps_ones, signs=factors)
        # A factor of zero has wiped its channel, on which nothing then depends.
        self.inverse = torch.where((1 / factors).isfinite(), 1 / factors, 0).to(device)
        self.shift = torch.zeros(1, device=device) if change.shift is None else change.shift.to(device)
        self.channels = None if change.channels is None else change.channels.to(device)

    def divided(self, x: Tensor) -> Tensor:
        return x * self.inverse

    def turned(self, x: Tensor) -> Tensor:
        assert self.rotation is not None
        return self.rotation(self._runs(x)).flatten(-2)

    def undone(self, x: Tensor) -> Tensor:
        if self.matrices:
            return kronecker_transform(_widened(x), *(factor.T for factor in self.matrices))
        if self.rotation is None:
            return self.divided(x)
        if self.channels is None:
            return self.rotation.inverse(self._runs(x)).flatten(-2)
        x = _widened(x)
        return x.index_copy(
            -1, self.channels.flatten(), self.rotation.inverse(x[..., self.channels]).flatten(-2)
        )

    def _runs(self, x: Tensor) -> Tensor:
        width = len(self.inverse)
        return _widened(x).unflatten(-1, (x.shape[-1] // width, width))


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
