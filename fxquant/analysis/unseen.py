"""Parts of the model that are carried outside the graph. An export's consumer runs them, and no rewrite can follow."""

from __future__ import annotations

from fxquant.ir.program import Program


def unseen_reader(program: Program, width: int, module: str = "") -> str | None:
    """Why values of this width, in the module at that path, must stay as they are; None if they need not."""
    if program.metadata.hf_config is None:  # no consumer rebuilds this model
        return None
    for name, tensor in program.carried.tensors.items():
        if tensor.dim() > 1 and width in tensor.shape and (not module or name.startswith(f"{module}.")):
            return f"{name} is carried unchanged, and may read or write these values"
    return None
