"""A limit on the algebra that tracing does for pictures of any size. Past it, their size is fixed.

Windows and patches make long formulas of a picture's sides, on which sympy can spend minutes. The limit counts
their terms and not seconds, so that every machine gets the same graph.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from fxquant.compat import torch_api
from fxquant.errors import CaptureError

VARIABLE = "FXQUANT_ANY_SIZE"
MOST_TERMS = 12_000  # about ten seconds
MOST_RETRACED_NODES = 600  # about five seconds
ADVICE = f"tracing it for pictures of any size would be slow; set {VARIABLE}=1 to do so all the same"


@dataclass
class Budget:
    terms: int = 0
    retraced_nodes: int = 0
    seen: set[object] = field(default_factory=set)

    @property
    def is_spent(self) -> bool:
        return self.terms > MOST_TERMS

    def charge(self, formula: Any) -> None:
        pending = [] if formula in self.seen else [formula]
        self.seen.add(formula)
        while pending and not self.is_spent:
            pending += pending.pop().args
            self.terms += 1
        if self.is_spent:
            raise CaptureError(ADVICE)


_budget = ContextVar[Budget | None]("budget", default=None)
_is_lifted = ContextVar("is_lifted", default=False)


def picture_sizes(batches: Iterable[object]) -> set[tuple[tuple[int, ...], ...]]:
    """For each batch, the shapes of one sample of its pictures."""
    leaves = (torch_api.tree_leaves(dict(x) if hasattr(x, "keys") else x) for x in batches)  # type: ignore[call-overload]
    return {tuple(tuple(x.shape[1:]) for x in own if getattr(x, "ndim", 0) >= 4) for own in leaves}


@contextlib.contextmanager
def lifted_for(data: object) -> Iterator[None]:
    """There is no limit where the data is seen to have pictures of several sizes."""
    token = _is_lifted.set(isinstance(data, list | tuple) and len(picture_sizes(data)) > 1)
    try:
        yield
    finally:
        _is_lifted.reset(token)


@contextlib.contextmanager
def limited(example: object) -> Iterator[Budget]:
    """All traces in this context share the budget, if the example has pictures."""
    budget, is_free = Budget(), _is_lifted.get() or os.environ.get(VARIABLE) == "1"
    token = _budget.set(None if is_free or not any(picture_sizes([example])) else budget)
    try:
        yield budget
    finally:
        _budget.reset(token)


def allows_retrace(nodes: int) -> bool:
    """Whether a graph of this size may be traced again, only to take pictures of further sizes."""
    if (budget := _budget.get()) is None:
        return True
    budget.retraced_nodes += nodes
    return budget.retraced_nodes <= MOST_RETRACED_NODES


def charging() -> contextlib.AbstractContextManager[None]:
    budget = _budget.get()
    return contextlib.nullcontext() if budget is None else torch_api.watching_formulas(budget.charge)
