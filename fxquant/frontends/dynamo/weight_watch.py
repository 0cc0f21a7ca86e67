"""Notices that tensors were written to, at much less cost than reading them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fxquant.compat import torch_api

# PyTorch counts no version for a write through `.data`, by a fused optimizer or BatchNorm, or in inference mode.
# So values are compared too: all of a tensor up to this size, and one in each row and column of a larger one.
_WHOLE = 1 << 16


class WeightWatch:
    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.storages = [weight.untyped_storage() for weight in weights]  # so that no address is reused
        self.states = _states(weights)
        self.groups: dict[object, list[tuple[Tensor, Tensor | None]]] = {}
        for weight in (weight.detach() for weight in weights):
            is_whole = weight.numel() <= _WHOLE and weight.is_contiguous()
            entry = (weight.view(-1), None) if is_whole else (weight, _places(weight.shape, weight.device))
            self.groups.setdefault((weight.dtype, weight.device), []).append(entry)
        self.samples = self._sample()

    def has_changed(self, weights: Sequence[Tensor]) -> bool:
        return _states(weights) != self.states or not all(map(torch.equal, self._sample(), self.samples))

    def _sample(self) -> list[Tensor]:
        """As bytes, since NaN equals nothing."""
        return [
            torch.cat([x if places is None else x[places.unbind()] for x, places in group]).view(torch.uint8)
            for group in self.groups.values()
        ]


def _states(weights: Sequence[Tensor]) -> list[tuple[int, int]]:
    return [(torch_api.write_count(weight), weight.data_ptr()) for weight in weights]


@functools.lru_cache(256)
def _places(shape: torch.Size, device: torch.device) -> Tensor:
    """Indices, one row for each axis: of every value of a small tensor, or of a diagonal that wraps around."""
    if shape.numel() <= _WHOLE:
        return torch.stack(torch.unravel_index(torch.arange(shape.numel(), device=device), shape))
    return torch.arange(max(shape), device=device) % torch.tensor(shape, device=device)[:, None]
