"""What the pipeline will do, for the tools that do not run all of it."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from fxquant import frontends
from fxquant.config.algorithms import AlgoConfig
from fxquant.config.model import Config
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, run_passes
from fxquant.passes.canonicalize import Canonicalize
from fxquant.passes.expand_attention import ExpandAttention
from fxquant.passes.fold_batch_norm import FoldBatchNorm
from fxquant.recipes import best


def differentiable(model: Any, example: Any) -> Program:
    """The model's program. Weights that were made in inference mode are copied, as gradients cannot pass them."""
    is_inference = isinstance(model, nn.Module) and any(
        weight.is_inference() for weight in model.parameters()
    )
    with torch.inference_mode(is_inference):
        program = frontends.capture(model, example)
    program.weights |= {name: w.clone() for name, w in program.weights.items() if w.is_inference()}
    return program


def canonical(program: Program, config: Config) -> Program:
    """The captured program, changed in place by the passes that come before the annotation."""
    steps = [Canonicalize(), FoldBatchNorm(), ExpandAttention()]
    return run_passes(program, steps, Context(config, device=program.device))


def algorithms_for(annotated: Program, config: Config) -> list[AlgoConfig]:
    """Those that run when there is data, unless they are found not to pay."""
    if config.algo_config != "auto":
        return config.algorithms
    fixed = best.fixed_algorithms(annotated, config)
    return [*fixed, *best.best_algorithms(annotated, config, has_data=True)]
