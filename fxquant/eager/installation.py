"""Swapping quantized layers into a model, and out again."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from fxquant.compat import transformers_drafts
from fxquant.eager.layers import EagerLayer
from fxquant.eager.modules import guard
from fxquant.hosts.layers import QuantizedLayer
from fxquant.hosts.saving import refuse_saving
from fxquant.hosts.weights import WeightHandle
from fxquant.ir.layers import Layer
from fxquant.ir.metadata import Metadata
from fxquant.ir.program import Carried, Event, Origin
from fxquant.models.module import ProgramModule
from fxquant.workflow.recording import Compute
from fxquant.workflow.survey import WeightSite

if TYPE_CHECKING:
    from fxquant.eager.cache import CacheCodec

STATE, _TIES = "_fxquant_eager", "_tied_weights_keys"


class SwappedWeight(NamedTuple):
    name: str
    origin: Origin
    layers: list[QuantizedLayer]  # one, or one for each expert


@dataclass
class EagerState:
    """What an eager model keeps of its quantization. It holds no float copy of a quantized weight."""

    layers: list[SwappedWeight]
    float_layers: dict[Layer, Origin]  # the linear layers and experts that were left as they are
    fused_with: dict[str, str]  # for each layer that servers fuse, the first of its set
    metadata: Metadata
    module_classes: dict[str, tuple[str, ...]]  # from before the swap
    carried: Carried
    events: list[Event]
    cache: CacheCodec | None
    example: object

    @property
    def modules(self) -> list[QuantizedLayer]:
        return [layer for weight in self.layers for layer in weight.layers]

    @property
    def is_lowered(self) -> bool:
        return any(layer.run.source for layer in self.modules)

    def __getstate__(self) -> dict[str, object]:
        """A pickle may be shipped. The example is the user's data, and the folder this machine's."""
        return vars(self) | {"example": None, "carried": replace(self.carried, folder=None)}

    def __deepcopy__(self, memo: dict[int, object]) -> EagerState:
        other = memo[id(self)] = replace(self)
        vars(other).update(copy.deepcopy(vars(self), memo))
        return other


def state_of(model: object) -> EagerState | None:
    return vars(model).get(STATE) if isinstance(model, nn.Module) else None


def by_site(modules: Mapping[EagerLayer, QuantizedLayer]) -> dict[WeightSite, list[QuantizedLayer]]:
    sites: dict[WeightSite, list[QuantizedLayer]] = {}
    for layer, module in modules.items():
        sites.setdefault(layer.site, []).append(module)
    return sites


@contextlib.contextmanager
def computing(
    model: nn.Module,
    runs: Mapping[EagerLayer, ProgramModule],
    cache: CacheCodec | None,
    compute: Compute[EagerLayer],
) -> Iterator[None]:
    """In this context `compute` gives the outputs of the model's layers. Their weights are those of `runs`."""
    modules = {layer: layer.module(run) for layer, run in runs.items()}
    for layer, module in modules.items():
        module.compute = functools.partial(compute, layer)
    undo = install(model, by_site(modules), cache)
    try:
        yield
    finally:
        undo()


def install(
    model: nn.Module, layers: Mapping[WeightSite, list[QuantizedLayer]], cache: CacheCodec | None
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
        is_stack = site.entry.layer.kind == "experts"
        vars(site.owner)[site.attribute] = WeightHandle(
            site.origin.names[0],
            layers[site],
            layers[site][0].device,
            is_stack=is_stack,
            transposed=site.origin.transposed,
        )
    unguard, allow_saving = guard(model), refuse_saving(model)
    ties = {name: vars(model)[name] for name in [_TIES] if name in vars(model)}
    if isinstance(getattr(model, _TIES, None), dict):
        # peft looks a dict's ties up among the parameters, which a quantized weight is not. It trusts other mappings.
        vars(model)[_TIES] = UserDict(getattr(model, _TIES))
    hook = None if cache is None else model.register_forward_pre_hook(cache, with_kwargs=True)

    def undo() -> None:
        for site in handled:
            del vars(site.owner)[site.attribute]
        for module, children, parameters in touched:
            module._modules.clear()
            module._modules.update(children)
            module._parameters.clear()
            module._parameters.update(parameters)
        vars(model).pop(_TIES, None)
        vars(model).update(ties)
        unguard()
        allow_saving()
        if hook is not None:
            hook.remove()
        for name in (STATE, transformers_drafts.HOOK):
            vars(model).pop(name, None)

    return undo
