"""What an error in a layer's outputs costs at the model's output, and rounding that takes it into account.

For a change D to the weights the cost is about trace(G D H D^T), where H is the inputs' Hessian and G sums the outer
products of the outputs' gradients (Tseng et al., 2025). So rows can make up for each other, as columns do in GPTQ.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fxquant.numerics.products import add_product, quick_dtype

# Rows of one turn cannot make up for each other. With 16 turns or 48 the error is the same within 2%.
TURNS = 8
_DAMPING = 0.15


@dataclass
class OutputFisher:
    """G of one layer, of which only blocks on the diagonal are kept. The last is padded with zeros."""

    blocks: Tensor  # [count, size, size]
    rows: int

    @staticmethod
    def zeros(rows: int, widest: int) -> OutputFisher:
        count = -(-rows // widest)
        size = -(-rows // count)
        return OutputFisher(torch.zeros(count, size, size), rows)

    def in_blocks(self, matrix: Tensor) -> Tensor:
        """[rows, n] as [count, size, n]."""
        count, size, _ = self.blocks.shape
        return functional.pad(matrix, (0, 0, 0, count * size - self.rows)).unflatten(0, (count, size))

    def add(self, gradients: Tensor) -> None:
        """They are [tokens, rows]. Each counts by its norm, not by its square, or a few would be all that is seen."""
        norms = gradients.norm(dim=1, keepdim=True)
        scaled = gradients * torch.where(norms > 0, norms.rsqrt(), 0)
        stack = self.in_blocks(
            scaled.T.to(quick_dtype(gradients.device, self.blocks.numel() * len(gradients)))
        )
        if stack.dtype is torch.float32:
            add_product(self.blocks, stack.mT.cpu(), stack.mT.cpu())
        else:
            self.blocks += (stack @ stack.mT).cpu()

    def damped(self, share: float, device: torch.device) -> OutputFisher | None:
        """With a mean diagonal of 1 + `share`. None if no gradient reached it."""
        mean, size = self.blocks.diagonal(dim1=1, dim2=2).sum() / self.rows, self.blocks.shape[1]
        return (
            OutputFisher((self.blocks / mean + share * torch.eye(size)).to(device), self.rows)
            if mean > 0
            else None
        )

    def times(self, matrix: Tensor) -> Tensor:
        """G @ matrix"""
        return (self.blocks.to(matrix) @ self.in_blocks(matrix)).flatten(0, 1)[: self.rows]


class RowFeedback:
    """Puts the rows of some stacked layers in turns, and tells each turn how to make up for the errors before it."""

    def __init__(self, fishers: Sequence[OutputFisher | None], noises: Sequence[Tensor]) -> None:
        """`noises` has, for each layer, the squared step of each row's grid."""
        self.turns: list[list[Tensor]] = [[] for _ in range(TURNS)]
        self.links: list[tuple[Tensor, Tensor, list[slice]]] = []
        start = 0
        for fisher, noise in zip(fishers, noises, strict=True):
            size = len(noise) if fisher is None else fisher.blocks.shape[1]
            for index, own in enumerate(noise.split(size)):
                block = None if fisher is None else fisher.blocks[index, : len(own), : len(own)].to(own)
                self._add(block, own, start)
                start += len(own)

    def _add(self, block: Tensor | None, noise: Tensor, start: int) -> None:
        size = len(noise)
        spans = [slice(size * turn // TURNS, size * (turn + 1) // TURNS) for turn in range(TURNS)]
        rows = torch.arange(size, device=noise.device)
        if block is not None and (found := _shares(block, noise, spans)) is not None:
            rows, shares = found
            self.links.append((rows + start, shares, spans))
        for turn, span in zip(self.turns, spans, strict=True):
            turn.append(rows[span] + start)

    def rows(self, turn: int) -> Tensor:
        return torch.cat(self.turns[turn])

    def carry(self, turn: int, errors: Tensor, target: Tensor) -> None:
        """Moves this turn's rows of `target`. `errors` holds the earlier rows' first targets less their values."""
        for rows, shares, spans in self.links:
            span = spans[turn]
            target[rows[span]] += shares[span, : span.start] @ errors[rows[: span.start]]


def _shares(block: Tensor, noise: Tensor, spans: Sequence[slice]) -> tuple[Tensor, Tensor] | None:
    """The rows, costliest first; and at [j, i], how much of row i's error row j makes up for."""
    # In units of each row's step, so that a row is not asked to move by many of its own.
    step = (noise / noise.mean()).clamp(min=1e-12).sqrt()
    costs = block * step * step[:, None]
    order = costs.diagonal().argsort(descending=True, stable=True)
    costs, step = costs[order][:, order] / costs.diagonal().mean(), step[order]
    costs.diagonal().add_(_DAMPING * (costs.diagonal() + 1) / 2)
    lower, failure = torch.linalg.cholesky_ex(costs.flip(0, 1))
    if failure or not lower.isfinite().all():  # no gradient reached it
        return None
    upper = lower.flip(0, 1)
    parts = [
        torch.linalg.solve_triangular(upper[span, span].T, upper[:, span].T, upper=False) for span in spans
    ]
    return order, torch.cat(parts) * step[:, None] / step
