"""Tracing the arms that a model takes for long texts, at sizes that are short.

A model may skip a step while the text is short, as sparse attention skips its choice of tokens. The long arm is then
often right for every length, where the short one would end the graph's use at a few thousand tokens.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fxquant.compat import torch_api
from fxquant.frontends.torch import blame
from fxquant.ir.guards import Guard
from fxquant.ir.signature import decoder_sizes

_FAR = 1 << 30


def limit_length(guards: Sequence[Guard]) -> bool:
    """Whether a test of the model's own fails once a text is long enough."""
    far = [decoder_sizes(2, 3, _FAR + step, 2) for step in range(2)]
    return any(guard.where and not any(map(guard.holds, far)) for guard in guards)


@contextlib.contextmanager
def taken(past: int) -> Iterator[set[int]]:
    """Gives the sizes at which the model changes arms. Below those, the trace is not the model's own path.

    `past` is the traced size of the cache. Smaller sizes, such as that of the new tokens, are tested as they are.
    """
    bounds, answer, topk = set[int](), torch.SymBool.__bool__, torch.topk

    def as_if_long(test: torch.SymBool) -> bool:
        is_models = blame.is_model_code(sys._getframe(1).f_code.co_filename)
        if not is_models or (flipped := torch_api.flip_of(test, past, _FAR)) is None:
            return answer(test)
        bounds.add(flipped[1])
        return flipped[0]

    def at_most_all(input: Tensor, k: int, dim: int = -1, *args: Any, **kwargs: Any) -> object:
        return topk(input, torch.sym_min(k, input.shape[dim]), dim, *args, **kwargs)

    with (
        torch_api.tracing_lock(),
        mock.patch.object(torch.SymBool, "__bool__", as_if_long),
        mock.patch.object(torch, "topk", at_most_all),
    ):
        yield bounds
