"""Finding the frozen program behind whatever the user hands over as a quantized model."""

from __future__ import annotations

from typing import Any

from fxquant.api.prepared import Prepared
from fxquant.capture.module import ProgramModule
from fxquant.errors import InputError


def frozen_module(model: Any, step: str) -> ProgramModule:
    if isinstance(model, Prepared):
        raise InputError(f"fq.{step} takes a converted model. Call fq.convert on this prepared one first.")
    if not isinstance(model, ProgramModule):
        raise InputError(
            f"fq.{step} takes the result of fq.quantize, fq.convert or fq.load, not a {type(model).__name__}."
        )
    if any(event.outcome in ("kernel", "simulation") for event in model.program.events):
        raise InputError(
            f"fq.{step} takes the model from before fq.lower: kernels keep weights in this CPU's layout."
        )
    return model
