"""How sparse attention in transformers chooses its tokens. Importing this does not import transformers."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterator

from torch import Tensor, nn
from torch.nn import functional

_SELECT = "select_topk_indices"


def whole_selections(model: nn.Module) -> Iterator[tuple[object, str, Callable[..., Tensor]]]:
    """A substitute for each choice of tokens, with the place and the name of its original.

    The original is narrower while there are few tokens, and its callers test for that. This one always fills its
    budget, with the library's own mark for no token, so one graph holds on both sides of the budget.
    """
    for name in {cls.__module__ for module in model.modules() for cls in type(module).__mro__}:
        if name.startswith("transformers.") and (select := vars(sys.modules[name]).get(_SELECT)):
            yield sys.modules[name], _SELECT, functools.partial(_whole, select)


def _whole(select: Callable[..., Tensor], scores: Tensor, budget: int, **options: object) -> Tensor:
    if options.get("deterministic"):  # it sorts, so masked scores at the end change no tie
        return select(functional.pad(scores, (0, budget), value=-math.inf), budget, **options)
    # A pad of only what is lacking may be empty, which operators test for.
    return functional.pad(select(scores, budget, **options), (0, budget), value=-1)[..., :budget]
