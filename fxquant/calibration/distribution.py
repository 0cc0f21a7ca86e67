"""Each process measures its share of the batches, and all arrive at the statistics of the whole."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor, fx

from fxquant.calibration.gathering import Sources, gather, gather_hessian
from fxquant.calibration.streams import Share, in_allowed_batches
from fxquant.errors import DataError
from fxquant.ir.observer import Watcher
from fxquant.ir.program import Program
from fxquant.ir.runner import Context
from fxquant.numerics.moments import Moments
from fxquant.runs.values import on_cpu


class SharedData:
    """A stream holds this process's fitted batches, and then its held-out ones."""

    def __init__(self, program: Program, context: Context) -> None:
        context = in_allowed_batches(program, context)
        self.context, self.world = context, context.world
        self.shares = [Share.of(batches, self.world) for batches in (context.batches, context.held_out)]
        self.numbers = [number for share in self.shares for number in share.numbers]
        # Where each stands among all the fitted batches and then all the held-out ones.
        self.indices = [*self.shares[0].indices, *(len(context.batches) + i for i in self.shares[1].indices)]
        self.fitted = range(len(self.shares[0].numbers))
        self.held_out = range(len(self.fitted), len(self.numbers))

    def batches(self) -> Iterator[Sequence[Tensor]]:
        return (inputs for share in self.shares for inputs in share.batches)

    def float_batch(self, index: int) -> Sequence[Tensor]:
        """What the float model would have given the program, for one of `indices`."""
        context, fitted = self.context, len(self.context.batches)
        if context.float_batches:
            return context.float_batches[index]
        return context.batches[index] if index < fitted else context.held_out[index - fitted]

    def summed(self, moments: Moments) -> Moments:
        self.world.add_up(*vars(moments).values())
        return moments

    def moments(self, layers: Sequence[fx.Node], sources: Sources, batches: range) -> Moments:
        return self.summed(gather(layers, sources, batches))

    def hessian(self, layer: fx.Node, sources: Sources) -> Tensor:
        self.world.add_up(hessian := gather_hessian(layer, sources, self.fitted))
        return hessian

    def observe(self, watcher: Watcher, value: fx.Node, sources: Sources) -> list[object]:
        """Shows the watcher `value` in every batch. Returns the states that it took in, one for each process."""
        own = watcher.blank() if watcher.can_merge else watcher
        for batch, number in enumerate(self.numbers):
            try:
                if (x := sources.quantized.value(value, batch)).numel():
                    own.observe(x)
            except DataError as error:
                raise DataError(f"Calibration batch {number}: {error}") from error
        # States are kept on the CPU, which is where those of checkpoints and other processes arrive.
        states: list[object] = self.world.gather(on_cpu(own.state())) if watcher.can_merge else []
        for state in states:
            watcher.merge(state)
        return states
