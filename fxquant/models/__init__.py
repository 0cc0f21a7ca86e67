"""Programs as callable models, generation, and all that knows transformers' classes."""

from __future__ import annotations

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
    return ProgramModule(program)
