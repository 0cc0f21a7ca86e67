"""timm."""

from __future__ import annotations

import json
import sys
from typing import Any

import torch
from torch import nn

from fxquant.config.fields import JsonObject
from fxquant.ir.program import Program
from fxquant.libraries.base import Library, Preprocess

# Of `pretrained_cfg`, what describes the pictures and the classes. Most of the rest says where weights lie.
_DESCRIPTIVE = {
    *(
        "tag",
        "input_size",
        "test_input_size",
        "min_input_size",
        "fixed_input_size",
        "pool_size",
        "test_pool_size",
    ),
    *("interpolation", "crop_pct", "test_crop_pct", "crop_mode", "mean", "std"),
    *("num_classes", "label_names", "label_descriptions", "first_conv", "classifier", "license"),
}
# Parts of the names of the arguments by which timm would read a file or the hub.
_LOADING = ("pretrained", "checkpoint_path", "cache_dir", "device")


class Timm(Library):
    name = "timm"

    def owns(self, model: object) -> bool:
        """Its models have no common base class, but its builder marks each."""
        return "timm" in sys.modules and isinstance(
            getattr(model, "__dict__", {}).get("pretrained_cfg"), dict
        )

    def example(self, model: nn.Module) -> object:
        pictures = torch.randn(
            1, *_data_config(model)["input_size"], generator=torch.Generator().manual_seed(0)
        )
        return (pictures.to(_dtype(model)),)

    def modality(self, model: nn.Module) -> str:
        return "images"

    def preprocess(self, model: nn.Module) -> Preprocess:
        from timm.data import create_transform

        config, dtype = _data_config(model), _dtype(model)
        transform, mode = create_transform(**config), "L" if config["input_size"][0] == 1 else "RGB"
        return lambda image: [transform(image.convert(mode))[None].to(dtype)]

    def blueprint(self, model: Any) -> JsonObject | None:
        import timm

        # Older versions do not record the arguments.
        if not (hasattr(timm.models, "get_model_args") and type(model).__module__.startswith("timm.")):
            return None
        fields = {
            "architecture": model.pretrained_cfg.get("architecture"),
            "arguments": timm.models.get_model_args(model),
            "pretrained_cfg": _descriptive(model.pretrained_cfg),
        }
        try:
            return json.loads(json.dumps(fields))
        except TypeError:  # an argument is a class or a function
            return None

    def published_config(self, program: Program) -> JsonObject:
        blueprint = program.metadata.blueprint or {}
        described = blueprint.get("pretrained_cfg", {})
        classes = {key: described[key] for key in ("num_classes", "label_names") if key in described}
        classes |= {key: x for key, x in blueprint.get("arguments", {}).items() if key == "num_classes"}
        return blueprint and {
            "architecture": blueprint["architecture"],
            **classes,
            "pretrained_cfg": described,
        }

    def build(self, program: Program) -> nn.Module:
        import timm

        blueprint = program.metadata.blueprint or {}
        name, arguments = blueprint["architecture"], blueprint["arguments"]
        if name not in timm.list_models() or any(part in key for key in arguments for part in _LOADING):
            raise TypeError("it names a file, a repository, or an architecture that timm lacks")
        with torch.device("meta"):
            return timm.create_model(
                name, pretrained_cfg=_descriptive(blueprint["pretrained_cfg"]), **arguments
            )


def _descriptive(config: JsonObject) -> JsonObject:
    kept = {key: value for key, value in config.items() if key in {"architecture", *_DESCRIPTIVE}}
    return {key: tuple(value) if isinstance(value, list) else value for key, value in kept.items()}


def _data_config(model: nn.Module) -> JsonObject:
    """Newer versions of timm allow for the size and channels that the model was made with."""
    from timm import data

    return getattr(data, "resolve_input_data_config", data.resolve_model_data_config)(model)


def _dtype(model: nn.Module) -> torch.dtype:
    return next(weight.dtype for weight in model.parameters() if weight.is_floating_point())
