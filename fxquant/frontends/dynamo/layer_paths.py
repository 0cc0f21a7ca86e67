"""The names of a graph's layers in the model that was compiled.

After a graph break, Dynamo's names start at the module whose `forward` was broken. The model itself is still on
the stack when the graph is called.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence

from torch import Tensor, nn

from fxquant.compat import torch_api
from fxquant.models import float_model


def compiled_model(weights: Sequence[Tensor]) -> nn.Module | None:
    """The outermost running module inside the compiled call that holds any of the weights."""
    ids, found, inside = set(map(id, weights)), None, None
    frame = inspect.currentframe()
    while frame is not None:
        owner = torch_api.frame_owner(frame)
        if isinstance(owner, nn.Module) and ids & float_model.tensor_names(owner).keys():
            inside = owner
        if torch_api.is_dynamo_frame(frame):  # modules further out only call what was compiled
            found = inside
        frame = frame.f_back
    return found


def prefix(names: Sequence[str], path: str) -> str:
    """What comes before Dynamo's path of a weight in the model's names for it."""
    return next((name.removesuffix(path) for name in names if f".{name}".endswith(f".{path}")), "")
