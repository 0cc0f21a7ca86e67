"""A model with one block in place of each stack, on which other sizes are tried at a fraction of the cost."""

from __future__ import annotations

import copy

from torch import nn

_FEWEST_BLOCKS = 4  # with fewer, a second trace costs more than it saves


def thinned(module: nn.Module) -> nn.Module:
    """A copy that shares its layers; or the module itself, if it holds no stack of blocks that look alike."""
    children = dict(module._modules)
    if type(module) is nn.ModuleList and len(module) >= _FEWEST_BLOCKS and len(set(map(_form, module))) == 1:
        return nn.ModuleList([module[0]])
    thin = {name: None if child is None else thinned(child) for name, child in children.items()}
    if all(thin[name] is child for name, child in children.items()):
        return module
    result = copy.copy(module)
    vars(result)["_modules"] = thin
    return result


def _form(block: nn.Module) -> tuple[object, ...]:
    return *map(type, block.modules()), *(x.shape for x in (*block.parameters(), *block.buffers()))
