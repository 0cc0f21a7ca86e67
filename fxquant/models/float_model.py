"""Reading and running the user's own model, so that it is left as it was."""

from __future__ import annotations

import collections
import contextlib
import copy
import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from fxquant.compat import torch_api
from fxquant.config.fields import class_name

_CONTAINERS = (dict, list, set, collections.deque)
# The last is set when transformers hooks a model's layers, at the first call for their hidden states.
_NO_SETTINGS = {*vars(nn.Module()), "_output_capturing_hooks_installed"}
_NO_SETTINGS |= {"name_or_path", "hf_device_map"}  # these say where it came from and where it is


@contextlib.contextmanager
def attributes_kept(model: nn.Module) -> Iterator[None]:
    """Some models adapt to a call for good: one shrinks its window to a small image, another hooks its layers."""
    own = [vars(module) for module in model.modules()]
    held = [*own, *(value for table in own for value in table.values() if isinstance(value, _CONTAINERS))]
    copies: list[Any] = [dict(box) if isinstance(box, dict) else list(box) for box in held]
    weights = [
        (x, _stamp(x))
        for table in own
        for x in table["_parameters"].values()
        if x is not None and not is_lazy(x)
    ]
    try:
        yield
    finally:
        if any(_stamp(x) != stamp for x, stamp in weights):
            # It has rescaled its weights, and would do so again without the flag that says so.
            for table, before in zip(own, copies, strict=False):
                before.update(
                    {name: x for name, x in table.items() if type(x) is bool and name not in _NO_SETTINGS}
                )
        for box, before in zip(held, copies, strict=True):
            if not _same_items(box, before):
                _refill(box, before)


def _stamp(weight: nn.Parameter) -> object:
    """It changes when the weight is written to. No count is kept for one that was made in inference mode."""
    if weight.is_inference() and type(weight) is nn.Parameter and weight.dim() > 1 and not weight.is_meta:
        return weight[(slice(2),) * weight.dim()].tolist()
    return torch_api.write_count(weight)


def _refill(box: Any, items: Collection[Any]) -> None:
    if isinstance(box, dict):  # never empty meanwhile, as it may be a module's own table
        for name in box.keys() - items:
            del box[name]
    else:
        box.clear()
    (box.update if isinstance(box, dict | set) else box.extend)(items)


def _is_same(a: object, b: object) -> bool:
    return a is b or (isinstance(a, int | float | str) and type(a) is type(b) and a == b)


def _same_items(a: Collection[object], b: Collection[object]) -> bool:
    if isinstance(a, set):  # a copy may have another order
        return a == b
    ours, theirs = ([*box, *box.values()] if isinstance(box, dict) else box for box in (a, b))
    return len(a) == len(b) and all(map(_is_same, ours, theirs))


def settings_of(module: nn.Module) -> dict[str, object]:
    """Its attributes but for nn.Module's own, as they are now."""
    return {
        name: copy.copy(value) if isinstance(value, _CONTAINERS) else value
        for name, value in vars(module).items()
        if name not in _NO_SETTINGS
    }


def is_same_setting(old: object, new: object) -> bool:
    if isinstance(old, _CONTAINERS) and isinstance(new, _CONTAINERS):
        return _same_items(old, new)
    return _is_same(old, new) or (inspect.ismethod(old) and old == new)


def changed_settings(module: nn.Module, before: Mapping[str, object]) -> set[str]:
    now = {name: value for name, value in vars(module).items() if name not in _NO_SETTINGS}
    return (now.keys() ^ before.keys()) | {
        name for name in now if not is_same_setting(before.get(name), now[name])
    }


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Runs the model in eval mode without gradients, then puts its modes and buffers back."""
    modes = [(module, module.training, dict(module._buffers)) for module in model.modules()]
    contents = [(buffer, buffer.clone()) for buffer in model.buffers() if not buffer.is_meta]
    for module, _, _ in modes:
        module.training = False  # not .eval(), which subclasses override and exported modules refuse
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training, buffers in modes:
            module.training = training
            module._buffers.update(buffers)
        for buffer, content in contents:
            if not torch.equal(buffer, content):
                buffer.data.copy_(content)


def module_classes(model: nn.Module) -> dict[str, tuple[str, ...]]:
    return {
        path: tuple(class_name(cls) for cls in type(module).__mro__[:-1])
        for path, module in model.named_modules(remove_duplicate=False)
    }


def tensor_names(model: nn.Module) -> dict[int, list[str]]:
    """All the names of each parameter and buffer, by its id."""
    names: dict[int, list[str]] = {}
    for name, tensor in [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]:
        names.setdefault(id(tensor), []).append(name)
    return names
