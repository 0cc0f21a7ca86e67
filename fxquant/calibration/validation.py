"""How far a program, as it would be frozen, is from the float model on the held-out batches."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, fx

from fxquant.calibration.rounding import round_to_nearest, unsolved_layers
from fxquant.calibration.storage import Held, Store
from fxquant.calibration.streams import Share, Simulation, Stream
from fxquant.ir.dataflow import reach, value_inputs
from fxquant.ir.interpreter import calls_needed_for
from fxquant.ir.layers import LAYER, kind_of
from fxquant.ir.program import Program
from fxquant.ir.runner import Context
from fxquant.ir.types import is_float
from fxquant.numerics.distances import summed_kl


def _gives_scores(program: Program, result: fx.Node) -> bool:
    """Whether an output is scores over a vocabulary. A classifier's few held-out answers would give too noisy a KL."""
    if program.signature.is_causal_lm:
        return True
    layers = [result] if kind_of(result) else reach([result], value_inputs, lambda node: bool(kind_of(node)))
    return any(getattr(LAYER.get(node), "role", None) and kind_of(node) == "linear" for node in layers)


def _results(program: Program) -> list[fx.Node]:
    return [node for node in program.results if is_float(node) and value_inputs(node)]


def _outputs(program: Program, context: Context, simulation: Simulation | None) -> list[list[Held]]:
    """For this process's share of the batches."""
    results = _results(program)
    calls = [*calls_needed_for(program, results), program.output_node]
    batches = Share.of(context.held_out, context.world).batches
    stream = Stream(program, calls, batches, context.device, Store.beside(program.scratch), simulation)
    if len(stream):
        stream.advance_to(program.output_node, "Checking on held-out data")
    return [[live[node] for node in results] for live in stream.live]


def reference_outputs(program: Program, context: Context) -> list[list[Held]]:
    return _outputs(program, context, None)


def output_error(program: Program, context: Context, expected: Sequence[list[Held]]) -> float:
    """KL divergence for scores over a vocabulary, and relative squared error for other outputs."""
    layers = unsolved_layers(program, context.solved)
    rest = round_to_nearest(program, layers, context.device, search=False, world=context.world)
    scores = [_gives_scores(program, node) for node in _results(program)]
    total = 0.0
    for outputs, wanted in zip(
        _outputs(program, context, Simulation(context.solved | rest)), expected, strict=True
    ):
        for got, want, is_scores in zip(outputs, wanted, scores, strict=True):
            total += (_divergence if is_scores else _relative_error)(got.get(), want.get())
    return sum(context.world.gather(total))


def _divergence(got: Tensor, want: Tensor) -> float:
    return summed_kl(got, want) / got.shape[:-1].numel()


def _relative_error(got: Tensor, want: Tensor) -> float:
    got, want = got.float(), want.float()
    return float((got - want).square().sum() / want.square().sum().clamp(min=1e-30))
