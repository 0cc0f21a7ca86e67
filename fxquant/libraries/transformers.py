"""transformers. Most of what is known of it is in `fxquant.models`, as programs stand in for its models."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from fxquant.ir.metadata import Metadata
from fxquant.ir.program import Program
from fxquant.libraries.base import Library
from fxquant.models import hugging_face
from fxquant.models.towers import towers_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Transformers(Library):
    name = "transformers"
    base_class = ("transformers.modeling_utils", "PreTrainedModel")

    def example(self, model: PreTrainedModel) -> object:
        return hugging_face.default_example(model)

    def keeps_python(self, model: PreTrainedModel) -> bool:
        return hugging_face.has_towers(model)

    def describe(self, model: PreTrainedModel, metadata: Metadata) -> Metadata:
        return dataclasses.replace(hugging_face.describe(model, metadata), towers=towers_of(model))

    def build(self, program: Program) -> PreTrainedModel:
        return hugging_face.built_from(program)
