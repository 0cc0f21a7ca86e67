"""peft: taking a model's adapters off, merging them, and putting them onto another version of its base.

fxquant's passes and outputs only ever see a base. Each function here leaves the models that it is given as they were.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from operator import attrgetter
from typing import TYPE_CHECKING, TypeGuard, TypeVar

import torch
from torch import Tensor, nn

from fxquant.compat.torch_api import tensors_in, tree_leaves
from fxquant.errors import ConfigError, InputError, first_line
from fxquant.libraries.base import Library
from fxquant.models import hugging_face
from fxquant.models.module import ProgramModule
from fxquant.runs.paging import Scratch

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer
    from transformers import PreTrainedModel

Given = TypeVar("Given")
# What peft, transformers and diffusers set on a model that they inject layers into.
_MARKS = ("peft_config", "_hf_peft_config_loaded")
# These kinds run models of their own beside the base, so their layers do not say what they compute.
_UNKNOWABLE = ("XLORA", "SHADOW", "ADAPTION_PROMPT")


class Peft(Library):
    name = "peft"

    def owns(self, model: object) -> bool:
        return is_peft_model(model)

    def example(self, model: PeftModel) -> object:
        return hugging_face.default_example(unwrapped(model))


class UnmergeableError(ConfigError):
    """An adapter that is no change of the weights."""


def _is(module: object, home: str, name: str) -> bool:
    """It imports nothing: a model with an adapter means that peft is loaded."""
    return isinstance(module, getattr(sys.modules.get(home), name, ()))


def is_peft_model(module: object) -> TypeGuard[PeftModel]:
    return _is(module, "peft", "PeftModel") or _is(module, "peft", "PeftMixedModel")


def _is_tuner_layer(module: object) -> TypeGuard[BaseTunerLayer]:
    return _is(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def is_adapted_layer(module: object) -> TypeGuard[BaseTunerLayer]:
    """The second kind holds a trained copy, as for `modules_to_save`, and has the same methods."""
    return _is_tuner_layer(module) or _is(module, "peft.utils", "AuxiliaryTrainingWrapper")


def has_adapters(model: object) -> TypeGuard[nn.Module]:
    return isinstance(model, nn.Module) and any(
        is_peft_model(module) or is_adapted_layer(module) for module in model.modules()
    )


def unwrapped(module: nn.Module) -> nn.Module:
    """The module that peft's wrapper stands around, if it is one. The adapters of its children stay on."""
    if is_peft_model(module):
        return module.base_model if _learns_prompts(module) else module.base_model.model
    if _is_tuner_layer(module):
        return module.get_base_layer()
    return module.original_module if is_adapted_layer(module) else module


def _learns_prompts(model: PeftModel) -> bool:
    return any(config.is_prompt_learning for config in model.peft_config.values())


def adapter_names(model: nn.Module) -> tuple[list[str], list[str]]:
    """Those that take part in its calls, and the others."""
    active, known = set[str](), set[str]()
    for module in model.modules():
        if is_adapted_layer(module):
            active |= _active(module)
            known |= _known(module)
        elif is_peft_model(module) and _learns_prompts(module):
            active |= set(module.active_adapters)
            known |= set(module.peft_config)
    return sorted(active), sorted(known - active)


def _known(layer: BaseTunerLayer) -> set[str]:
    return {name for table in layer.adapter_layer_names for name in attrgetter(table)(layer)}


def _active(layer: BaseTunerLayer) -> set[str]:
    return (
        set() if layer.disable_adapters else _known(layer) & {*layer.active_adapters, *layer.merged_adapters}
    )


def base_of(model: Given) -> Given | nn.Module:
    """The model without its adapters. It shares the model's tensors."""
    return _unloaded(copy_of(model), merge=False, scratch=None) if has_adapters(model) else model


@torch.no_grad()
def merged(model: Given, scratch: Scratch | None = None) -> Given | nn.Module:
    """A plain model that computes the same. It shares all tensors but those that change, which go to `scratch`."""
    if not has_adapters(model):
        return model
    result = _unloaded(copy_of(model), merge=True, scratch=scratch)
    for module in filter(hugging_face.is_pretrained_model, list(result.modules())):
        _settle_ties(module)
    return result


def check_kind(config: PeftConfig) -> None:
    if config.peft_type in _UNKNOWABLE:
        raise ConfigError(
            f"An adapter of this kind ({type(config).__name__}) cannot be taken off. Quantize the base model, and load "
            "the adapter onto the result with peft."
        )


def check_keepable(model: nn.Module) -> None:
    for path, layer in model.named_modules():
        if not _is_tuner_layer(layer):
            continue
        if layer.merged:
            raise ConfigError(
                f"The adapter of {path} is merged into its weights. To keep it apart, call unmerge_adapter() first."
            )
        if hasattr(layer, "parameter_name") or isinstance(unwrapped(layer), nn.MultiheadAttention):
            raise ConfigError(
                f"The adapter of {path} writes to its layer's weights at each call, which a quantized layer does "
                "not allow. Pass adapters='merge'."
            )


def put_on(base: nn.Module, like: nn.Module) -> nn.Module:
    """`base` with a copy of the adapters of `like`, whose own base has the same modules."""
    if not has_adapters(like):
        return base
    pairs = list(_pairs(like, copy_of(base)))
    memo: dict[int, object] = {id(unwrapped(theirs)): ours for theirs, ours in pairs}
    for layer in filter(
        is_adapted_layer, like.modules()
    ):  # deepcopy refuses the views that tied adapters keep
        memo |= {id(x): x.detach() for x in tensors_in(vars(layer).get("kwargs"))}
    for theirs, ours in pairs:
        inner = unwrapped(theirs)
        vars(ours).update(
            {name: copy.deepcopy(vars(inner)[name], memo) for name in _MARKS if name in vars(inner)}
        )
        for name, child in inner.named_children():
            if unwrapped(child) is not child:
                ours._modules[name] = copy.deepcopy(child, memo)
    return copy.deepcopy(like, memo)


def _pairs(theirs: nn.Module, ours: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    yield theirs, ours
    for name, child in unwrapped(theirs).named_children():
        if (own := ours._modules.get(name)) is not None:
            yield from _pairs(child, own)
        elif has_adapters(child):
            raise InputError(
                f"The quantized {type(ours).__name__} has only its graph, and no {name} to put an adapter on. "
                "Quantize with adapters='merge'."
            )


def copy_of(model: nn.Module) -> nn.Module:
    """New modules around the same tensors, so that children and attributes can be replaced."""
    memo: dict[int, object] = {id(x): x for x in (*model.parameters(), *model.buffers())}
    for module in model.modules():
        for value in (module, *tree_leaves(vars(module))):
            if isinstance(value, ProgramModule):
                memo.setdefault(id(value), copy.copy(value))
            elif type(value) is Tensor:  # deepcopy refuses those that have a history
                memo[id(value)] = value
    try:
        return copy.deepcopy(model, memo)
    except TypeError as error:
        raise InputError(
            f"The model cannot be copied to take its adapters off ({first_line(error)}). Merge them with peft."
        ) from error


def _unloaded(module: nn.Module, *, merge: bool, scratch: Scratch | None) -> nn.Module:
    """In place. peft's own `unload` serves only a `PeftModel`, and writes to weights that others may share."""
    if is_adapted_layer(module):
        module = _merged_layer(module, scratch) if merge and _active(module) else unwrapped(module)
    elif is_peft_model(module):
        for config in module.peft_config.values():
            check_kind(config)
        if merge and _learns_prompts(module):
            raise UnmergeableError("A learned prompt cannot be merged into weights. Pass adapters='keep'.")
        module = unwrapped(module)
    for name in _MARKS:
        vars(module).pop(name, None)
    for key, hook in list(module._forward_hooks.items()):  # gradient checkpointing leaves these behind
        if getattr(hook, "__name__", "").startswith("make_inputs_require_grad"):
            del module._forward_hooks[key]
    for name, child in module._modules.items():
        if child is not None:
            module._modules[name] = _unloaded(child, merge=merge, scratch=scratch)
    return module


def _merged_layer(layer: BaseTunerLayer, scratch: Scratch | None) -> nn.Module:
    if _is_tuner_layer(layer) and _active(layer) <= set(layer.merged_adapters):
        return unwrapped(layer)
    for owner in unwrapped(layer).modules():
        for name, weight in owner.named_parameters(recurse=False):
            setattr(owner, name, nn.Parameter(weight.clone(), weight.requires_grad))
    try:
        if hasattr(layer, "unload_and_optionally_merge_module"):
            result = layer.unload_and_optionally_merge_module(
                merge=True, safe_merge=False, adapter_names=None
            )
        else:
            layer.merge()
            result = unwrapped(layer)
    except (NotImplementedError, ValueError, RuntimeError) as error:
        raise UnmergeableError(
            f"peft cannot merge this adapter ({first_line(error)}). Pass adapters='keep'."
        ) from error
    if scratch is not None:
        for weight in result.parameters():
            weight.data = scratch.keep(weight.data)
    return result


def _settle_ties(model: PreTrainedModel) -> None:
    """An adapter on one end of a tie parts it. The config must say so, or a checkpoint's loader would tie it again."""
    ties = model.get_expanded_tied_weights_keys()
    weights = {
        name: (model.get_parameter(name), model.get_parameter(source)) for name, source in ties.items()
    }
    if all(ours is theirs or torch.equal(ours, theirs) for ours, theirs in weights.values()):
        for name, (_, theirs) in weights.items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, theirs)
        return
    tied, untied = model.config, copy.deepcopy(model.config)
    untied.tie_word_embeddings = False
    for module in model.modules():
        if vars(module).get("config") is tied:
            module.config = untied
    model.all_tied_weights_keys = {}
