"""diffusers' models. Its pipelines, which are no modules, are in `diffusers_pipelines`."""

from __future__ import annotations

import dataclasses
import inspect
import json
import sys
from typing import TYPE_CHECKING

import torch

from fxquant.config.fields import JsonObject
from fxquant.ir.metadata import Metadata
from fxquant.ir.program import Program
from fxquant.libraries.base import Library
from fxquant.models import hub, side_files
from fxquant.models.diffusion_calls import TIMESTEP

if TYPE_CHECKING:
    from diffusers import ModelMixin

# The settings that give the width of the text's states. The first that is set counts.
_TEXT_WIDTHS = ("encoder_hid_dim", "cross_attention_dim")
_TEXT_LENGTH, _SOME_TIMESTEP = 7, 500


class Diffusers(Library):
    name = "diffusers"
    base_class = ("diffusers.models.modeling_utils", "ModelMixin")

    def is_denoiser(self, model: object) -> bool:
        return self.owns(model) and TIMESTEP in inspect.signature(model.forward).parameters  # type: ignore[attr-defined]

    def example(self, model: ModelMixin) -> object:
        """For a model that needs no more than a picture, a timestep and a text."""
        config = getattr(model, "config", {})
        size, channels = config.get("sample_size"), config.get("in_channels")
        if not (size and channels):
            return None
        generator = torch.Generator().manual_seed(0)

        def noise(*shape: int) -> torch.Tensor:
            return torch.randn(1, *shape, generator=generator).to(model.dtype)

        known: dict[str, object] = {TIMESTEP: _SOME_TIMESTEP}
        known["sample"] = noise(channels, *((size, size) if isinstance(size, int) else size))
        if isinstance(width := next(filter(None, map(config.get, _TEXT_WIDTHS)), None), int):
            known["encoder_hidden_states"] = noise(_TEXT_LENGTH, width)
        parameters = inspect.signature(model.forward).parameters.values()
        needed = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
        return {name: known[name] for name in needed} if set(needed) <= known.keys() else None

    def keeps_python(self, model: ModelMixin) -> bool:
        """Pipelines call an autoencoder's halves."""
        return hasattr(type(model), "encode") and hasattr(type(model), "decode")

    def describe(self, model: ModelMixin, metadata: Metadata) -> Metadata:
        origin = str(getattr(model, "config", {}).get("_name_or_path") or "")
        return dataclasses.replace(super().describe(model, metadata), source=hub.name_of(origin))

    def blueprint(self, model: ModelMixin) -> JsonObject | None:
        name = type(model).__name__
        if getattr(sys.modules["diffusers"], name, None) is not type(model):
            return None
        try:
            config = json.loads(json.dumps(_settings(getattr(model, "config", {}))))
        except TypeError:
            return None
        return {"class": name, "config": side_files.public_fields(config)}

    def build(self, program: Program) -> ModelMixin:
        import diffusers

        blueprint = program.metadata.blueprint or {}
        cls: type[ModelMixin] | None = getattr(diffusers, blueprint["class"], None)
        if not (isinstance(cls, type) and issubclass(cls, diffusers.ModelMixin)):
            raise TypeError("it is not part of diffusers")
        with torch.device("meta"):
            return cls.from_config(_settings(blueprint["config"]))


def _settings(config: JsonObject) -> JsonObject:
    """The constructor's arguments, without what says where the model came from."""
    return {key: value for key, value in config.items() if not key.startswith("_")}
