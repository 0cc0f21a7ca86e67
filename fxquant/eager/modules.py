"""What stands in the user's model in place of a layer."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from fxquant.compat.torch_api import tree_map_only
from fxquant.ir.layers import Layer, bias_of, layer_nodes, quantized_weight, weight_of
from fxquant.models import as_module, module_state
from fxquant.models.module import ProgramModule
from fxquant.workflow.watching import product_operands


@dataclass(frozen=True)
class Matrix:
    """The facts about a layer's weight that outlive its float values."""

    layer: Layer
    shape: tuple[int, ...]
    dtype: torch.dtype
    rank: int  # of the program's input


class QuantizedLayer(nn.Module):
    """Runs a one-layer program. `run` is that program's module: in float, frozen or lowered."""

    compute: Callable[[list[Tensor]], Sequence[object]] | None = None  # stands for `run`, in calibration

    def __init__(self, matrix: Matrix, run: ProgramModule) -> None:
        super().__init__()
        self.matrix, self.run = matrix, run

    def frozen(self) -> ProgramModule:
        """The module from which the weight's values can be read."""
        return self.run if self.run.source is None else as_module(self.run.frozen_program())

    def extra_repr(self) -> str:
        return f"{self.matrix.layer.kind}, {self.matrix.shape}"

    def forward(self, input: Tensor) -> Tensor:
        layer, rank, x = self.matrix.layer, self.matrix.rank, input
        if layer.kind == "linear":
            rows = x if x.dim() == rank else x.reshape(*[1] * (rank - 2), -1, x.shape[-1])
            y = self._run(rows) if x.numel() else x.new_empty(0, self.matrix.shape[0])
            return y.reshape(*x.shape[:-1], self.matrix.shape[0])
        if layer.kind == "embedding":
            return self._run(x.reshape(-1)).reshape(*x.shape, self.matrix.shape[1])
        return self._run(x) if x.dim() == rank else self._run(x[None])[0]

    def _run(self, x: Tensor) -> Any:
        return self.run(x) if self.compute is None else self.compute([x])[0]

    def values(self) -> Tensor:
        """The weight as the layer computes with it."""
        return self._constant(weight_of(self.node))

    @property
    def node(self) -> fx.Node:
        return next(layer_nodes(self.run.outline))

    def _constant(self, node: fx.Node) -> Tensor:
        program = self.run.outline
        if self.run.source is not None:
            weights = self.run.source.weights(str(part.target) for part in node.all_input_nodes or [node])
            program = dataclasses.replace(program, weights=weights)
        codes = quantized_weight(program, node)
        return program.weight(node) if codes is None else codes.dequantize(self.matrix.dtype)


def guard(model: nn.Module) -> Callable[[], None]:
    """Makes the model refuse what a quantized layer would, before the modules in front of that layer have changed.

    Returns the function that takes the guard off.
    """
    vars(model)["_apply"] = functools.partial(_guarded_apply, model)
    vars(model)["load_state_dict"] = functools.partial(_guarded_load, model)

    def undo() -> None:
        del vars(model)["_apply"], vars(model)["load_state_dict"]

    return undo


def _quantized_layers(model: nn.Module) -> dict[str, QuantizedLayer]:
    return {path: module for path, module in model.named_modules() if isinstance(module, QuantizedLayer)}


def _guarded_apply(model: nn.Module, change: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    for layer in _quantized_layers(model).values():
        layer.run.check_change(change)
    return type(model)._apply(model, change, recurse)


def _guarded_load(
    model: nn.Module, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False
) -> object:
    for path, layer in _quantized_layers(model).items():
        if (name := f"{layer.matrix.layer.name}.weight") in state_dict:
            raise module_state.StateError.about(f"it holds the float {name}")
        layer.run.check_state(state_dict, f"{path}.run.", strict)
    return type(model).load_state_dict(model, state_dict, strict, assign)


class ReplacedModule(QuantizedLayer):
    """Takes the place of a whole torch.nn layer, and keeps the attributes that models read from those."""

    def __init__(self, matrix: Matrix, run: ProgramModule, original: nn.Module) -> None:
        super().__init__(matrix, run)
        for name, value in vars(original).items():
            if (
                not name.startswith("_")
                and name != "bias"
                and isinstance(value, (int, float, str, tuple, type(None)))
            ):
                setattr(self, name, value)

    @property
    def bias(self) -> Tensor | None:
        node = bias_of(self.node)
        return None if node is None else self._constant(node)

    @property
    def weight(self) -> WeightHandle:
        return WeightHandle([self], runs_layers=False)


@dataclass(eq=False, repr=False)
class WeightHandle:
    """Stands for a weight that a model uses through functions.

    A product with it, or with one expert of it, runs that quantized layer. Any other use gets the
    dequantized values.
    """

    layers: Sequence[QuantizedLayer]
    is_stack: bool = False
    transposed: bool = False
    runs_layers: bool = True

    def tensor(self) -> Tensor:
        values = (
            torch.stack([layer.values() for layer in self.layers])
            if self.is_stack
            else self.layers[0].values()
        )
        return values.mT if self.transposed else values

    @property
    def shape(self) -> torch.Size:
        shape = self.layers[0].matrix.shape
        shape = shape[::-1] if self.transposed else shape
        return torch.Size((len(self.layers), *shape) if self.is_stack else shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.layers[0].matrix.dtype

    @property
    def device(self) -> torch.device:
        return self.layers[0].run.device

    @property
    def mT(self) -> WeightHandle | Tensor:
        is_matrix = len(self.layers[0].matrix.shape) == 2
        return dataclasses.replace(self, transposed=not self.transposed) if is_matrix else self.tensor().mT

    @property
    def T(self) -> WeightHandle | Tensor:
        return self.mT if len(self.shape) == 2 else self.tensor().T

    def t(self) -> WeightHandle | Tensor:
        return self.T

    def transpose(self, first: int, second: int) -> WeightHandle | Tensor:
        rank = len(self.shape)
        return (
            self.mT
            if {first % rank, second % rank} == {rank - 2, rank - 1}
            else self.tensor().transpose(first, second)
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(
        self, index: int | slice | Tensor | tuple[int | slice | Tensor, ...]
    ) -> WeightHandle | Tensor:
        if self.is_stack and (isinstance(index, int) or (isinstance(index, Tensor) and index.dim() == 0)):
            return dataclasses.replace(self, layers=[self.layers[int(index)]], is_stack=False)
        return self.tensor()[index]

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") or "layers" not in vars(self):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = _run_layer(function, args, kwargs or {})
        if result is None:
            args, kwargs = tree_map_only(WeightHandle, WeightHandle.tensor, (args, kwargs or {}))
            return function(*args, **kwargs)
        return result


for _name in ("add", "sub", "mul", "truediv", "matmul"):
    _apply = getattr(operator, _name)
    setattr(WeightHandle, f"__{_name}__", lambda self, other, apply=_apply: apply(self.tensor(), other))
    setattr(WeightHandle, f"__r{_name}__", lambda self, other, apply=_apply: apply(other, self.tensor()))


def _run_layer(function: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Tensor | None:
    if function is functional.embedding and len(args) > 1 and isinstance(table := args[1], WeightHandle):
        is_table = table.layers[0].matrix.layer.kind == "embedding" and not table.transposed
        return (
            table.layers[0](args[0])
            if is_table and table.runs_layers and not kwargs.get("max_norm")
            else None
        )
    if (operands := product_operands(function, args, kwargs)) is None:
        return None
    x, handle, bias, transposed = operands
    if not (isinstance(handle, WeightHandle) and handle.runs_layers):
        return None
    if handle.transposed != transposed or handle.layers[0].matrix.layer.kind != "linear":
        return None
    ends = kwargs.get("offs", args[2] if len(args) > 2 and transposed and bias is None else None)
    if not handle.is_stack:
        y = handle.layers[0](x)
    elif isinstance(ends, Tensor):
        *runs, unrouted = x.tensor_split(ends.tolist())
        outputs = [layer(run) for layer, run in zip(handle.layers, runs, strict=True)]
        y = torch.cat([*outputs, unrouted.new_zeros(len(unrouted), outputs[0].shape[1])])
    elif x.dim() == 3 and len(x) == len(handle.layers):
        y = torch.stack([layer(rows) for layer, rows in zip(handle.layers, x, strict=True)])
    else:
        return None
    return y if bias is None else y + bias
