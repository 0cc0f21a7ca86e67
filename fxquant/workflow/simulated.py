"""A trainable simulation that is called like its model."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from fxquant.calibration.training import TrainableSimulation
from fxquant.ir.program import Program
from fxquant.models import as_module


class SimulatedModel(TrainableSimulation):
    def __init__(self, program: Program, weights: bool | Collection[str]) -> None:
        super().__init__(program, weights=weights)
        # The program's module turns a call into the graph's inputs, and its outputs into the model's.
        module = as_module(program.copy())
        module.run_graph = self.run  # type: ignore[method-assign]
        self._call = module.forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)
