"""The simulation with parameters that an optimizer can step."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.analysis.originals import set_trained
from fxquant.calibration import biases
from fxquant.calibration.rounding import round_to_nearest, scale_groups, unsolved_layers
from fxquant.calibration.simulation import Simulation
from fxquant.errors import ConfigError, InputError, suggest
from fxquant.ir.interpreter import Values
from fxquant.ir.layers import PLAN, bias_of, plan_of, weight_of
from fxquant.ir.observer import ActivationObserver, observer_at
from fxquant.ir.program import Program
from fxquant.numerics.fitting import FakeQuantizer
from fxquant.numerics.grid import QParams, dequantize, fake_quantize
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.numerics.trainable import TrainableParams
from fxquant.runs.modes import ordinary


class TrainableSimulation(Simulation, nn.Module):
    """It maps the graph's inputs to its outputs, exactly as the program will once it is written back and frozen.

    `weight_params` and `activation_params` hold the scales and offsets, by weight and by observer. `weights` holds
    float32 copies of the weights that train. The codes of those are rounded afresh in each run, and all others are
    fixed. It keeps to the program as it was, and only `write_back` changes that.
    """

    def __init__(
        self,
        program: Program,
        device: torch.device | None = None,
        *,
        weights: bool | Collection[str] = False,
        home: torch.device | None = None,
    ) -> None:
        """`weights` has the names of those to train, among `program.weights`. True means the model's parameters.

        The codes and parameters stay at `home`, if that is not the device, and go there as they are read.
        """
        _check_stage(program)
        self.source, program = program, program.copy()  # later passes change theirs in place
        rest = unsolved_layers(program, program.solved)
        rounded = round_to_nearest(program, rest, device or program.device, search=False)
        super().__init__(program, device, program.solved | rounded)
        self.home = home or self.device
        self.observers = {observer: name for name, observer in _observers(program).items()}
        self.activation_params = nn.ModuleDict()
        for observer, name in self.observers.items():
            start = observer.params().map(lambda part: part.to(self.home))
            self.activation_params[name] = TrainableParams(observer.quantizer.grid, start)

        layers = unsolved_layers(program, {})
        self.layers = {str(weight_of(layer).target): layer for layer in layers}
        self.weight_params = nn.ModuleDict()
        for name, layer in self.layers.items():
            codes = self.codes[name].to(self.home)
            if (bias := self._planned_bias(layer)) is not None:
                codes = biases.codes_with_room(
                    layer, program.weight(bias), self._input_rounding(layer), codes
                )
            self.codes[name], self.weight_params[name] = codes, TrainableParams(codes.grid, codes.params)
        for group in scale_groups(layers):
            first, *others = (self._params_of(str(weight_of(layer).target)) for layer in group)
            for params in others:
                params.tie_to(first)

        self.weights, self.on_grid = nn.ParameterDict(), set[str]()
        for name in _trained_weights(program, weights):
            weight = program.weights[name].detach().to(self.home, torch.float32, copy=True)
            if name in self.codes:
                codes, solved = self.codes[name], self.codes[name].dequantize()
                if not torch.equal(fake_quantize(weight, codes.grid, codes.params), solved):
                    weight = solved
                    self.on_grid.add(name)
            self.weights[name] = nn.Parameter(weight)

    def forward(self, inputs: Sequence[Tensor]) -> list[Any]:
        return self.run(inputs)

    def write_back(self) -> None:
        """Gives the program the present codes, parameters and weights, for freezing to store."""
        if _rounded_parts(self.source) != _rounded_parts(self.program):
            raise InputError(
                "Other passes have changed the program since it was simulated. "
                "Call write_back() before after_pass returns."
            )
        self.write_to(self.source)

    @torch.no_grad()
    def write_to(self, program: Program) -> None:
        for name, weight in self.weights.items():
            if name not in self.codes:
                set_trained(program, name, weight)
        for name, codes in self.codes.items():
            params = self._params_of(name).stored()
            params = self._with_room(name, FakeQuantizer(codes.grid, params)).params
            if name in self.weights:
                codes = QuantizedTensor.from_float(
                    self._latent(name, params).to(self.home), codes.grid, params
                )
            program.solved[name] = dataclasses.replace(codes, params=params).map(program.stored)
        for name, observer in _observers(program).items():
            observer.set_params(self._params_of(name).stored())

    def load_weight(self, node: fx.Node) -> Tensor:
        name, dtype = str(node.target), self.program.weight(node).dtype
        if name not in self.codes:
            weight = self.weights[name] if name in self.weights else ordinary(super().load_weight(node))
            return weight.to(self.device, dtype)
        grid, params, _ = self._weight_rounding(name)
        if name in self.weights:
            return fake_quantize(self._latent(name, params), grid, params, dtype)
        return dequantize(self.codes[name].to(self.device).codes(), grid, params, dtype)

    def round_activation(self, observer: ActivationObserver, x: Tensor) -> Tensor:
        return self._activation_rounding(observer)(x)

    def evaluate(self, node: fx.Node, values: Values) -> object:
        if (source := self._planned_bias(node)) is not None:
            bias, name = self.load_weight(source), str(weight_of(node).target)
            weight = self._weight_rounding(name) if name in self.codes else None
            if rounding := biases.bias_rounding(node, bias.detach(), self._input_rounding(node), weight):
                values = values | {source: rounding(bias)}
        return super().evaluate(node, values)

    def _params_of(self, name: str) -> TrainableParams:
        params = (self.weight_params if name in self.codes else self.activation_params)[name]
        assert isinstance(params, TrainableParams)
        return params

    def _present(self, name: str) -> QParams:
        return self._params_of(name)().map(lambda part: part.to(self.device))

    def _planned_bias(self, layer: fx.Node) -> fx.Node | None:
        return bias_of(layer) if plan_of(layer).bias else None

    def _activation_rounding(self, observer: ActivationObserver) -> FakeQuantizer:
        quantizer = observer.quantizer
        return FakeQuantizer(quantizer.grid, self._present(self.observers[observer]), quantizer.is_dynamic)

    def _input_rounding(self, layer: fx.Node) -> FakeQuantizer | None:
        observer = observer_at(self.program, layer.args[0])
        return None if observer is None or observer.is_unreached else self._activation_rounding(observer)

    def _weight_rounding(self, name: str) -> FakeQuantizer:
        return self._with_room(name, FakeQuantizer(self.codes[name].grid, self._present(name)))

    def _with_room(self, name: str, weight: FakeQuantizer) -> FakeQuantizer:
        """Scales stop where the bias would overflow, so that freezing has nothing to coarsen."""
        layer, scale = self.layers[name], self.codes[name].params.scale
        if (bias := self._planned_bias(layer)) is None or scale is None or scale.dtype is not torch.float32:
            return weight
        params = biases.params_with_room(layer, self.load_weight(bias), self._input_rounding(layer), weight)
        return weight._replace(params=params)

    def _latent(self, name: str, params: QParams) -> Tensor:
        """The weight to round.

        A solver's errors cancel, and one code that flips by chance undoes that. So such a weight starts on its grid
        points, and moves along with its scales. A code then changes only where gradients keep pushing it.
        """
        weight, grid = self.weights[name].to(self.device), self.codes[name].grid
        start = self._params_of(name).start
        if name not in self.on_grid or start.scale is None or not start.scale.is_floating_point():
            return weight
        first, now = (
            own.map(lambda part: part.to(self.device)).spread(grid, weight.shape)._replace(zero_point=None)
            for own in (start, params)
        )
        return now.value(first.positions(weight))


def _observers(program: Program) -> dict[str, ActivationObserver]:
    found = {name: x for name, x in program.modules.items() if isinstance(x, ActivationObserver)}
    return {name: observer for name, observer in found.items() if not observer.is_unreached}


def _rounded_parts(program: Program) -> tuple[list[str], list[int]]:
    """The observers' names, and where the planned weights lie. A rewrite or freezing changes them."""
    weights = (program.weight(weight_of(layer)) for layer in unsolved_layers(program, {}))
    return list(_observers(program)), [weight.data_ptr() for weight in weights]


def _check_stage(program: Program) -> None:
    if program.device.type == "meta":
        raise InputError(
            "This program is on the meta device, so it has no values to simulate. Load the model."
        )
    plans = [PLAN.of(node) for node in program.graph.nodes if PLAN.has(node)]
    rounds_activations = any(any(plan.inputs) or plan.output for plan in plans)
    if not plans or (rounds_activations and not _observers(program)):
        raise InputError(
            "A program can be simulated while it has its plans and its observers. Take it from after_pass, "
            "at the last pass before 'insert_qdq'."
        )


def _trained_weights(program: Program, asked: bool | Collection[str]) -> list[str]:
    floats = [name for name, weight in program.weights.items() if weight.is_floating_point()]
    if isinstance(asked, bool):
        origins = program.origins
        return [name for name in floats if asked and name in origins and origins[name].is_parameter]
    names = [asked] if isinstance(asked, str) else list(asked)
    for name in names:
        if name not in floats:
            raise ConfigError(
                f"The program has no float weight {name!r}.{suggest(name, floats)} See its `weights` for their names."
            )
    return names
