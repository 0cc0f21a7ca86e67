"""Tokens of some values, with the gradients that tell what an error in them costs at the model's output."""

from __future__ import annotations

import functools
from collections.abc import Collection

import torch
from torch import Tensor, fx

from fxquant.calibration.backprop import Blockwise, QuickInterpreter
from fxquant.calibration.gradients import recording
from fxquant.calibration.storage import Held, Store
from fxquant.calibration.streams import in_allowed_batches
from fxquant.ir.interpreter import Values
from fxquant.ir.program import Program
from fxquant.ir.runner import Context
from fxquant.runs.paging import trim_heap
from fxquant.runs.progress import progress

_SEEN_TOKENS, _KEPT_TOKENS = 8192, 3072
_FEWEST_BATCHES, _MOST_BATCHES = 8, 128


class InputSamples:
    """Costly tokens are drawn more often, and their gradients scaled down to make up for that."""

    def __init__(self, program: Program, nodes: Collection[fx.Node], context: Context) -> None:
        batches = in_allowed_batches(program, context).batches
        wanted = min(max(_SEEN_TOKENS // max(batches[0][0].numel(), 1), _FEWEST_BATCHES), _MOST_BATCHES)
        taken = sorted({number * len(batches) // wanted for number in range(wanted)})
        self.count, self.store = -(-_KEPT_TOKENS // len(taken)), Store.beside(program.scratch, 1 / 4)
        self.generator = torch.Generator().manual_seed(context.config.seed)
        self.found: dict[fx.Node, list[Held]] = {node: [] for node in nodes}
        blockwise, interpreter = Blockwise(program), QuickInterpreter(program, context.device)
        for index in progress(taken, "Sampling gradients"):
            with recording() as tape:

                def visit(node: fx.Node, value: Tensor, _: Values) -> Tensor:
                    if node not in self.found or not value.numel():
                        return value
                    return tape.watch(value, functools.partial(self._keep, node, value.detach()))

                outputs = blockwise.run(interpreter, batches[index], visit)
                tape.pull(outputs, blockwise.probes(outputs, self.generator))
            trim_heap()  # as for the Fisher matrix

    def _keep(self, node: fx.Node, value: Tensor, gradient: Tensor) -> None:
        x, gradient = (part.reshape(-1, value.shape[-1]).float() for part in (value, gradient))
        chances = (x.norm(dim=1) * gradient.norm(dim=1)).cpu()
        if not 0 < chances.sum() < torch.inf:
            return
        count = min(self.count, len(x))
        # Evenly spaced draws, which take a token twice only if it is that costly.
        draws = (torch.arange(count) + torch.rand((), generator=self.generator)) / count
        totals = chances.cumsum(dim=0)
        picks = torch.searchsorted(totals, draws * totals[-1]).clamp_(max=len(x) - 1)
        weights = (totals[-1] / (count * chances[picks])).sqrt().nan_to_num_(0, 0)[:, None].to(x.device)
        picks = picks.to(x.device)
        self.found[node].append(
            self.store.hold(torch.stack([x[picks], gradient[picks] * weights]).bfloat16())
        )

    def take(self, node: fx.Node) -> list[Tensor]:
        """For each batch, its tokens and their gradients as [2, tokens, channels]."""
        return [held.get().float() for held in self.found.pop(node)]
