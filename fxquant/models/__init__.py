"""Programs as callable models, generation, and all that knows transformers' classes."""

from __future__ import annotations

import functools
import keyword
from inspect import Parameter, Signature
from typing import TypeVar

from torch import nn

from fxquant.ir.program import Program
from fxquant.models import hugging_face
from fxquant.models.module import ProgramModule

Module = TypeVar("Module", bound=nn.Module)


def as_module(program: Program) -> ProgramModule:
    if program.signature.is_causal_lm:
        from fxquant.models.causal_lm import CausalLMModule

        return CausalLMModule(program)
    if hugging_face.writes_text_from_encoder(program):
        from fxquant.models.encoder_decoder import module_for

        return module_for(program)
    return taking(ProgramModule, program.signature.positional)(program)


@functools.lru_cache(maxsize=256)
def taking(base: type[Module], names: tuple[str, ...]) -> type[Module]:
    """A subclass whose `forward` shows the float model's parameters, which torch.export and Trainer go by."""
    every = ("self", *names, "kwargs")
    if (
        not names
        or len(set(every)) < len(every)
        or any(keyword.iskeyword(x) or not x.isidentifier() for x in names)
    ):
        return base

    def forward(self: Module, *args: object, **kwargs: object) -> object:
        return base.forward(self, *args, **kwargs)

    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in every[:-1]]
    vars(forward)["__signature__"] = Signature([*parameters, Parameter(every[-1], Parameter.VAR_KEYWORD)])
    return type(base.__name__, (base,), {"forward": forward, "__module__": base.__module__})
