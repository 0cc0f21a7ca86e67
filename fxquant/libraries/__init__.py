"""The libraries whose models people quantize, a file each. Importing this imports none of them."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Iterator

from torch import nn

from fxquant.config.fields import JsonObject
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
_SPARE_MODULES = 1000  # a constructor may make modules that it then drops


def library_of(model: object) -> Library:
    return next((library for library in _LIBRARIES if library.owns(model)), _PLAIN)


def example_for(model: object, given: object = None) -> object:
    """The batch to trace with, or None."""
    return library_of(model).example(model) if given is None else given


def describe(model: nn.Module, metadata: Metadata) -> Metadata:
    return library_of(model).describe(model, metadata)


def built_from(program: Program) -> nn.Module:
    """The program's float model on the meta device. Raises where its class is no library's own."""
    with _at_most_modules(_SPARE_MODULES + 2 * len(program.module_classes)):
        return _library_in(program.metadata).build(program)


def published_config(program: Program) -> JsonObject:
    return _library_in(program.metadata).published_config(program)


def _library_in(metadata: Metadata) -> Library:
    name = metadata.library or (metadata.hf_class and Transformers.name)
    return next((library for library in _LIBRARIES if library.name == name), _PLAIN)


@contextlib.contextmanager
def _at_most_modules(limit: int) -> Iterator[None]:
    """A stranger's config may ask for a million layers."""
    count, thread = itertools.count(1), threading.current_thread()

    def check(*_: object) -> None:
        if threading.current_thread() is thread and next(count) > limit:
            raise ValueError("its config makes more modules than the saved model had")

    with nn.modules.module.register_module_module_registration_hook(check):
        yield
