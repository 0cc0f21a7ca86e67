"""Learning the rounding of all layers of a block together, against the float block's output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, fx

from fxquant.calibration.simulation import Simulation
from fxquant.calibration.streams import Stream
from fxquant.ir.control_flow import joined
from fxquant.ir.dataflow import reach, value_users
from fxquant.ir.layers import weight_of
from fxquant.ir.types import is_float
from fxquant.numerics.learned import learn
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.runs.distributed import World

if TYPE_CHECKING:
    from fxquant.calibration.solvers.learning import LearnedSolver


def learn_block(
    block: Sequence[fx.Node],
    layers: Sequence[fx.Node],
    streams: tuple[Stream, Stream],
    batches: Sequence[int],
    solver: LearnedSolver,
    generator: torch.Generator,
    world: World,
) -> dict[str, QuantizedTensor] | None:
    """Codes by weight, or None if they are no better than those which the simulation has for `layers`.

    The quantized and the float stream must stand at the start of the block.
    """
    stream, reference = streams
    simulation = stream.interpreter
    assert isinstance(simulation, Simulation)
    inside = set(block)
    moved = {*layers, *reach(layers, value_users, lambda node: node not in inside)} & inside
    later = {node for node in stream.calls if node not in inside}
    ends = [
        n
        for n in block
        if n in moved and is_float(n) and (later & n.users.keys() or not inside & n.users.keys())
    ]
    dying = {node: [source for source in stream.dying[node] if source not in ends] for node in block}

    def outputs(source: Stream, batch: int, weights: dict[fx.Node, Tensor]) -> list[Tensor]:
        values = source.inputs_of(block, batch) | weights
        source.interpreter.run_calls(block, values, dying)
        return [joined(values[node]).float() for node in ends]

    targets = {batch: stream.store.hold(outputs(reference, batch, {})) for batch in batches}
    fixed = simulation.load_weights(block)
    nodes = [weight_of(node) for node in layers]

    def error(weights: Sequence[Tensor], batch: int) -> Tensor:
        changed = {node: weight.to(fixed[node].dtype) for node, weight in zip(nodes, weights, strict=True)}
        pairs = zip(outputs(stream, batch, fixed | changed), targets[batch].get(), strict=True)
        # A value whose size follows the data, such as a list of boxes, may not line up with the float one.
        errors = [
            (got - want).square().sum() if got.shape == want.shape else 0 * got.sum() for got, want in pairs
        ]
        # A batch may take another branch, and its error must still follow from the weights.
        return torch.stack([*errors, *(weight.flatten()[:0].sum() for weight in weights)]).sum()

    def mean_error(weights: Sequence[Tensor]) -> float:
        errors = [
            own
            for share in world.gather([float(error(weights, batch)) for batch in batches])
            for own in share
        ]
        return sum(errors) / len(errors)

    unit = mean_error([fixed[node] for node in nodes])
    if not unit > 0:
        return None
    learners = []
    for layer, node in zip(layers, nodes, strict=True):
        params = simulation.codes[str(node.target)].to(stream.device).params
        learners.append(solver.learner(layer, stream.value(node, 0).float(), params))

    def averaged(gradient: Tensor) -> Tensor:
        share = gradient / world.size
        world.add_up(share)
        return share

    def loss(weights: list[Tensor]) -> Tensor:
        if world.size > 1:
            for weight in weights:
                weight.register_hook(averaged)
        return error(weights, batches[int(torch.randint(len(batches), (), generator=generator))]) / unit

    learned = learn(learners, loss, solver.config.iterations, solver.config.learning_rate)
    if not mean_error([codes.dequantize() for codes in learned]) < unit:
        return None
    return {str(node.target): codes for node, codes in zip(nodes, world.agree(learned), strict=True)}
