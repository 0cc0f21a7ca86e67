"""The libraries whose models people quantize, a file each. Importing this imports none of them."""

from __future__ import annotations

from torch import nn

from fxquant.ir.metadata import Metadata
from fxquant.ir.program import Program
from fxquant.libraries.base import Library
from fxquant.libraries.diffusers import Diffusers
from fxquant.libraries.peft import Peft
from fxquant.libraries.sentence_transformers import SentenceTransformers
from fxquant.libraries.timm import Timm
from fxquant.libraries.transformers import Transformers

_LIBRARIES = (Peft(), SentenceTransformers(), Transformers(), Diffusers(), Timm())
_PLAIN = Library()


def library_of(model: object) -> Library:
    return next((library for library in _LIBRARIES if library.owns(model)), _PLAIN)


def example_for(model: object, given: object = None) -> object:
    """The batch to trace with, or None."""
    return library_of(model).example(model) if given is None else given


def describe(model: nn.Module, metadata: Metadata) -> Metadata:
    return library_of(model).describe(model, metadata)


def built_from(program: Program) -> nn.Module:
    """The program's float model on the meta device. Raises where its class is no library's own."""
    metadata = program.metadata
    name = metadata.library or (metadata.hf_class and Transformers.name)
    return next((library for library in _LIBRARIES if library.name == name), _PLAIN).build(program)
