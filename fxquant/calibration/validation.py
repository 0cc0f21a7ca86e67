"""Whether quantizing in some way did better than in another, on data that neither was fitted on."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor, fx

from fxquant.calibration.rounding import round_to_nearest, unsolved_layers
from fxquant.calibration.simulation import Simulation
from fxquant.calibration.storage import Held, Store
from fxquant.calibration.streams import Share, Stream, in_allowed_batches
from fxquant.ir.dataflow import reach, value_inputs
from fxquant.ir.interpreter import calls_needed_for
from fxquant.ir.layers import LAYER, kind_of, layer_of
from fxquant.ir.program import Program
from fxquant.ir.runner import Context
from fxquant.ir.types import is_float
from fxquant.numerics.distances import summed_kl
from fxquant.numerics.fisher import OutputFisher
from fxquant.numerics.moments import Moments
from fxquant.runs import memory
from fxquant.runs.distributed import World


def beats_rounding(
    held_out: Moments,
    change: Tensor,
    shift: Tensor | None,
    rounding: Tensor,
    world: World,
    fisher: OutputFisher | None = None,
) -> bool:
    """Whether a solver's `change` to a weight, with its `shift` of the bias, leaves no more error than `rounding`."""
    solved, rounded = world.map(lambda own: held_out.error(*own, fisher), [(change, shift), (rounding, None)])
    return solved <= rounded


def error_measure(reference: Program, context: Context) -> Callable[[Program], float]:
    """The error of a calibrated program, as it would be frozen.

    That is the whole model's error if the context can measure it. Otherwise it is the `distance` from the float outputs
    of `reference` on the held-out batches.
    """
    references: dict[tuple[torch.device, int | None], list[list[Held]]] = {}

    def results(program: Program, context: Context, simulation: Simulation | None) -> list[list[Held]]:
        batches = Share.of(context.held_out, context.world).batches
        nodes = compared_results(program)
        calls = [*calls_needed_for(program, nodes), program.output_node]
        stream = Stream(program, calls, batches, context.device, Store.beside(program.scratch), simulation)
        if len(stream):
            stream.advance_to(program.output_node, "Checking on held-out data")
        return [[live[node] for node in nodes] for live in stream.live]

    def error(program: Program, context: Context) -> float:
        layers = unsolved_layers(program, program.solved)
        rest = round_to_nearest(program, layers, context.device, search=False, world=context.world)
        simulation = Simulation(program, context.device, program.solved | rest)
        if context.model_error is not None:
            return context.world.agree(context.model_error(functools.partial(_forward, simulation)))
        are_scores = [gives_scores(program, node) for node in compared_results(program)]
        smaller, total = in_allowed_batches(program, context), 0.0
        if (key := (context.device, memory.allowance().rows)) not in references:
            references.clear()
            references[key] = results(reference, smaller, None)
        for wanted, outputs in zip(references[key], results(program, smaller, simulation), strict=True):
            for is_scores, got, want in zip(are_scores, outputs, wanted, strict=True):
                total += distance(got.get(), want.get(), is_scores=is_scores)
        # Errors must compare, however the batches were split for each.
        return sum(context.world.gather(total)) * (len(context.held_out) / len(smaller.held_out))

    return lambda program: context.within_memory("validation", program, functools.partial(error, program))


def _forward(simulation: Simulation, inputs: list[Tensor]) -> list[Tensor]:
    return [x.to(inputs[0].device) if isinstance(x, Tensor) else x for x in simulation.run(inputs)]


def gives_scores(program: Program, result: fx.Node) -> bool:
    """Whether an output is scores over a vocabulary. A classifier's few held-out answers would give too noisy a KL."""
    if program.signature.is_causal_lm:
        return True
    layers = [result] if kind_of(result) else reach([result], value_inputs, lambda node: bool(kind_of(node)))
    return any(kind_of(node) == "linear" and LAYER.has(node) and layer_of(node).role for node in layers)


def compared_results(program: Program) -> list[fx.Node]:
    return [node for node in program.results if is_float(node) and value_inputs(node)]


def distance(got: Tensor, want: Tensor, *, is_scores: bool) -> float:
    """The mean KL divergence of scores over a vocabulary, and the relative squared error of anything else."""
    if is_scores:
        return summed_kl(got, want) / got.shape[:-1].numel()
    got, want = got.float(), want.float()
    return float((got - want).square().sum() / want.square().sum().clamp(min=1e-30))
