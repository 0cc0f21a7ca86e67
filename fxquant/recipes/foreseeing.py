"""What the pipeline will do, for the tools that do not run all of it."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from fxquant import frontends
from fxquant.ir.program import Program
from fxquant.recipes.choice import algorithms_for
from fxquant.recipes.pipeline import canonical

__all__ = ["algorithms_for", "canonical", "differentiable"]


def differentiable(model: Any, example: Any) -> Program:
    """The model's program. Weights that were made in inference mode are copied, as gradients cannot pass them."""
    is_inference = isinstance(model, nn.Module) and any(
        weight.is_inference() for weight in model.parameters()
    )
    with torch.inference_mode(is_inference):
        program = frontends.capture(model, example)
    program.weights |= {name: w.clone() for name, w in program.weights.items() if w.is_inference()}
    return program
