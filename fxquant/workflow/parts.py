"""What is needed where a model is converted as several programs: in regions, and in eager mode."""

from __future__ import annotations

from collections.abc import Container, Iterable

import torch
from torch import Tensor

from fxquant.ir import ops
from fxquant.ir.layers import kind_of, layer_nodes, layer_of, weight_of
from fxquant.ir.program import Program

_OTHER_TOKEN = 0.9  # the relative distance past which a row is not the same token, rounded


def are_same_samples(x: Tensor, floating: Tensor) -> bool:
    """Whether the quantized and the float model sent a part the same tokens. A router may have chosen otherwise."""
    if x.shape != floating.shape or not x.is_floating_point() or x.dim() != 2:
        return x.shape == floating.shape
    return not bool(((floating - x).float().norm(dim=-1) > _OTHER_TOKEN * x.float().norm(dim=-1)).any())


def restore_ties(frozen: Iterable[Program], tied: Container[str]) -> None:
    """Each program rounds its own copy of the `tied` layers' weights. Those that came out equal are stored once."""
    stored: list[list[Tensor]] = []
    for program in frozen:
        for node in layer_nodes(program):
            if (
                kind_of(node)
                and layer_of(node).name in tied
                and weight_of(node).target is ops.dequantize_weight
            ):
                names = [str(part.target) for part in weight_of(node).all_input_nodes]
                own = [program.weights[name] for name in names]
                first = next((other for other in stored if _are_equal(own, other)), own)
                program.weights.update(zip(names, first, strict=True))
                stored.append(first)


def _are_equal(ours: list[Tensor], theirs: list[Tensor]) -> bool:
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(x.dtype is y.dtype and torch.equal(x, y) for x, y in pairs)
