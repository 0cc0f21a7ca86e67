"""Programs as callable models, generation, and all that knows transformers' classes."""

from __future__ import annotations

import functools
import keyword
from inspect import Parameter, Signature

from fxquant.ir.program import Program
from fxquant.models import hugging_face
from fxquant.models.module import ProgramModule


def as_module(program: Program) -> ProgramModule:
    if program.signature.is_causal_lm:
        from fxquant.models.causal_lm import CausalLMModule

        return CausalLMModule(program)
    if hugging_face.writes_text_from_encoder(program):
        from fxquant.models.encoder_decoder import module_for

        return module_for(program)
    return _taking(program.signature.positional)(program)


@functools.lru_cache(maxsize=256)
def _taking(names: tuple[str, ...]) -> type[ProgramModule]:
    """A class whose `forward` shows the float model's parameters, by which torch.export names its inputs."""
    every = ("self", *names, "kwargs")
    if (
        not names
        or len(set(every)) < len(every)
        or any(keyword.iskeyword(x) or not x.isidentifier() for x in names)
    ):
        return ProgramModule

    def forward(self: ProgramModule, *args: object, **kwargs: object) -> object:
        return ProgramModule.forward(self, *args, **kwargs)

    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in every[:-1]]
    vars(forward)["__signature__"] = Signature([*parameters, Parameter(every[-1], Parameter.VAR_KEYWORD)])
    return type(
        ProgramModule.__name__, (ProgramModule,), {"forward": forward, "__module__": ProgramModule.__module__}
    )
