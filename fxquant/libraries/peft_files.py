"""Adapters in peft's own files: among a saved model's side files, or in a folder that is to be quantized.

The files may be a stranger's, so peft never sees a field that would make it import a module or open a path.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import safetensors.torch
import torch
from torch import Tensor, nn

from fxquant.config.fields import JsonObject
from fxquant.errors import ExportError, LoadError, first_line, require
from fxquant.libraries import peft as adapters
from fxquant.models import hub, pretrained

if TYPE_CHECKING:
    from peft import PeftConfig

FOLDER = "adapters/"
_INDEX, _CONFIG, _WEIGHTS = f"{FOLDER}index.json", "adapter_config.json", "adapter_model.safetensors"
_NAMES_CODE_OR_FILES = re.compile(
    r"megatron|auto_mapping|tokenizer|prompt_tuning_init|_path$|_file$|revision"
)
# What these did to the base when the adapter was made is in the base's weights, and must not be done again.
_DONE_TO_THE_BASE = ("init_lora_weights", "loftq_config", "layer_replication")


def files_of(model: nn.Module) -> dict[str, bytes]:
    """The side files that `with_saved` takes. They are read back, as peft does not save all that can be set."""
    if not adapters.has_adapters(model):
        return {}
    try:
        files = _files_of(model)
        if _behaviour(with_saved(adapters.base_of(model), files)) != _behaviour(model):
            raise ValueError("they are disabled, merged or rescaled, which peft's files do not record")
    except Exception as error:
        raise ExportError(
            f"Cannot save the model's adapters ({first_line(error)}). Save the base alone, or quantize the float "
            "model with adapters='merge'."
        ) from error
    return files


def _files_of(model: nn.Module) -> dict[str, bytes]:
    import peft

    path, host = next(
        (path, module)
        for path, module in model.named_modules()
        if adapters.is_peft_model(module) or "peft_config" in vars(module)
    )
    is_wrapped, names = adapters.is_peft_model(host), list(host.peft_config)
    index = {
        "path": path,
        "is_wrapped": is_wrapped,
        "names": names,
        "active": adapters.adapter_names(host)[0],
    }
    files = {_INDEX: json.dumps(index, indent=2).encode()}
    for name, config in host.peft_config.items():
        if not re.fullmatch(r"\w[\w-]*", name):
            raise ValueError(f"{name!r} cannot name a folder")
        fields = {key: value for key, value in config.to_dict().items() if key not in _DONE_TO_THE_BASE}
        tensors = peft.get_peft_model_state_dict(host, adapter_name=name, save_embedding_layers=False)
        files[f"{FOLDER}{name}/{_CONFIG}"] = json.dumps(_harmless(fields), indent=2, default=sorted).encode()
        files[f"{FOLDER}{name}/{_WEIGHTS}"] = safetensors.torch.save(
            {key: x.detach().clone(memory_format=torch.contiguous_format) for key, x in tensors.items()}
        )
    return files


def _behaviour(model: nn.Module) -> object:
    layers = {path: layer for path, layer in model.named_modules() if adapters.is_adapted_layer(layer)}
    settings = {path: (vars(layer).get("scaling"), layer.merged_adapters) for path, layer in layers.items()}
    return adapters.adapter_names(model), settings


def with_saved(base: nn.Module, files: Mapping[str, bytes]) -> nn.Module:
    """Puts the adapters that are among the side files onto `base`, in place."""
    if _INDEX not in files:
        return base
    require("peft", "peft", "A model with an adapter")
    from peft.functional import set_adapter

    index = json.loads(files[_INDEX])
    host = base.get_submodule(index["path"])
    for name in index["names"]:
        config = _config(json.loads(files[f"{FOLDER}{name}/{_CONFIG}"]))
        tensors = safetensors.torch.load(files[f"{FOLDER}{name}/{_WEIGHTS}"])
        host = _with_adapter(host, name, config, tensors, wraps=index["is_wrapped"])
    if adapters.is_peft_model(host) and len(index["active"]) == 1:
        host.set_adapter(index["active"][0], inference_mode=True)
    else:
        set_adapter(host, index["active"], inference_mode=True)
    if not index["path"]:
        return host.eval()
    base.set_submodule(index["path"], host)
    return base.eval()


def base_name(name: pretrained.Name) -> str | None:
    """The hub name or folder of the base model, if `name` is that of an adapter."""
    with pretrained.loading(name, "an adapter") as source:
        if (file := hub.find_file(source, _CONFIG)) is None:
            return None
        if base := json.loads(file.read_bytes()).get("base_model_name_or_path"):
            return str(base)
    raise LoadError(
        f"{name} holds an adapter, and does not name its base. Load it with peft, and pass the model."
    )


def with_named(base: nn.Module, name: pretrained.Name) -> nn.Module:
    """Puts the adapter of a hub name or folder onto `base`, in place."""
    peft = require("peft", "peft", "A model with an adapter")
    with pretrained.loading(name, "an adapter") as source:
        file = hub.find_file(source, _CONFIG)
        assert file is not None
        config, (place, revision) = _config(json.loads(file.read_bytes())), hub.split(source)
        tensors = peft.load_peft_weights(place, device="cpu", revision=revision)
        return _with_adapter(base, "default", config, tensors, wraps=True).eval()


def _harmless(fields: JsonObject) -> JsonObject:
    return {
        key: _harmless(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in fields.items()
        if not _NAMES_CODE_OR_FILES.search(key)
    }


def _config(fields: JsonObject) -> PeftConfig:
    import peft

    config = peft.PeftConfig.from_peft_type(**_harmless(fields) | {"inference_mode": True})
    adapters.check_kind(config)
    return config


def _with_adapter(
    host: nn.Module, name: str, config: PeftConfig, tensors: dict[str, Tensor], *, wraps: bool
) -> nn.Module:
    import peft

    with torch.random.fork_rng(devices=[]):  # peft first gives the adapter random values
        if adapters.is_peft_model(host):
            host.add_adapter(name, config)
        elif wraps:
            host = peft.get_peft_model(host, config, name)
        else:
            vars(peft.inject_adapter_in_model(config, host, name))["_hf_peft_config_loaded"] = True
    needed = peft.get_peft_model_state_dict(host, adapter_name=name, save_embedding_layers=False)
    unfit = needed.keys() - tensors
    if not unfit:
        unfit = set(peft.set_peft_model_state_dict(host, tensors, name).unexpected_keys) - needed.keys()
    if unfit:
        raise LoadError(
            f"The adapter's tensors do not fit a {type(adapters.unwrapped(host)).__name__}, as {min(unfit)} shows. "
            "Load it with peft, and pass the model."
        )
    return host
