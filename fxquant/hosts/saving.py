"""Keeps a library's own `save_pretrained` from writing a folder that nothing can load."""

from __future__ import annotations

import functools
import itertools
import traceback
from collections.abc import Callable
from typing import NoReturn

from torch import nn

from fxquant.errors import ExportError
from fxquant.models.quantized import QuantizedModel

SAVING = ("save_pretrained", "push_to_hub")


def cannot_save(*args: object, **kwargs: object) -> NoReturn:
    raise ExportError(
        "Only the module that was quantized can be saved, and no part of it or model around it, which "
        "from_pretrained could not rebuild. Call save_pretrained or fq.export on that module."
    )


def guard_outer_model(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    """A module does not know the model around it, whose save_pretrained shows only as a call for its state."""
    callers = (
        (frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None)
    )
    if prefix and ("transformers.modeling_utils", "save_pretrained") in callers:
        cannot_save()


def refuse_saving(model: nn.Module) -> Callable[[], None]:
    """Lets the model save itself whole, and none of its parts. Returns the function that undoes that."""
    modules = [module for module in model.modules() if hasattr(type(module), "save_pretrained")]
    for module in modules:
        vars(module).update(dict.fromkeys(SAVING, cannot_save))
    own = {name: functools.partial(getattr(QuantizedModel, name), model) for name in SAVING}
    if model in modules and hasattr(type(model), "save"):  # sentence-transformers' name for it
        own["save"] = own["save_pretrained"]
    vars(model).update(own)
    hook = model.register_state_dict_pre_hook(guard_outer_model)

    def undo() -> None:
        hook.remove()
        for module, name in itertools.product((model, *modules), own):
            vars(module).pop(name, None)

    return undo
