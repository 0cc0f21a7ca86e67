"""From whatever the user names as the model to one that can be captured."""

from __future__ import annotations

import os
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import nn

from fxquant.backends.saved import is_saved_model
from fxquant.errors import ConfigError, LoadError
from fxquant.frontends import is_onnx
from fxquant.libraries import peft_files
from fxquant.models import dispatched, prequantized, pretrained, shards
from fxquant.runs.paging import Scratch, is_paged


class ModelSource(NamedTuple):
    model: Any
    scratch: Scratch | None = None  # set where the weights are on disk
    device: torch.device | None = None  # where the model computes, if not where its weights are


def is_named(model: object) -> TypeGuard[str | os.PathLike[str]]:
    """Whether `model` is the hub name or the folder of a Hugging Face model."""
    return isinstance(model, (str, os.PathLike)) and not is_onnx(model)


def base_of(name: pretrained.Name) -> pretrained.Name:
    """The name itself, or an adapter's base."""
    return peft_files.base_name(name) or name


def load_named(
    name: pretrained.Name, dtype: str | torch.dtype, scratch: Scratch | None, *, trust_remote_code: bool
) -> nn.Module:
    """With `scratch`, the weights stay on disk. An adapter comes on its base."""
    base = base_of(name)
    if scratch is None:
        model = pretrained.load(base, dtype, trust_remote_code=trust_remote_code)
    else:
        model = shards.load(pretrained.pinned(base), scratch, dtype, trust_remote_code=trust_remote_code)
    return model if base is name else peft_files.with_named(model, name)


def resolve(
    model: Any, scratch: Scratch, dtype: str | torch.dtype, *, trust_remote_code: bool, in_memory: bool
) -> ModelSource:
    if is_named(model):
        if is_saved_model(os.fspath(model)):
            raise LoadError(f"{model} is quantized already. Pass the float model.")
        model = load_named(model, dtype, None if in_memory else scratch, trust_remote_code=trust_remote_code)
        if not in_memory:
            return ModelSource(model, scratch)
    elif dtype != "auto":
        raise ConfigError("dtype= is for a model that is given by name. Convert this one yourself.")
    prequantized.refuse_loaded(model)
    if in_memory and isinstance(model, nn.Module):  # no graph will show which tensors are not needed
        pretrained.refuse_missing(model, pretrained.record_of(model).missing)
    if dispatched.is_dispatched(model):
        if in_memory:
            raise ConfigError(
                "Eager mode changes the model in place, which accelerate's hooks do not allow. Use graph mode, "
                "or load the model without device_map."
            )
        return ModelSource(dispatched.gathered(model, scratch), scratch, dispatched.execution_device(model))
    is_on_disk = isinstance(model, nn.Module) and any(map(is_paged, model.parameters()))
    return ModelSource(model, scratch if is_on_disk else None)
