"""Testing a guess at the padding against the model, on one padded row."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fxquant.ir.interpreter import relative_error

Dims = tuple[Hashable, ...]


@dataclass(frozen=True)
class Guess:
    """That the places where `real` is False are padding. `dims` names its two axes."""

    dims: Dims
    real: Tensor
    mask: int | None = None  # the input that says so
    is_vague: bool = False  # its name could stand for any kind of mask


@dataclass(frozen=True)
class PaddedBatch:
    """A batch, with names for its tensors' axes. `run` gives the model's outputs for such tensors."""

    tensors: Sequence[Tensor]
    dims: Sequence[Dims]
    run: Callable[[list[Tensor]], Sequence[object]]

    def select(self, picks: Mapping[Hashable, Tensor]) -> list[Tensor]:
        selected = []
        for tensor, dims in zip(self.tensors, self.dims, strict=True):
            for axis, dim in enumerate(dims):
                if isinstance(dim, str) and dim in picks:
                    tensor = tensor.index_select(axis, picks[dim].to(tensor.device))
            selected.append(tensor)
        return selected


def holds(guess: Guess, call: PaddedBatch) -> bool | None:
    """Whether the model treats those places as padding; None if no row has both padding and real tokens."""
    is_mixed = guess.real.any(dim=1) & ~guess.real.all(dim=1)
    if not is_mixed.any():
        return None
    row = guess.real.sum(dim=1).masked_fill(~is_mixed, 0).argmax()[None]
    try:
        return _Trial(
            guess, PaddedBatch(call.select({guess.dims[0]: row}), call.dims, call.run), guess.real[row][0]
        ).run()
    except Exception:  # a model that cannot run on a cut row
        return False


class _Trial:
    def __init__(self, guess: Guess, call: PaddedBatch, real: Tensor) -> None:
        self.guess, self.call, self.real = guess, call, real
        self.outputs = self._outputs(list(call.tensors))
        self.tolerance = max(1e-3, *(8 * torch.finfo(x.dtype).eps for x in self.outputs))

    def run(self) -> bool:
        guess, real = self.guess, self.real
        cut = self._outputs(self.call.select({guess.dims[1]: real.nonzero()[:, 0]}))
        if not self._agree(cut, self._at_real(self.outputs, cut)):
            return False
        if guess.mask is None:
            return True
        # Cutting to the padding changes nothing either, in a model that takes each token alone.
        if self._ignores(real):
            return False
        if not guess.is_vague or self._ignores(~real):
            return True
        # What is left is a mask that hides its places from the others, or one that is only a feature of each.
        tensors = list(self.call.tensors)
        mask = tensors[guess.mask]
        tensors[guess.mask] = mask[:, real][:, :1].expand_as(mask).contiguous()
        return not self._agree(self._at_real(self._outputs(tensors), cut), cut)

    def _outputs(self, tensors: list[Tensor]) -> list[Tensor]:
        with torch.no_grad():
            outputs = self.call.run([tensor.clone() for tensor in tensors])
        return [x for x in outputs if isinstance(x, Tensor) and x.is_floating_point()]

    def _agree(self, got: list[Tensor], wanted: list[Tensor]) -> bool:
        return relative_error(got, wanted) <= self.tolerance

    def _at_real(self, outputs: list[Tensor], cut: list[Tensor]) -> list[Tensor]:
        """Without the padded places, on each axis that cutting shortened."""
        kept = []
        for x, short in zip(outputs, cut, strict=True):
            for axis, sizes in enumerate(zip(x.shape, short.shape, strict=True)):
                if sizes == (len(self.real), int(self.real.sum())):
                    x = x.index_select(axis, self.real.nonzero()[:, 0].to(x.device))
            kept.append(x)
        return kept

    def _ignores(self, places: Tensor) -> bool:
        """Whether the outputs stay the same when these places get the values of one of the others."""
        order = torch.where(places, (~places).nonzero()[0], torch.arange(len(places), device=places.device))
        tensors = self.call.select({self.guess.dims[1]: order})
        if self.guess.mask is not None:
            tensors[self.guess.mask] = self.call.tensors[self.guess.mask]
        return relative_error(self._outputs(tensors), self.outputs) <= 1e-6
