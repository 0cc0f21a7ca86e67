"""Sources that are quantized already. They stand for the float model that their weights decode to."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from fxquant.config.fields import JsonObject
from fxquant.errors import LoadError, first_line
from fxquant.models.prequantized.compressed_tensors import CompressedTensors
from fxquant.models.prequantized.encoding import WAY_OUT, Encoding
from fxquant.models.prequantized.floats import Fp8, Mxfp4
from fxquant.models.side_files import json_in

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_KEYS = ("quantization_config", "compression_config")  # the second is from early compressed-tensors
_METHODS: dict[str, type[Encoding]] = {
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "mxfp8": Fp8,
    "mxfp4": Mxfp4,
    "compressed-tensors": CompressedTensors,
}


def encoding_in(config_file: Path, source: str) -> Encoding | None:
    """None for a float model. `source` is its name in messages."""
    found = _settings(json_in(config_file))
    if not found:
        return None
    method = str(found[0].get("quant_method")) if isinstance(found[0], dict) else None
    if method not in _METHODS:
        raise LoadError(
            f"{source} is quantized already, by the method {method!r}. fxquant decodes {', '.join(_METHODS)}. {WAY_OUT}"
        )
    try:
        return _METHODS[method](source, found[0])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise LoadError(
            f"{source} is quantized already, and its quantization_config cannot be read "
            f"({first_line(error)}). {WAY_OUT}"
        ) from error


def is_declared(config_file: Path) -> bool:
    """Whether it says that the model is quantized, by any method."""
    return bool(_settings(json_in(config_file)))


def _settings(config: object) -> list[JsonObject]:
    """A model with towers may have them in the config of its language model."""
    if not isinstance(config, dict):
        return []
    own = [config[key] for key in _KEYS if config.get(key)]
    return own or [found for part in config.values() for found in _settings(part)]


def float_fields(config: JsonObject) -> JsonObject:
    """The config of the float model."""
    return {k: float_fields(v) if isinstance(v, dict) else v for k, v in config.items() if k not in _KEYS}


def make_float(config: PreTrainedConfig) -> None:
    """The same for transformers' object, in place."""
    for key in _KEYS:
        vars(config).pop(key, None)
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name, None), "sub_configs"):
            make_float(part)


def refuse_loaded(model: object) -> None:
    """Its layers may hold codes, round in their own code, or have lost their scales in loading."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        config = vars(module).get("config")
        if vars(module).get("hf_quantizer") or any(getattr(config, key, None) for key in _KEYS):
            raise LoadError(
                f"This {type(module).__name__} is quantized already: it was loaded with a quantization_config. "
                "Pass its folder or hub name in its place, and fxquant decodes the weights itself. If they are "
                "plain floats, delete config.quantization_config."
            )
