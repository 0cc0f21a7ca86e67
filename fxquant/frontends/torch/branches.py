"""Tracing along the arms that one batch takes. The graph is then not the model, and serves only for estimates."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxquant.frontends.torch import blame

_READS = (Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.item)


class _FirstAnswers(TorchFunctionMode):
    """Where tracing reads a tensor's value, it gets what the first run got there. So does each run after it."""

    def __init__(self) -> None:
        super().__init__()
        self.visits = collections.Counter[Hashable]()  # of each line, in this run
        self.answers: dict[Hashable, object] = {}
        self.traced: set[Hashable] = set()

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if all(function is not read for read in _READS):
            return function(*args, **(kwargs or {}))
        frame = blame.model_frame()
        line = None if frame is None else (frame.f_code, frame.f_lasti)
        self.visits[line] += 1
        place = line, self.visits[line]
        if torch.compiler.is_exporting() and place in self.answers:
            self.traced.add(place)
        if place in self.traced:
            return self.answers[place]
        answer = function(*args)
        if isinstance(answer, int | float):
            self.answers.setdefault(place, answer)
        return answer


@contextlib.contextmanager
def first_arms(model: nn.Module) -> Iterator[None]:
    """In this context the model's branches on values go the way that they went in its first call."""
    mode = _FirstAnswers()
    with model.register_forward_pre_hook(lambda *_: mode.visits.clear()), mode:
        yield
