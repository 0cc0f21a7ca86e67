"""A planned program, run as it will be once it is frozen."""

from __future__ import annotations

import torch
from torch import Tensor, fx

from fxquant.ir.interpreter import Interpreter, Values
from fxquant.ir.observer import ActivationObserver, observer_at
from fxquant.ir.program import Program
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.runs.transfers import on_device


class Simulation(Interpreter):
    """Fake quantization, before QDQ is inserted: weights that have codes take their values, and each observer rounds.

    Codes and ranges are read when they are needed, so a calibration may go on choosing them.
    """

    def __init__(
        self,
        program: Program,
        device: torch.device | None = None,
        codes: dict[str, QuantizedTensor] | None = None,
    ) -> None:
        """`codes`, by weight, stand in for the program's own."""
        super().__init__(program, device)
        self.codes = program.solved if codes is None else codes
        self.biases: dict[str, Tensor] = {}  # corrected ones, which stand in for the program's

    def fork(self) -> Simulation:
        """One that later codes and biases do not reach."""
        fork = Simulation(self.program, self.device, dict(self.codes))
        fork.biases = dict(self.biases)
        return fork

    def load_weight(self, node: fx.Node) -> Tensor:
        name, weight = str(node.target), self.program.weight(node)
        if name in self.codes:
            return self.codes[name].map(lambda part: on_device(part, self.device)).dequantize(weight.dtype)
        return on_device(self.biases.get(name, weight), self.device)

    def stored_as(self, node: fx.Node) -> list[Tensor]:
        if (codes := self.codes.get(str(node.target))) is None:
            return super().stored_as(node)
        return [codes.packed, *(part for part in codes.params if part is not None)]

    def round_activation(self, observer: ActivationObserver, x: Tensor) -> Tensor:
        return observer.fake_quantizer()(x)

    def evaluate(self, node: fx.Node, values: Values) -> object:
        value = super().evaluate(node, values)
        observer = observer_at(self.program, node)
        return value if observer is None or observer.is_unreached else self.round_activation(observer, value)
