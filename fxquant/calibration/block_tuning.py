"""Moving a solved block's codes together, so that its output comes nearer to the float model's.

A layer's Hessian takes every token to matter alike to each row. After an activation function, a row matters only for
the tokens that switch it on. Gradients through the block know that.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, fx

from fxquant.calibration.backprop import QuickInterpreter
from fxquant.calibration.fisher import Fisher
from fxquant.calibration.gathering import token_importance
from fxquant.calibration.row_blocks import RowBlock
from fxquant.calibration.simulation import Simulation
from fxquant.ir.interpreter import Values
from fxquant.ir.layers import channel_axis
from fxquant.numerics.moving_codes import MovingCodes
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.runs.modes import ordinary

if TYPE_CHECKING:
    from fxquant.calibration.engine import Engine

# One text's tokens are alike, and steps on them alone gain half as much. So each step draws from all the batches.
_TOKENS_PER_STEP, _FEWEST_ROWS, _POOLED_VALUES = 256, 2, 1 << 24
_MOST_EPOCHS = 4
_LEARNING_RATE, _WARM_UP = 0.02, 10  # in levels, and in steps
_BETAS = (0.3, 0.99)  # more momentum carries codes past their best
_LAST_PULL = 0.3  # as a share of the learning rate
_FISHER_DAMPING = 0.1


class _Rows(NamedTuple):
    """Tokens or samples, along the first axis. Targets have their channels last, and `importance` has one."""

    inputs: Tensor
    targets: Tensor
    importance: Tensor

    def at(self, indices: Tensor) -> _Rows:
        return _Rows(*(part[indices.to(part.device)] for part in self))


class _QuickSimulation(Simulation, QuickInterpreter):
    pass


class BlockTuning:
    def __init__(self, engine: Engine, block: RowBlock, fisher: Fisher | None) -> None:
        """The quantized stream must stand at the start of the block, and the float one past its end."""
        self.engine, self.block, self.world = engine, block, engine.context.world
        self.main, self.reference = engine.sources.streams
        self.axis = channel_axis(block.writer) if block.writer else -1
        self.fisher = fisher if block.writer else None
        self.costs = fisher.outputs.get(block.writer) if fisher and block.writer else None
        if self.costs is not None:
            self.costs = self.costs.damped(_FISHER_DAMPING, self.main.device)
        self.fitted, self.judged = engine.data.fitted, engine.data.held_out
        if not engine.context.held_out:
            self.fitted, self.judged = self.fitted[:-1], self.fitted[-1:]

    def run(self, ideals: Mapping[fx.Node, Tensor], steps: int) -> tuple[dict[str, QuantizedTensor], float]:
        """The codes by weight, and the share of the solved codes' error that they leave on held-out data."""
        program, device = self.engine.program, self.main.device
        simulation = _QuickSimulation(program, device)
        simulation.biases = self.engine.simulation.biases
        solved = {node: program.solved[str(node.target)].to(device) for node in ideals}
        with torch.inference_mode(False), torch.no_grad():
            fixed = simulation.load_weights(self.block.calls)
            moving = {
                node: MovingCodes(solved[node].map(ordinary), ordinary(ideals[node])) for node in ideals
            }
            self._train(moving, simulation, fixed, steps)
        tuned = self.world.agree([own.result() for own in moving.values()], device)
        moved = {node: own.dequantize(fixed[node].dtype) for node, own in zip(ideals, tuned, strict=True)}
        before, after = (self._held_out_error(weights) for weights in (fixed, fixed | moved))
        codes = {str(node.target): own for node, own in zip(ideals, tuned, strict=True)}
        return codes, after / before if before > 0 else math.inf

    def _train(
        self, moving: Mapping[fx.Node, MovingCodes], simulation: Simulation, fixed: Values, steps: int
    ) -> None:
        positions = [own.positions for own in moving.values()]
        optimizer = torch.optim.Adam(positions, betas=_BETAS, eps=1e-12, fused=positions[0].is_cpu or None)
        for step, (progress, rows) in enumerate(self._draws(steps)):
            rate = _LEARNING_RATE * min((step + 1) / _WARM_UP, 1 - progress)
            optimizer.param_groups[0]["lr"] = rate
            weights = {
                node: own.weight(rate * progress * _LAST_PULL).to(fixed[node].dtype).requires_grad_()
                for node, own in moving.items()
            }
            with torch.enable_grad():
                outputs = self.block.run_rows(simulation, rows.inputs, fixed | weights)
            _, gradient = self._error(outputs.detach(), rows)
            # Of one size in every step, so that 16-bit floats hold it and no step sets the course.
            gradient *= math.sqrt(gradient.shape[self.axis]) / gradient.norm().clamp(min=1e-30)
            found = torch.autograd.grad(
                outputs, list(weights.values()), gradient.to(outputs.dtype), materialize_grads=True
            )
            for own, part in zip(moving.values(), found, strict=True):
                own.set_gradient(part)
            optimizer.step()

    def _draws(self, steps: int) -> Iterator[tuple[float, _Rows]]:
        """The share of the steps that are done, and the next one's rows. All processes take the same."""
        generator, shares = self.engine.generator, self.world.gather(list(map(self._sizes, self.fitted)))
        total, tokens, values = map(sum, zip((0, 0, 0), *itertools.chain(*shares), strict=True))
        if not tokens:
            return
        count = min(max(_TOKENS_PER_STEP * total // tokens, _FEWEST_ROWS), total)
        steps = min(steps, _MOST_EPOCHS * total // count)
        epochs = [torch.randperm(total, generator=generator) for _ in range(-(-steps * count // total))]
        order, done = torch.cat(epochs)[: steps * count], 0
        first = sum(rows for share in shares[: self.world.rank] for rows, _, _ in share)
        for wanted in order.split(count * max(_POOLED_VALUES * total // (values * count), 1)):
            own, start = [], first
            for batch, (rows, _, _) in zip(self.fitted, shares[self.world.rank], strict=True):
                if len(taken := wanted[(wanted >= start) & (wanted < start + rows)]):
                    own.append(tuple(self._rows(batch).at(taken - start)))
                start += rows
            parts = itertools.chain(*self.world.gather(own, self.main.device))
            pool = _Rows(*map(torch.cat, zip(*parts, strict=True)))
            for indices in torch.randperm(len(wanted), generator=generator).split(count):
                yield done / steps, pool.at(indices)
                done += 1

    def _sizes(self, batch: int) -> tuple[int, int, int]:
        """Its rows, tokens and values."""
        x, y = self._ends(batch)
        return len(x), y.numel() // y.shape[self.axis], x.numel() + y.numel()

    def is_uniform(self) -> bool:
        """Whether all the batches' rows can be stacked, and line up with the float ones."""
        pairs = map(self._ends, [*self.fitted, *self.judged])
        kinds = {(x.shape[1:], y.shape[1:], len(x) == len(y) > 0) for x, y in pairs}
        found = {repr(kind): kind[2] for kind in kinds}
        everywhere = dict(itertools.chain(*(own.items() for own in self.world.gather(found))))
        return len(everywhere) == 1 and all(everywhere.values())

    def _ends(self, batch: int) -> tuple[Tensor, Tensor]:
        x, y = self.main.value(self.block.source, batch), self.reference.value(self.block.calls[-1], batch)
        return self.block.rows(x), self.block.rows(y)

    def _rows(self, batch: int) -> _Rows:
        x, y = self._ends(batch)
        y = y.movedim(self.axis, -1)
        importance = token_importance(y.reshape(1, -1, y.shape[-1])).view(*y.shape[:-1], 1)
        if self.fisher is not None and self.block.writer is not None:
            own = self.fisher.token_weights([self.block.writer], batch)
            if own is not None and own.numel() == importance.numel():
                importance = importance * own.to(y.device).reshape(importance.shape)
        return _Rows(x, y, importance)

    def _error(self, outputs: Tensor, rows: _Rows) -> tuple[Tensor, Tensor]:
        """And half its gradient."""
        miss = outputs.movedim(self.axis, -1).float() - rows.targets
        weighed = miss * rows.importance
        if self.costs is not None:
            weighed = self.costs.times(weighed.reshape(-1, miss.shape[-1]).T).T.reshape(miss.shape)
        return (weighed * miss).sum(), weighed.movedim(-1, self.axis)

    def _held_out_error(self, weights: Values) -> float:
        total = 0.0
        for rows in map(self._rows, self.judged):
            total += float(
                self._error(self.block.run_rows(self.engine.simulation, rows.inputs, weights), rows)[0]
            )
        return sum(self.world.gather(total))
