"""A trainable simulation that is called like its model."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from fxquant.calibration.training import TrainableSimulation
from fxquant.errors import ConfigError
from fxquant.ir.layers import OPERANDS
from fxquant.ir.program import Program
from fxquant.models import as_module
from fxquant.models.module import ProgramModule


class SimulatedModel(TrainableSimulation):
    caller: ProgramModule  # no child, as its weights are not used

    def __init__(self, program: Program, weights: bool | Collection[str]) -> None:
        if any(map(OPERANDS.has, program.graph.nodes)):
            raise ConfigError(
                "The constant operands that all_operators rounds cannot be simulated. Use fq.prepare_qat."
            )
        super().__init__(program, weights=weights)
        # The program's module turns a call into the graph's inputs, and its outputs into the model's.
        vars(self)["caller"] = as_module(program.copy())
        vars(self.caller)["run_graph"] = self.run

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.caller.forward(*args, **kwargs)
