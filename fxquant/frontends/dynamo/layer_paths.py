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


class Callers:
    """The running modules inside the compiled call that hold any of a graph's weights."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        ids, running, inside = set(map(id, weights)), list[nn.Module](), list[nn.Module]()
        frame = inspect.currentframe()
        while frame is not None:
            owner = torch_api.frame_owner(frame)
            if isinstance(owner, nn.Module) and ids & float_model.tensor_names(owner).keys():
                running.append(owner)
            if torch_api.is_dynamo_frame(frame):  # modules further out only call what was compiled
                inside = list(running)
            frame = frame.f_back
        self.model = inside[-1] if inside else None  # the outermost
        self._names = {} if self.model is None else float_model.tensor_names(self.model)
        paths = {} if self.model is None else {module: path for path, module in self.model.named_modules()}
        self._prefixes = [f"{paths[module]}.".lstrip(".") for module in inside if module in paths]

    def prefix(self, weight: Tensor, path: str) -> str:
        """What comes before Dynamo's path of a weight in the model. A tied one is the innermost running module's."""
        names = self._names.get(id(weight), [])
        fitting = [name.removesuffix(path) for name in names if f".{name}".endswith(f".{path}")]
        return next((start for start in [*self._prefixes, *fitting] if start in fitting), "")
