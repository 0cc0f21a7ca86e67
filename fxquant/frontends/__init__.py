"""From a model to a program, and from a program back to a callable model."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard, Union

from torch import nn
from torch.export import ExportedProgram

from fxquant import libraries
from fxquant.compat.torch_api import tracing_lock
from fxquant.errors import CaptureError
from fxquant.frontends.torch import budget, carrying, diffusion, general, parts, tracing
from fxquant.frontends.torch.recorded import Call
from fxquant.ir.originals import Originals
from fxquant.ir.program import Event, Program
from fxquant.ir.runner import announce
from fxquant.libraries.diffusers import Diffusers
from fxquant.models import calls, hugging_face, module_state
from fxquant.models.module import program_modules
from fxquant.runs.modes import ordinary_weights

if TYPE_CHECKING:
    import onnx

# A string or a path is an ONNX file, or the hub name or folder of a transformers model.
Model = Union[nn.Module, ExportedProgram, "onnx.ModelProto", str, os.PathLike[str]]

_TEXT_ARGUMENTS = {"input_ids", "attention_mask", "position_ids", "token_type_ids", "labels", "use_cache"}


def is_onnx(model: object) -> TypeGuard[onnx.ModelProto | str | os.PathLike[str]]:
    """Whether `model` is an `onnx.ModelProto`, or the path of an ONNX file."""
    if isinstance(model, (str, os.PathLike)):
        return os.fspath(model).lower().endswith(".onnx") and not os.path.isdir(model)
    return "onnx" in sys.modules and isinstance(model, sys.modules["onnx"].ModelProto)


def capture(model: object, example: object = None, *, holds_programs: bool = False) -> Program:
    """Traces the model, and checks the graph against it at other sizes. The model is left as it was."""
    if is_onnx(model):
        from fxquant.frontends.onnx import capture_onnx

        return capture_onnx(model, example)
    args, kwargs = ((), {}) if example is None else calls.split_batch(example)
    if isinstance(model, ExportedProgram):
        if example is None and model.example_inputs is not None:
            args, kwargs = model.example_inputs
        model = model.module()
    if not isinstance(model, nn.Module):
        raise CaptureError(
            f"The model must be an nn.Module or an ExportedProgram, not {type(model).__name__}."
        )
    if not holds_programs and any(program_modules(model)):
        raise CaptureError("This model has been through fxquant already. Start from the float model.")
    with tracing.capturing(model), ordinary_weights(model):
        if hugging_face.is_causal_lm(model) and len(args) <= 3 and set(kwargs) <= _TEXT_ARGUMENTS:
            from fxquant.frontends.torch.decoder import capture_decoder

            program = capture_decoder(model)
        else:
            if not args and not kwargs:
                args, kwargs = calls.split_batch(libraries.example_for(model) or {})
            if not args and not kwargs:
                raise CaptureError(
                    f"{type(model).__name__} needs example_inputs: one batch, as you would call it."
                )
            if hugging_face.is_encoder_decoder_lm(model):
                named = calls.name_arguments(calls.positional_names(model, len(args)), args, kwargs)
                args, kwargs = (), hugging_face.with_decoder_ids(model, named)
            trace = diffusion.capture_diffusers if Diffusers().owns(model) else general.capture_module
            with budget.limited((args, dict(kwargs))) as spending:
                program = trace(model, args, dict(kwargs))
            if spending.is_spent and any(event.outcome == "fallback" for event in program.events):
                program.events.insert(0, Event("capture", "fallback", "the model", budget.ADVICE))
    with tracing_lock():  # while another thread traces the model, its tensors are fake
        program.metadata = libraries.describe(model, program.metadata)
        if not any(program_modules(model)):
            read = {name for origin in program.origins.values() for name in origin.names}
            program.originals = Originals.of(model, read)
        _finish(program)
        carrying.carry(model, program)
    announce(program.events)
    return program


def capture_part(module: nn.Module, recorded: Sequence[Call], *, is_costly: bool = False) -> Program:
    """Traces one module of a model, for the calls that the model makes of it."""
    with tracing.capturing(module), ordinary_weights(module):
        program = parts.capture(module, recorded, is_costly=is_costly)
    _finish(program)
    return program


def _finish(program: Program) -> None:
    program.metadata.has_training_mode = module_state.has_training_mode(program)
    tracing.check_types(program)
