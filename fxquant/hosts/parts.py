"""The modules of a traced tree. Each is of a subclass of its own class, and finds its tensors in the program."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from fxquant.errors import InputError
from fxquant.hosts import sizes
from fxquant.hosts.caches import caches_in
from fxquant.hosts.inside import IN_PYTHON, PLACE, Place, place_of
from fxquant.hosts.reading import is_users
from fxquant.hosts.saving import SAVING, cannot_save
from fxquant.hosts.weights import WeightHandle
from fxquant.models.quantized import QuantizedModel


class Part(nn.Module):
    """It comes before the user's class, so it adds no public name that the class could have too."""

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        """A container makes its slices by calling its class, and those are plain modules."""
        return cls.__bases__[-1](*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        place: Place | None = vars(self).get(PLACE)  # a copy has none yet
        if place and name in place.slots and not (name in self._parameters or name in self._buffers):
            return place.inside.tensor(self, name)
        if place and (self, name) in place.inside.hidden:
            if place.inside in IN_PYTHON.get():
                return place.inside.hidden[self, name]
            raise AttributeError(
                f"The model's Python sets {name}, but the last call ran the graph, which sets no attribute. "
                "Return the value from forward, or use QuantizationMode.eager_mode."
            )
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        place = place_of(self)
        if name in place.slots and isinstance(value, Tensor | None):
            return place.inside.set_tensor(self, name, value)
        place.inside.note_setting(self, name, value)
        return super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        place = place_of(self)
        if name in place.slots:
            raise InputError(
                f"{place.slots[name].name} cannot be deleted from a quantized model. Set a new one."
            )
        place.inside.note_setting(self, name)
        super().__delattr__(name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *place_of(self).slots})

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """A model renews a table of positions in this way."""
        if name in place_of(self).slots:
            return setattr(self, name, tensor)
        return super().register_buffer(name, tensor, persistent)

    def get_parameter(self, target: str) -> Any:
        tensor = _from_slot(self, target, is_parameter=True)
        return super().get_parameter(target) if tensor is None else tensor

    def get_buffer(self, target: str) -> Tensor:
        tensor = _from_slot(self, target, is_parameter=False)
        return super().get_buffer(target) if tensor is None else tensor

    # A class's own versions of these would look for the tensors that are gone.

    def _apply(self, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return nn.Module._apply(self, change, recurse)

    def _save_to_state_dict(self, *args: Any) -> None:
        nn.Module._save_to_state_dict(self, *args)

    def _load_from_state_dict(self, *args: Any) -> None:
        nn.Module._load_from_state_dict(self, *args)


def _from_slot(module: nn.Module, target: str, *, is_parameter: bool) -> Tensor | None:
    path, _, name = target.rpartition(".")
    owner = module.get_submodule(path)
    slot = place_of(owner).slots.get(name) if isinstance(owner, Part) else None
    return getattr(owner, name) if slot and slot.is_parameter == is_parameter else None


class Inner(Part):
    """A module below the traced one. Taken alone, it is a float module with the dequantized weights."""

    def __call__(self, *args: object, **kwargs: object) -> Any:
        inside, call = place_of(self).inside, functools.partial(super().__call__, *args, **kwargs)
        return call() if inside in IN_PYTHON.get() else inside.in_python(call, caches_in([args, kwargs]))

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """Modules read their dtype and device off the first, and prompt tuning looks for the embedding here."""
        for path, module in self.named_modules(prefix=prefix) if recurse else [(prefix, self)]:
            slots = place_of(module).slots if isinstance(module, Inner) else {}
            for name in module._parameters | {
                name: slot for name, slot in slots.items() if slot.is_parameter
            }:
                if (x := getattr(module, name)) is not None:
                    yield f"{path}.{name}".lstrip("."), x

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs.get("destination") is not None:  # its root is asking
            return nn.Module.state_dict(self, *args, **kwargs)
        return copy.deepcopy(self).state_dict(**kwargs)

    def _apply(self, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        run = place_of(self).inside.run
        run.check_change(change)
        if change(probe := torch.empty(0, device=run.device)).device != probe.device:
            raise InputError(
                f"{place_of(self).path} shares one graph with the model around it. Move that as a whole."
            )
        return super()._apply(change, recurse)

    def __deepcopy__(self, memo: dict[int, object]) -> nn.Module:
        place, state = place_of(self), dict(vars(self))
        if id(place.inside) in memo:  # all of the tree is being copied
            other = memo[id(self)] = object.__new__(type(self))
            vars(other).update(copy.deepcopy(state, memo))
            return other
        alone = memo[id(self)] = object.__new__(own_class(self))
        del state[PLACE]
        vars(alone).update(copy.deepcopy(state, memo))
        for name, slot in place.slots.items():
            value = getattr(self, name)
            if isinstance(value, WeightHandle):
                value = nn.Parameter(value.tensor().clone(), requires_grad=False)
            (alone._parameters if slot.is_parameter else alone._buffers)[name] = copy.deepcopy(value, memo)
        return alone

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return same, (copy.deepcopy(self),)


class Parametrization(Inner):
    """Such as weight norm. The graph holds its result, and not the tensors that it is made from."""

    def forward(self) -> Tensor:
        weight = place_of(self).inside.parametrized(self)
        return super().forward() if weight is None else weight


def same(value: object) -> object:
    return value


def own_class(module: nn.Module) -> Any:
    """The user's."""
    return type(module).__bases__[-1] if isinstance(module, Part) else type(module)


def subclass(mixin: type, cls: type) -> type[Part]:
    return _subclass(mixin, cls)


@functools.cache
def _subclass(mixin: Any, cls: Any) -> type[Part]:
    # transformers looks its tables up by these names, and reads what the methods take.
    members: dict[str, object] = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    if not issubclass(mixin, QuantizedModel):
        members |= {name: cannot_save for name in SAVING if hasattr(cls, name)}
    elif issubclass(mixin, Part):
        for count in (sizes.num_parameters, sizes.get_memory_footprint):
            if hasattr(cls, count.__name__) and not is_users(getattr(cls, count.__name__)):
                members[count.__name__] = count
    for name in ("forward", "generate"):
        if (ours := getattr(mixin, name, None)) not in (None, nn.Module.forward):
            members[name] = _described_as(ours, getattr(cls, name))
    # A new class needs the instance's layout in its first base, and `ABC` before `nn.Module` alters that.
    layout = type(cls.__name__, (cls,), {"__module__": cls.__module__, "__qualname__": cls.__qualname__})
    bases = [base for base in mixin.__mro__ if base not in nn.Module.__mro__]  # each must come before `cls`
    return type(cls.__name__, (layout, *bases, cls), members)


def _described_as(method: Any, original: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(original)
    def described(self: Part, *args: object, **kwargs: object) -> object:
        return method(self, *args, **kwargs)

    return described
