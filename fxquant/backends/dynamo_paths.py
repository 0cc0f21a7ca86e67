"""The names of a graph's layers in the model that was compiled.

After a graph break, Dynamo's names start at the module whose `forward` was broken. The model itself is still on
the stack when the graph is called.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence

from torch import Tensor, nn

from fxquant.capture import tracing


def compiled_model(weights: Sequence[Tensor]) -> nn.Module | None:
    """The outermost running module inside the compiled call that holds any of the weights."""
    from torch._dynamo import eval_frame

    ids, found, inside = set(map(id, weights)), None, None
    frame = inspect.currentframe()
    while frame is not None:
        is_dynamos = frame.f_code.co_filename == eval_frame.__file__
        owner = frame.f_locals.get("self")
        if is_dynamos and frame.f_code.co_name == "compile_wrapper":
            function = inspect.unwrap(frame.f_locals["fn"])
            owner = getattr(function, "__self__", function)
        if isinstance(owner, nn.Module) and ids & tracing.tensor_names(owner).keys():
            inside = owner._orig_mod if isinstance(owner, eval_frame.OptimizedModule) else owner
        if is_dynamos:  # modules further out only call what was compiled
            found = inside
        frame = frame.f_back
    return found


def prefix(names: Sequence[str], path: str) -> str:
    """What comes before Dynamo's path of a weight in the model's names for it."""
    return next((name.removesuffix(path) for name in names if f".{name}".endswith(f".{path}")), "")
