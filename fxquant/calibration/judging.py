"""How far a program, as it would be frozen, is from the float model on the held-out batches."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from fxquant.calibration.rounding import round_to_nearest, unsolved_layers
from fxquant.calibration.storage import Store, memory_budget
from fxquant.calibration.streams import Simulation, Stream
from fxquant.ir.dataflow import reach, value_inputs
from fxquant.ir.interpreter import calls_needed_for
from fxquant.ir.layers import kind_of
from fxquant.ir.program import Program
from fxquant.ir.runner import Context
from fxquant.ir.types import is_float, shape_of

_STRETCH = 64  # calls whose weights are decoded at a time


def _gives_scores(program: Program, result: fx.Node) -> bool:
    """Whether an output is a linear layer's scores over classes or tokens."""
    if program.signature.is_causal_lm:
        return True
    layers = [result] if kind_of(result) else reach([result], value_inputs, lambda node: bool(kind_of(node)))
    heads = [
        node for node in layers if getattr(node.meta.get("layer"), "role", None) and kind_of(node) == "linear"
    ]
    is_classifier = (
        "Classification" in program.metadata.get("hf_class", "") and (shape_of(result)[-1] or 0) > 1
    )
    return bool(heads) or is_classifier


def _results(program: Program) -> list[fx.Node]:
    return [node for node in program.results if is_float(node) and value_inputs(node)]


def _outputs(program: Program, context: Context, simulation: Simulation | None) -> list[list[Tensor]]:
    results = _results(program)
    calls = [*calls_needed_for(program, results), program.output_node]
    stream = Stream(program, calls, context.held_out, context.device, Store(memory_budget()), simulation)
    for node in [*calls[::_STRETCH], program.output_node] if len(stream) else ():
        stream.advance_to(node)
    return [[stream.value(node, batch) for node in results] for batch in range(len(stream))]


def reference_outputs(program: Program, context: Context) -> list[list[Tensor]]:
    return _outputs(program, context, None)


def output_error(program: Program, context: Context, expected: Sequence[list[Tensor]]) -> float:
    """KL divergence for scores, and relative squared error for other outputs."""
    rest = round_to_nearest(program, unsolved_layers(program, context.solved), context.device, search=False)
    scores = [_gives_scores(program, node) for node in _results(program)]
    total = 0.0
    for outputs, wanted in zip(
        _outputs(program, context, Simulation(context.solved | rest)), expected, strict=True
    ):
        for got, want, is_scores in zip(outputs, wanted, scores, strict=True):
            got, want = got.float(), want.float()
            if is_scores:
                got, want = got.log_softmax(dim=-1), want.log_softmax(dim=-1)
                total += float(torch.nansum(want.exp() * (want - got), dim=-1).mean())
            else:
                total += float((got - want).square().sum() / want.square().sum().clamp(min=1e-30))
    return total
