"""Functions that are patched onto a model and hold its modules, such as a wrapper around a block's old `forward`.

`copy.deepcopy` shares functions, so the copy's would go on calling the original's modules.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from types import CellType, FunctionType, MethodType

from torch import nn


class _Closure:
    """The function with the modules of a copy, which `memo` is of. Its own copies follow their model too."""

    def __init__(self, function: FunctionType, memo: dict[int, object]) -> None:
        def followed(value: object) -> object:
            return copy.deepcopy(value, memo) if _is_part(value) else value

        cells = tuple(
            CellType(followed(x)) if _is_part(x := _held(c)) else c for c in function.__closure__ or ()
        )
        defaults = tuple(map(followed, function.__defaults__ or ()))
        own = FunctionType(function.__code__, function.__globals__, function.__name__, defaults, cells)
        own.__kwdefaults__ = {name: followed(x) for name, x in (function.__kwdefaults__ or {}).items()}
        vars(own).update({name: followed(x) for name, x in vars(function).items()})
        self.__wrapped__ = own

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.__wrapped__(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, object]) -> _Closure:
        return _Closure(self.__wrapped__, memo)


def rebind(result: nn.Module, memo: dict[int, object]) -> None:
    """Makes the attributes and hooks of `result`, which was copied with `memo`, hold its own modules."""
    for module in result.modules():
        for table in (vars(module), *(value for value in vars(module).values() if isinstance(value, dict))):
            for key, value in list(table.items()):
                function = value.__func__ if isinstance(value, MethodType) else value
                if isinstance(function, FunctionType) and _holds_parts(function):
                    closure = _Closure(function, memo)
                    table[key] = closure if value is function else functools.partial(closure, value.__self__)


def _holds_parts(function: FunctionType) -> bool:
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return any(map(_is_part, [*map(_held, function.__closure__ or ()), *defaults]))


def _held(cell: CellType) -> object:
    with contextlib.suppress(ValueError):  # it is empty
        return cell.cell_contents
    return None


def _is_part(value: object) -> bool:
    return isinstance(value.__self__ if isinstance(value, MethodType) else value, nn.Module)
