"""From a model to a program, and from a program back to a callable model."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.export import ExportedProgram

from fxquant.capture import calls, general, hugging_face, tracing
from fxquant.capture.module import ProgramModule
from fxquant.errors import CaptureError
from fxquant.ir.program import Program
from fxquant.ir.runner import announce

_TEXT_ARGUMENTS = {"input_ids", "attention_mask", "position_ids", "token_type_ids", "labels", "use_cache"}


def capture(
    model: nn.Module | ExportedProgram, example: Any = None, *, holds_programs: bool = False
) -> Program:
    """Traces the model, and checks the graph against it at other sizes. The model is left as it was."""
    args, kwargs = ((), {}) if example is None else calls.split_batch(example)
    if isinstance(model, ExportedProgram):
        if example is None and model.example_inputs is not None:
            args, kwargs = model.example_inputs
        model = model.module()
    if not isinstance(model, nn.Module):
        raise CaptureError(
            f"The model must be an nn.Module or an ExportedProgram, not {type(model).__name__}."
        )
    if not holds_programs and any(isinstance(module, ProgramModule) for module in model.modules()):
        raise CaptureError("This model has been through fxquant already. Start from the float model.")
    with tracing.evaluating(model):
        if hugging_face.is_causal_lm(model) and len(args) <= 3 and set(kwargs) <= _TEXT_ARGUMENTS:
            from fxquant.capture.decoder import capture_decoder

            program = capture_decoder(model)
        else:
            kwargs = kwargs if args or kwargs else hugging_face.default_example(model) or {}
            if not args and not kwargs:
                raise CaptureError(
                    f"{type(model).__name__} needs example_inputs: one batch, as you would call it."
                )
            program = general.capture_module(model, args, dict(kwargs))
    program.metadata |= hugging_face.describe(model)
    tracing.check_types(program)
    announce(program.events)
    return program


def as_module(program: Program) -> ProgramModule:
    if not program.signature.is_causal_lm:
        return ProgramModule(program)
    from fxquant.capture.causal_lm import CausalLMModule

    return CausalLMModule(program)
