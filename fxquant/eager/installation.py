"""Swapping quantized layers into a model, and out again."""

from __future__ import annotations

import copy
import itertools
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from torch import nn

from fxquant.eager.discovery import WeightSite
from fxquant.eager.modules import QuantizedLayer, WeightHandle, guard
from fxquant.errors import ExportError
from fxquant.ir.metadata import Metadata
from fxquant.ir.program import Carried, Event, Origin

STATE = "_fxquant_eager"
_SAVING = ("save_pretrained", "push_to_hub")


@dataclass
class EagerState:
    """What an eager model keeps of its quantization. It holds no float copy of a quantized weight."""

    layers: list[tuple[str, Origin, list[QuantizedLayer]]] = field(default_factory=list)  # by site
    events: list[Event] = field(default_factory=list)
    cache: Any = None  # a CacheCodec
    metadata: Metadata = field(default_factory=Metadata)
    module_classes: dict[str, tuple[str, ...]] = field(default_factory=dict)  # from before the swap
    example: Any = None
    carried: Carried = field(default_factory=Carried)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle may be shipped. The example is the user's data, and the folder this machine's."""
        return vars(self) | {"example": None, "carried": replace(self.carried, folder=None)}

    def __deepcopy__(self, memo: dict[int, Any]) -> EagerState:
        twin = memo[id(self)] = EagerState()
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def state_of(model: object) -> EagerState | None:
    return vars(model).get(STATE) if isinstance(model, nn.Module) else None


def _cannot_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise ExportError(
        "save_pretrained and push_to_hub would write a folder from which from_pretrained cannot rebuild this "
        "quantized model. Use fq.export(model, folder, 'compressed-tensors'), which transformers loads, or fq.save."
    )


def _guard_outer_model(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    """A module does not know the model around it, whose save_pretrained shows only as a call for its state."""
    callers = (
        (frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None)
    )
    if prefix and ("transformers.modeling_utils", "save_pretrained") in callers:
        _cannot_save()


def refuse_saving(model: nn.Module) -> Callable[[], None]:
    """Returns the function that allows it again."""
    modules = [module for module in model.modules() if hasattr(type(module), "save_pretrained")]
    for module in modules:
        vars(module).update(dict.fromkeys(_SAVING, _cannot_save))
    hook = model.register_state_dict_pre_hook(_guard_outer_model)

    def undo() -> None:
        hook.remove()
        for module, name in itertools.product(modules, _SAVING):
            vars(module).pop(name, None)

    return undo


def install(
    model: nn.Module, layers: Mapping[WeightSite, Sequence[QuantizedLayer]], cache: Any = None
) -> Callable[[], None]:
    """Returns the function that puts the model back as it was."""
    touched = [(m, dict(m._modules), dict(m._parameters)) for m in model.modules()]
    replacements = {id(site.owner): own[0] for site, own in layers.items() if site.replaces_owner}
    for module, children, _ in touched:
        module._modules.update(
            {name: replacements[id(c)] for name, c in children.items() if id(c) in replacements}
        )
    handled = [site for site in layers if not site.replaces_owner]
    for site in handled:
        del site.owner._parameters[site.attribute]
        site.owner.add_module(f"quantized_{site.attribute}", nn.ModuleList(layers[site]))
        is_stack, transposed = len(site.matrices) > 1, site.origin.transposed
        vars(site.owner)[site.attribute] = WeightHandle(
            layers[site], is_stack=is_stack, transposed=transposed
        )
    unguard, allow_saving = guard(model), refuse_saving(model)
    hook = None if cache is None else model.register_forward_pre_hook(cache, with_kwargs=True)

    def undo() -> None:
        for site in handled:
            del vars(site.owner)[site.attribute]
        for module, children, parameters in touched:
            for table, entries in ((module._modules, children), (module._parameters, parameters)):
                table.clear()
                table.update(entries)  # type: ignore[arg-type]
        unguard()
        allow_saving()
        if hook is not None:
            hook.remove()
        vars(model).pop(STATE, None)

    return undo
