"""Importing this lets transformers' `from_pretrained` and `pipeline` load fxquant's format, onto its kernels.

A registered quantizer cannot do that. It may only change the float model that transformers builds, and needs a weights
file that transformers reads, from which a program without this import would get a model of random weights. So
`from_pretrained` is wrapped, and passes every other model on.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from fxquant.api.outputs import lower, model_of
from fxquant.backends import saved
from fxquant.backends.saved import companions, fetching
from fxquant.compat import transformers_api
from fxquant.config.fields import JsonObject
from fxquant.errors import LoadError
from fxquant.ir.program import Program
from fxquant.libraries import peft
from fxquant.models import hub, pretrained, side_files
from fxquant.runs.devices import AUTO, Device, resolve_device
from fxquant.runs.modes import plain_modes

_ACCESS = tuple(fetching.Access.__annotations__)
# These say how to read or run a float model, or who asks.
_NO_EFFECT = (
    *("low_cpu_mem_usage", "use_safetensors", "weights_only", "disable_mmap", "proxies", "tqdm_class"),
    *("attn_implementation", "experts_implementation", "trust_remote_code", "code_revision", "name_or_path"),
    *("_from_auto", "_from_pipeline", "_commit_hash"),
)
# The fields of a config that the graph does not depend on, and those that only say where it came from.
_SETTINGS = ("id2label", "label2id", "task_specific_params")
_ORIGIN = ("_name_or_path", "transformers_version", "dtype", "quantization_config", "transformers_weights")

_float_from_pretrained = vars(PreTrainedModel)["from_pretrained"].__func__


@functools.wraps(_float_from_pretrained)
def _from_pretrained(
    cls: type[PreTrainedModel],
    pretrained_model_name_or_path: pretrained.Name | None,
    *args: object,
    **options: Any,
) -> object:
    name = pretrained_model_name_or_path
    if name is None or not _is_ours(name, options):
        return _float_from_pretrained(cls, name, *args, **options)
    if args:
        raise LoadError(f"{name} is quantized, so its class takes no further arguments. Leave them out.")
    reports = options.pop("output_loading_info", False)
    model = _load(cls, os.fspath(name), {key: value for key, value in options.items() if value is not None})
    nothing_amiss = {"missing_keys": set[str](), "unexpected_keys": set[str](), "mismatched_keys": set[str]()}
    return (model, nothing_amiss | {"error_msgs": []}) if reports else model


def _is_ours(name: pretrained.Name, options: Mapping[str, Any]) -> bool:
    if isinstance(config := options.get("config"), PreTrainedConfig):
        scheme = getattr(config, "quantization_config", None)
    else:
        place = {key: options[key] for key in (*_ACCESS, "revision", "subfolder") if key in options}
        try:
            scheme = PreTrainedConfig.get_config_dict(name, **place)[0].get("quantization_config")
        except (OSError, ValueError):  # transformers will say what is wrong
            return False
    return isinstance(scheme, dict) and scheme.get("quant_method") == companions.QUANT_METHOD


@plain_modes()
def _load(cls: type[PreTrainedModel], name: str, options: dict[str, Any]) -> nn.Module:
    adapter = dict(
        options.pop("adapter_kwargs", {})
    )  # an Auto class has found this model as an adapter's base
    device_map, generation_config = options.pop("device_map", None), options.pop("generation_config", None)
    device, dtype = _device(device_map), options.pop("dtype", options.pop("torch_dtype", "auto"))
    revision = options.pop("revision", "main")
    # A revision that transformers has resolved to a commit says so.
    source = name if side_files.is_local(name) else hub.at(name, getattr(revision, "resolved", revision))
    access: Any = {key: options.pop(key) for key in _ACCESS if key in options}
    folder = fetching.folder_of(source, options.pop("subfolder", ""), **access)
    changes = {key: value for key, value in options.items() if key not in _NO_EFFECT}
    if not isinstance(config := changes.pop("config", folder), PreTrainedConfig):
        config, changes = cls.config_class.from_pretrained(config, return_unused_kwargs=True, **changes)
    if changes:
        raise LoadError(
            f"{name} is quantized by fxquant, which has no use for {min(changes)}=. Leave it out."
        )
    program = saved.load_program(folder)
    path = _path_of(cls, program, name)
    _check_config(program, config, name)
    whole = lower(model_of(program, folder, _outline(program, cls, config)).to(device))
    model: PreTrainedModel = peft.unwrapped(whole).get_submodule(path) if path else whole
    own = str(model.dtype).removeprefix("torch.")  # its config may name none, or the one before a cast
    if str(dtype).removeprefix("torch.") not in ("auto", own):
        raise LoadError(
            f"{name} was quantized in {own}, and a graph's dtypes are fixed. Leave dtype unset, or quantize the "
            f"float model in {dtype}."
        )
    vars(model.config).update({key: getattr(config, key) for key in _SETTINGS if hasattr(config, key)})
    model.name_or_path = model.config.name_or_path = name
    if generation_config is not None:
        model.generation_config = generation_config
    if device_map is not None:  # pipelines then leave it where it is
        model.hf_device_map = {"": device}
    if adapter_name := adapter.pop("_adapter_model_path", None):
        model.load_adapter(adapter_name, adapter_kwargs=adapter)
    return model


def _device(device_map: Device | Mapping[str, Device]) -> torch.device:
    places = set(device_map.values()) if isinstance(device_map, Mapping) else {device_map}
    if len(places) != 1 or "disk" in places:
        raise LoadError(f"fxquant's kernels run on one device, and device_map is {device_map!r}. Name one.")
    (place,) = places
    return resolve_device(AUTO if place in ("balanced", "balanced_low_0", "sequential") else place)


def _saved_config(program: Program) -> JsonObject:
    return companions.config_fields(program.metadata)


def _path_of(cls: type[PreTrainedModel], program: Program, name: str) -> str:
    """It may be a part: the model without its head, or the one inside another library's."""
    own, ending = program.metadata.hf_class, f".{cls.__name__}"
    if cls.__name__ == own and not program.metadata.library:
        return ""
    if cls.config_class.model_type == _saved_config(program).get("model_type"):
        for path, classes in program.module_classes.items():
            if classes and classes[0].endswith(ending):
                return path
    raise LoadError(f"{name} is a quantized {own}, and cannot be loaded as a {cls.__name__}. Use that class.")


def _check_config(program: Program, config: PreTrainedConfig, name: str) -> None:
    given, expected = (
        _fixed(each.to_dict())
        for each in (config, transformers_api.config_from(type(config), _saved_config(program)))
    )
    if changed := [key for key in given.keys() & expected.keys() if given[key] != expected[key]]:
        raise LoadError(
            f"{name} was quantized with {min(changed)}={expected[min(changed)]!r}, which its graph has built in, and "
            f"the config says {given[min(changed)]!r}. Change the float model, and quantize it again."
        )


def _fixed(fields: JsonObject) -> JsonObject:
    """Those that the graph depends on."""
    labels = {"num_labels": len(fields["id2label"])} if fields.get("id2label") else {}
    return labels | {
        key: _fixed(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if key not in (*_SETTINGS, *_ORIGIN)
    }


def _outline(program: Program, cls: type[PreTrainedModel], config: PreTrainedConfig) -> nn.Module | None:
    """The float model, of a class that the caller has and fxquant cannot build."""
    if program.metadata.library or pretrained.stock_class(cls.__name__):
        return None
    with torch.device("meta"):
        return cls(config)


PreTrainedModel.from_pretrained = classmethod(_from_pretrained)
