"""inspect."""

from __future__ import annotations

from typing import Any

from fxquant.api.frozen import quantized_model
from fxquant.eager.catalogue import Catalogue
from fxquant.eager.installation import state_of
from fxquant.inspection.report import Report
from fxquant.inspection.summary import summarize


def inspect(quantized: Any) -> Report:
    """What was quantized and how, what was left alone and why, and what runs on kernels."""
    model = quantized_model(quantized, "inspect")
    state = state_of(model)
    return Report(
        summarize((model if state is None else Catalogue(model, state, stacks_experts=False)).program)
    )
