"""Reading and running the user's own model, so that it is left as it was."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from fxquant.config.fields import class_name


@contextlib.contextmanager
def attributes_kept(model: nn.Module) -> Iterator[None]:
    """Some models adapt to a call for good: one shrinks its window to a small image, another hooks its layers."""
    own = [vars(module) for module in model.modules()]
    tables = [*own, *(value for table in own for value in table.values() if isinstance(value, dict))]
    copies = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, before in zip(tables, copies, strict=True):
            for name in table.keys() - before.keys():
                del table[name]
            table.update(
                {name: value for name, value in before.items() if table.get(name, table) is not value}
            )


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
