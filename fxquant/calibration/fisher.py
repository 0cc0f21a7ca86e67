"""How much the model's output depends on each token and each output of its layers, from a backward pass a batch."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from fxquant.calibration import im2col
from fxquant.calibration.backprop import Blockwise, QuickInterpreter, why_gradients_fail
from fxquant.calibration.distribution import SharedData
from fxquant.calibration.gradients import recording
from fxquant.calibration.storage import Held, Store
from fxquant.ir.interpreter import Values
from fxquant.ir.layers import channel_axis, kind_of, layer_of, weight_of
from fxquant.ir.program import Program
from fxquant.numerics.fisher import OutputFisher
from fxquant.runs.paging import trim_heap
from fxquant.runs.progress import progress

_WIDEST_BLOCK, _NARROWEST_BLOCK, _MOST_VALUES = 1024, 64, 1 << 29
_MOST_BATCHES = 40  # the matrices settle far sooner than the inputs' Hessians


class Fisher:
    """Of the plain linear layers and convolutions among `layers` that are called once, outside any branch or loop."""

    def __init__(self, program: Program, layers: Sequence[fx.Node], data: SharedData) -> None:
        self.blockwise, self.context = Blockwise(program), data.context
        calls = {node for block in self.blockwise.blocks for node in block}
        self.layers = {node for node in layers if node in calls and _is_plain(node)}
        rows = {
            node: len(program.weight(weight_of(node)))
            for node in sorted(self.layers)
            if im2col.group_count(node) == 1
        }
        widest = _WIDEST_BLOCK
        while widest > _NARROWEST_BLOCK and widest * sum(rows.values()) > _MOST_VALUES:
            widest //= 2
        self.outputs = {node: OutputFisher.zeros(count, widest) for node, count in rows.items()}
        self.energies: dict[int, dict[fx.Node, Held]] = {}  # each token's squared gradient, by batch
        self.failure: str | None = None
        try:
            self._measure(program, data)
        except RuntimeError as error:
            self.failure, self.outputs, self.energies = why_gradients_fail(error), {}, {}

    def token_weights(self, layers: Sequence[fx.Node], batch: int) -> Tensor | None:
        """In the shape of the layers' outputs, with one channel. None where each counts as the median one does.

        The token that attention rests on can count thousands of times as much as others. The root of that is enough
        to protect it, and leaves the Hessian its many tokens.
        """
        found = self.energies.get(batch, {})
        energies = [found[node].get() for node in layers if node in found]
        shares = [own / own[own > 0].median() for own in energies if own.any()]
        return (torch.stack(shares).mean(dim=0) + 0.01).sqrt() if shares else None

    def _measure(self, program: Program, data: SharedData) -> None:
        context, store = self.context, Store.beside(program.scratch, 1 / 8)
        interpreter = QuickInterpreter(program, context.device)
        fitted = len(context.batches)
        sampled = {number * fitted // _MOST_BATCHES for number in range(_MOST_BATCHES)}
        taken = [(at, index) for at, index in enumerate(data.indices) if index in sampled or index >= fitted]
        for batch, index in progress(taken, "Measuring gradients"):
            # Seeded by the batch alone, so that it is the same however the batches are shared out.
            generator = torch.Generator().manual_seed((context.config.seed + index) % 2**63)
            energies = self._backward(interpreter, data.float_batch(index), generator, counts=index < fitted)
            self.energies[batch] = {node: store.hold(own) for node, own in energies.items()}
            trim_heap()  # what is kept lies between what was freed, so the heap would grow with every batch
        context.world.add_up(*(own.blocks for own in self.outputs.values()))

    def _backward(
        self,
        interpreter: QuickInterpreter,
        inputs: Sequence[Tensor],
        generator: torch.Generator,
        *,
        counts: bool,
    ) -> dict[fx.Node, Tensor]:
        energies: dict[fx.Node, Tensor] = {}

        def listen(node: fx.Node, gradient: Tensor) -> None:
            energy = torch.linalg.vector_norm(
                gradient, dim=channel_axis(node), keepdim=True, dtype=torch.float32
            )
            if energy.square_().isfinite().all():
                energies[node] = energy.cpu()
                if counts and node in self.outputs:
                    self.outputs[node].add(im2col.output_rows(node, gradient)[0])

        with recording() as tape:

            def visit(node: fx.Node, value: Tensor, _: Values) -> Tensor:
                is_watched = node in self.layers and value.numel()
                return tape.watch(value, functools.partial(listen, node)) if is_watched else value

            outputs = self.blockwise.run(interpreter, inputs, visit)
            tape.pull(outputs, self.blockwise.probes(outputs, generator))
        return energies


def _is_plain(layer: fx.Node) -> bool:
    is_once = len(weight_of(layer).users) == 1
    return is_once and kind_of(layer) in ("linear", "conv") and not layer_of(layer).role
