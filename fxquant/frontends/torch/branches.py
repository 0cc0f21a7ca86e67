"""Tracing through branches on values: along every arm where that is cheap, or along those that one batch takes."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxquant.compat.torch_api import tree_flatten, tree_leaves, tree_unflatten
from fxquant.compat.transformers_rope import switching_ropes
from fxquant.compat.transformers_sparse import whole_selections
from fxquant.frontends.torch import blame
from fxquant.models.float_model import attributes_kept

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
    """In this context the model's branches on values go the way that they went in its first call.

    The graph is then not the model, and serves only for estimates.
    """
    mode = _FirstAnswers()
    with model.register_forward_pre_hook(lambda *_: mode.visits.clear()), mode:
        yield


class _GivenAnswers(TorchFunctionMode):
    """Answers the tests of tensors with `answers`, and any further ones with True."""

    def __init__(self, answers: Sequence[bool]) -> None:
        super().__init__()
        self.answers = answers
        self.tests: list[Tensor] = []

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if function is not Tensor.__bool__ or not isinstance(args[0], Tensor):
            return function(*args, **(kwargs or {}))
        self.tests.append(args[0])
        return len(self.tests) > len(self.answers) or self.answers[len(self.tests) - 1]


def _merged(module: nn.Module, call: Callable[[], object], answers: tuple[bool, ...] = ()) -> object:
    """The result of `call` on every path that starts with these answers, each chosen by `torch.where`."""
    with attributes_kept(module), _GivenAnswers(answers) as path:
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.clone())  # it may be written to
        results, layout = tree_flatten(call())
    for depth in reversed(range(len(answers), len(path.tests))):
        other = _merged(module, call, (*answers, *[True] * (depth - len(answers)), False))
        pairs = zip(results, tree_leaves(other), strict=True)
        results = [torch.where(path.tests[depth].bool(), *pair) for pair in pairs]
    return tree_unflatten(results, layout)


@contextlib.contextmanager
def all_arms(model: nn.Module) -> Iterator[None]:
    """In this context a RoPE that switches with the length has no branch, and remembers nothing between calls.

    Nor has sparse attention a branch at its budget of tokens.
    """

    def without_branches(module: nn.Module) -> Callable[..., object]:
        forward = module.forward
        return lambda *args, **kwargs: _merged(module, lambda: forward(*args, **kwargs))

    with contextlib.ExitStack() as stack:
        for module in switching_ropes(model):
            stack.enter_context(mock.patch.object(module, "forward", without_branches(module)))
        for substitute in whole_selections(model):
            stack.enter_context(mock.patch.object(*substitute))
        yield
