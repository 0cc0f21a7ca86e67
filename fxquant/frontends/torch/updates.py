"""Finds the tensors that a model replaces at each call. Tracing misses those, and would fix their latest values."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxquant.compat.torch_api import tensors_in
from fxquant.compat.transformers_rope import switching_ropes
from fxquant.errors import CaptureError
from fxquant.models import hugging_face
from fxquant.models.float_model import settings_of


class _Held(NamedTuple):
    tensor: Tensor
    alias: Tensor | None  # of an ordinary one. It keeps the memory that the tensor had, as `.data` may be set
    is_buffer: bool


def update_error(name: str) -> CaptureError:
    return CaptureError(
        f"The model writes to its own {name!r} when it runs, and a graph keeps no state. Remove the update (an "
        "exported model must be exported in eval mode), or use QuantizationMode.eager_mode."
    )


def refuse_updates(model: nn.Module, run: Callable[[], object]) -> None:
    """Calls `run` at least once. A table that is only built for new sizes stays at the second call, and is no state.

    Nor is a plain attribute that the next call does not read, such as a kept map of attention.
    """
    before = _held(model)
    run()
    if hugging_face.device_of(model).type == "meta" or not _replaced(before, model):
        return
    before = _held(model)
    with _Reads({id(held.tensor) for held in before.values()}) as reads:
        run()
    for (name, _), held in _replaced(before, model).items():
        if held.is_buffer or id(held.tensor) in reads.read:
            raise update_error(name)


def _held(model: nn.Module) -> dict[tuple[str, int], _Held]:
    """By each attribute's name, and the tensor's place in it. A RoPE that switches is traced along all its arms."""
    found, ropes = {}, switching_ropes(model)
    for path, module in model.named_modules():
        for name, value in {} if module in ropes else (settings_of(module) | module._buffers).items():
            for index, x in enumerate(_items(value)):
                if isinstance(x, Tensor):
                    alias = x.detach() if _is_ordinary(x) else None
                    found[f"{path}.{name}".lstrip("."), index] = _Held(x, alias, name in module._buffers)
    return found


def _items(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple | deque) else [value]


def _is_ordinary(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided


def _replaced(before: dict[tuple[str, int], _Held], model: nn.Module) -> dict[tuple[str, int], _Held]:
    now = _held(model)
    added = {key: new for key, new in now.items() if key not in before}
    return added | {
        key: old for key, old in before.items() if key not in now or _is_new(now[key].tensor, old)
    }


def _is_new(tensor: Tensor, old: _Held) -> bool:
    if old.alias is not None and _is_ordinary(tensor):
        return tensor.data_ptr() != old.alias.data_ptr()
    return tensor is not old.tensor


class _Reads(TorchFunctionMode):
    """Notes those of the `watched` tensors from which another is computed, by their ids."""

    def __init__(self, watched: set[int]) -> None:
        super().__init__()
        self.watched, self.read = watched, set[int]()

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = function(*args, **(kwargs or {}))
        if tensors_in(result):
            self.read |= self.watched.intersection(map(id, tensors_in((args, kwargs))))
        return result
