"""What a lowered model remembers of the program that it came from."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fxquant.ir.program import Program

if TYPE_CHECKING:
    from fxquant.models.module import ProgramModule

Readers = dict[str, Callable[[], Tensor]]


@dataclass(frozen=True)
class FrozenSource:
    """Kernels keep weights in this CPU's layout, and numbers in their steps. So a lowered model's state is that of
    the frozen program, and new weights mean lowering it again. No weight is held twice: each is read back."""

    outline: Program  # its weights are on the meta device
    readers: Readers  # each gives a tensor that may be shared, and must not be written to
    device: torch.device
    lower: Callable[[Program], ProgramModule]

    def weights(self, names: Iterable[str]) -> dict[str, Tensor]:
        return {name: self.readers[name]().to(self.device, copy=True) for name in names}

    def program(self) -> Program:
        """The frozen program, with weights of its own."""
        return dataclasses.replace(self.outline.copy(), weights=self.weights(self.readers))
