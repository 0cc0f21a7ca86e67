"""What fxquant asks of a library whose models people quantize."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from fxquant.config.fields import JsonObject
from fxquant.ir.metadata import Metadata
from fxquant.ir.program import Program

# From one sample, such as a string or a PIL image, to the batches that it makes.
Preprocess = Callable[[Any], Iterable[object]]


class Library:
    """It knows the library's base classes and conventions, and no architecture. As it is, it suits a plain module."""

    name = ""
    base_class = ("torch.nn", "Module")  # of its models, with the module that defines it

    def owns(self, model: object) -> bool:
        """It imports nothing: a model of the library means that the library is loaded."""
        module, name = self.base_class
        return isinstance(model, getattr(sys.modules.get(module), name, ()))

    def example(self, model: Any) -> object:
        """A batch to trace with, as a tuple or a mapping, where the user gave none and the model says what it takes."""
        return None

    def modality(self, model: Any) -> str | None:
        """What `preprocess` takes: "text", "images" or "sound"."""
        return None

    def preprocess(self, model: Any) -> Preprocess | None:
        """The model's own way from samples to batches, for a model that needs no `processor=`."""
        return None

    def keeps_python(self, model: Any) -> bool:
        """Whether its users call its parts, so that it is cut into regions even if `forward` traces."""
        return False

    def describe(self, model: Any, metadata: Metadata) -> Metadata:
        """`metadata` with the facts that let a program stand in for the model."""
        blueprint = self.blueprint(model)
        if blueprint is None:
            return metadata
        return dataclasses.replace(metadata, library=self.name, blueprint=blueprint)

    def blueprint(self, model: Any) -> JsonObject | None:
        """What `build` needs. It is saved, so it holds no local path."""
        return None

    def files(self, model: Any) -> dict[str, bytes]:
        """The side files, by their relative paths, that the model holds itself, such as its tokenizer's."""
        return {}

    def published_config(self, program: Program) -> JsonObject:
        """The config.json that tells an exported file's user how to prepare its inputs and name its classes."""
        return {}

    def build(self, program: Program) -> nn.Module:
        """The float model on the meta device. The program may be a stranger's, so only the library's own code runs."""
        raise TypeError("its class is no library's own")
