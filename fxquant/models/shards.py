"""A Hugging Face model whose weights stay in their safetensors files until they are read."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import nn

from fxquant.errors import warn
from fxquant.models import checkpoint, pretrained
from fxquant.runs.paging import Scratch

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def load(
    name: pretrained.Name,
    scratch: Scratch,
    dtype: str | torch.dtype = "auto",
    *,
    trust_remote_code: bool = False,
) -> PreTrainedModel:
    """transformers builds it on the meta device. The tensors that it converts, or that are decoded, go to `scratch`."""
    with _naming_the_other_way(), pretrained.loading(name, "a model") as source, paging_parameters(scratch):
        config = pretrained.load_config(name, trust_remote_code=trust_remote_code)
        cls = pretrained.model_class(source, config, trust_remote_code=trust_remote_code)
        if checkpoint.are_mapped(checkpoint.weight_files(source, config)):
            return pretrained.from_weights(cls, source, config, dtype, scratch)
        model = pretrained.load(name, dtype, trust_remote_code=trust_remote_code)
        warn(f"{name} has no safetensors files, so all its weights were read into memory to load it.")
        return model


@contextlib.contextmanager
def _naming_the_other_way() -> Iterator[None]:
    try:
        yield
    except pretrained.UnknownModelError as error:
        error.add_note("fq.quantize_files needs only its files, for a scheme that needs no data.")
        raise


@contextlib.contextmanager
def paging_parameters(scratch: Scratch) -> Iterator[None]:
    def page(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if not parameter.is_meta:
            parameter.data = scratch.keep(parameter.data)

    variable = "HF_DEACTIVATE_ASYNC_LOAD"  # its threads would convert all tensors before the first is paged
    earlier, os.environ[variable] = os.environ.get(variable), "1"
    try:
        with nn.modules.module.register_module_parameter_registration_hook(page):
            yield
    finally:
        os.environ.pop(variable)
        os.environ.update({} if earlier is None else {variable: earlier})
