"""What stands in the user's model in place of a layer."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from fxquant.hosts.layers import Matrix, QuantizedLayer
from fxquant.hosts.weights import WeightHandle
from fxquant.ir.layers import bias_of
from fxquant.models import module_state
from fxquant.models.module import ProgramModule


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
    return type(model)._apply(model, module_state.keeping_ties(change), recurse)


def _guarded_load(
    model: nn.Module, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False
) -> object:
    for path, layer in _quantized_layers(model).items():
        if (name := f"{layer.matrix.layer.name}.weight") in state_dict:
            raise module_state.StateError.about(f"it holds the float {name}")
        layer.run.check_state(state_dict, f"{path}.run.", strict)
    return type(model).load_state_dict(model, state_dict, strict, assign)


class ReplacedModule(QuantizedLayer):
    """Takes the place of a whole torch.nn layer. It is of a subclass of that layer's class, and has its attributes."""

    def __init__(self, matrix: Matrix, run: ProgramModule, original: nn.Module) -> None:
        super().__init__(matrix, run)
        cls: type = type(original)
        self.__class__ = _subclass(cls)
        for name, value in vars(original).items():
            is_plain = isinstance(value, (int, float, str, tuple, type(None)))
            if is_plain and not name.startswith("_") and name != "bias":
                setattr(self, name, value)

    @property
    def bias(self) -> Tensor | None:
        node = bias_of(self.node)
        return None if node is None else self.constant(node)

    @property
    def weight(self) -> WeightHandle:
        return WeightHandle(f"{self.matrix.layer.name}.weight", [self], self.device, runs_layers=False)

    def __setattr__(self, name: str, value: Any) -> None:
        """Libraries tie a weight again, or put it back, and that changes nothing."""
        if name not in ("weight", "bias"):
            super().__setattr__(name, value)
        elif not _is_same(getattr(self, name), value):
            self.weight.refuse_write()

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        """The subclass has no importable name. peft copies a layer to train all of it, so it gets one in float."""
        cls = type(self).__bases__[1]
        if not any(
            frame.f_globals.get("__package__") == "peft.utils" for frame, _ in traceback.walk_stack(None)
        ):
            return _blank, (cls,), self.__getstate__()
        settings = {name: value for name, value in vars(self).items() if name != "matrix"}
        tensors = {"weight": self.values(), **({} if cls is nn.Embedding else {"bias": self.bias})}
        parameters = {
            name: x if x is None else nn.Parameter(x, requires_grad=False) for name, x in tensors.items()
        }
        return object.__new__, (cls,), settings | vars(nn.Module()) | {"_parameters": parameters}


def _is_same(own: Tensor | None, new: Tensor | None) -> bool:
    if own is None or new is None:
        return own is new
    return own.shape == new.shape and (isinstance(new, WeightHandle) or own.equal(new))


@functools.cache
def _subclass(cls: type) -> type[ReplacedModule]:
    return type(f"Quantized{cls.__name__}", (ReplacedModule, cls), {"__module__": __name__})


def _blank(cls: type) -> ReplacedModule:
    return object.__new__(_subclass(cls))
