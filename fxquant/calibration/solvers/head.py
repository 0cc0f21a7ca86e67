"""A vocabulary head, which is too large to refit and is often the embedding too.

A few nearly constant channels dominate its input in some models, and rounding to nearest then loses more than all
the other layers together. Heavily damped GPTQ removes that, and leaves the table's own error almost as it was.
"""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from fxquant.numerics import formats, gptq, packing
from fxquant.numerics.pieces import values_at_once
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.runs.distributed import World

_VALUES_AT_ONCE = 1 << 22


def improved_codes(
    weight: Tensor, rounded: QuantizedTensor, hessian: Tensor, world: World
) -> QuantizedTensor | None:
    """New codes under the parameters of `rounded`; None if the Hessian cannot be factorized."""
    factor = gptq.factorize(hessian, gptq.mean_diagonal(hessian), by_activity=True)
    if factor is None:
        return None
    # Only a piece of the weight is in float32 at a time.
    grid, pieces = rounded.grid, rounded.pieces(values_at_once(hessian.device, _VALUES_AT_ONCE))
    weights = weight.split([piece.shape[0] for piece in pieces])

    def packed(index: int) -> Tensor:
        own = weights[index].to(hessian.device).float()
        affine = pieces[index].params.map(lambda part: part.to(own.device)).spread(grid, own.shape)
        elements = gptq.round_columns(
            own[None], factor, grid, affine.map(lambda part: part.expand(1, *own.shape))
        )
        return packing.pack(formats.encode(elements[0], grid.format), grid.format)

    found = world.map(packed, range(len(pieces)), hessian.device)
    return dataclasses.replace(rounded, packed=torch.cat(found).to(rounded.packed.device))
