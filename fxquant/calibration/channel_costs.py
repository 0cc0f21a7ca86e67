"""For each channel of some values: how large it gets, and how much the model's output depends on it."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from fxquant.calibration.divergence import Divergence
from fxquant.calibration.gradients import recording, run_results
from fxquant.ir.batching import rows_in
from fxquant.ir.interpreter import Values
from fxquant.ir.program import Program
from fxquant.ir.runner import Context

_SAMPLES_WITH_GRADIENTS = 16  # the costs are means over many places, and settle long before the peaks do


@dataclass
class ChannelCosts:
    """Vectors along axis 1. All but the peaks are of the samples that had gradients."""

    peaks: Tensor
    mean_squares: Tensor  # summed over the batches
    costs: Tensor  # the summed squares of the gradients
    nonzero_costs: Tensor  # without the entries that are zero, which every grid holds exactly
    shift_costs: Tensor  # of a change to all of a sample's places at once, as a bias makes
    batches: int = 0


def channel_costs(
    program: Program, nodes: Collection[fx.Node], context: Context
) -> dict[fx.Node, ChannelCosts]:
    """Every output counts alike, as a few samples' likeliest classes would not stand for all."""
    found: dict[fx.Node, ChannelCosts] = {}
    divergence, generator, samples = Divergence(False), torch.Generator().manual_seed(context.config.seed), 0

    def listen(own: ChannelCosts, is_nonzero: Tensor, gradient: Tensor) -> None:
        squares = gradient.float().square()
        own.costs += squares.sum(_others(squares)).cpu()
        own.shift_costs += gradient.float().reshape(*gradient.shape[:2], -1).sum(2).square().sum(0).cpu()
        own.nonzero_costs += (squares * is_nonzero).sum(_others(squares)).cpu()

    for inputs in context.batches:
        with recording() as tape, torch.set_grad_enabled(samples < _SAMPLES_WITH_GRADIENTS):

            def visit(node: fx.Node, value: Tensor, _: Values) -> Tensor:
                if node not in nodes or not value.numel():
                    return value
                x, axes = value.detach().float(), _others(value)
                own = found.setdefault(node, ChannelCosts(*torch.zeros(5, x.shape[1])))
                own.peaks = torch.maximum(own.peaks, x.abs().amax(axes).cpu())
                if not torch.is_grad_enabled():
                    return value
                own.mean_squares += x.square().mean(axes).cpu()
                own.batches += 1
                return tape.watch(value, functools.partial(listen, own, x != 0))

            wanted = divergence.compared(run_results(program, inputs, visit, context.device))
            tape.pull(wanted, divergence.probe(wanted, generator))
        samples += rows_in(program.signature, inputs)
    return found


def _others(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]
