"""Copies and pickles of traced modules, whose classes have no importable names."""

from __future__ import annotations

import copy
import io
import pickle
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fxquant.errors import InputError, first_line, warn
from fxquant.hosts import closures
from fxquant.hosts.inside import place_of
from fxquant.hosts.parts import Part, own_class, subclass
from fxquant.hosts.weights import WeightHandle
from fxquant.models.module import ProgramModule

if TYPE_CHECKING:
    from fxquant.hosts.traced import Traced

_BARE = "so it has only its graph, and not the float model's methods and attributes"


def weightless_copy(model: nn.Module) -> tuple[nn.Module, list[object]]:
    """The copy has only the types of the model's tensors. Also gives the attributes that it had to share."""
    memo: dict[int, object] = {id(module): object.__new__(type(module)) for module in model.modules()}
    for name, x in (*model.named_parameters(), *model.named_buffers()):
        why = "it reaches for that past the module that holds it. Use QuantizationMode.eager_mode."
        memo[id(x)] = WeightHandle.gone(name, x.shape, x.dtype, torch.device("cpu"), why)
    shared = []

    def copied(value: object) -> object:
        known = len(memo)
        try:
            return copy.deepcopy(value, memo)
        except Exception:  # a lock or an open file, say
            for key in list(memo)[known:]:
                del memo[key]
        if isinstance(value, dict):
            other = copy.copy(value)
            other.update({key: copied(item) for key, item in value.items()})
            return other
        shared.append(value)
        return value

    for module in model.modules():
        vars(memo[id(module)]).update({name: copied(value) for name, value in vars(module).items()})
        vars(memo[id(module)]).pop("_compiled_call_impl", None)
    result = memo[id(model)]
    assert isinstance(result, nn.Module)
    closures.rebind(result, memo)
    return result, shared


class Whole:
    """Stands for a traced module while that is copied or pickled."""

    def __init__(self, module: Traced) -> None:
        self.module = module

    def __deepcopy__(self, memo: dict[int, object]) -> Traced:
        return self.copy_into(object.__new__(type(self.module)), memo)

    def copy_into(self, other: Traced, memo: dict[int, object]) -> Traced:
        """`other` is an empty instance of the module's class."""
        memo[id(self.module)] = other
        memo |= {id(value): value for value in place_of(self.module).inside.shared}
        vars(other).update(copy.deepcopy(self.module._fxquant_state(), memo))
        return other._fxquant_restored()

    def __reduce__(self) -> tuple[object, ...]:
        """The tree is a pickle of its own, so that the graph still serves where its classes cannot be had."""
        inside, data = place_of(self.module).inside, io.BytesIO()
        pickler, edit = _Pickler(data, self.module), inside.edit()
        try:
            pickler.dump(self.module)
        except Exception as error:
            problem = f"{type(self.module).__name__} cannot be pickled ({first_line(error)})"
            if edit is not None:
                raise InputError(f"{problem}, and its graph will not do alone, as {edit}.") from error
            warn(f"{problem}, {_BARE}.")
            return copy.copy, (inside.run,)
        return _unpickled, (data.getvalue(), pickler.outside, inside.run if edit is None else None)


class _Pickler(pickle.Pickler):
    """Leaves tensors and programs to the outer pickler, which may be `torch.save`'s."""

    def __init__(self, file: io.BytesIO, root: Traced) -> None:
        super().__init__(file)
        self.root, self.outside = root, list[object]()

    def persistent_id(self, value: object) -> int | None:
        if isinstance(value, WeightHandle) or not isinstance(value, Tensor | ProgramModule):
            return None
        self.outside.append(value)
        return len(self.outside) - 1

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, weakref.ref):  # an RNN has these, and renews those that are dead
            return _dead_reference, ()
        if isinstance(value, WeightHandle) and value.layers:  # an RNN lists its weights, and renews that too
            why = "it was pickled outside the module that holds it."
            return WeightHandle.gone, (value.label, tuple(value.shape), value.dtype, value.device, why)
        if isinstance(value, Part) and place_of(value).inside is place_of(self.root).inside:
            state = self.root._fxquant_state() if value is self.root else vars(value)
            return _blank, (type(value).__bases__[1], own_class(value)), state, None, None, _set_state
        return NotImplemented


def _dead_reference() -> object:
    return weakref.ref(set[object]())


def _blank(mixin: type[Part], cls: type[nn.Module]) -> Part:
    return object.__new__(subclass(mixin, cls))


def _set_state(module: Part, state: dict[str, object]) -> None:
    vars(module).update(state)


def _unpickled(data: bytes, outside: Sequence[object], run: ProgramModule | None) -> nn.Module:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> object:
            return outside[index]

    try:
        return Unpickler(io.BytesIO(data)).load()._fxquant_restored()
    except (ImportError, AttributeError) as error:
        if run is None:
            raise
        warn(f"The model's class cannot be imported ({first_line(error)}), {_BARE}.")
        return run
