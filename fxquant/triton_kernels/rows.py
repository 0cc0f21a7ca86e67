"""What lies between two layers, in one pass over each row and in float32."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

_CHUNK = 1024  # of a row that needs no sum over it


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """The series takes over where the difference would cancel."""
    square = x * x
    series = x + x * square * (square * (2 / 15 - square * (17 / 315)) - 1 / 3)
    return tl.where(square < 0.04, series, 1 - 2 / (tl.exp(2 * tl.minimum(x, 20.0)) + 1))


@triton.jit
def _activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        share = tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        share = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return x * share


@triton.jit
def _hadamard(x: tl.tensor, SIZE: tl.constexpr, STAGES: tl.constexpr) -> tl.tensor:
    """Each stage puts the sums of a block's neighbours before their differences."""
    for _ in tl.static_range(STAGES):
        even, odd = tl.split(tl.reshape(x, (SIZE >> STAGES, 1 << (STAGES - 1), 2)))
        x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (SIZE,))
    return x * 0.5 ** (STAGES / 2)


@triton.jit(do_not_specialize=["inner"])
def _rows(
    x: tl.tensor, gate: tl.tensor, addend: tl.tensor, scale: tl.tensor, shift: tl.tensor, y: tl.tensor,
    total: tl.tensor, inner: tl.tensor, x_outer: tl.tensor, x_inner: tl.tensor, other_outer: tl.tensor,
    other_inner: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr,
    ACTIVATION: tl.constexpr, NORM: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * SIZE + tl.arange(0, SIZE)
    inside = column < WIDTH
    other = row // inner * other_outer + row % inner * other_inner + column
    values = tl.load(x + row // inner * x_outer + row % inner * x_inner + column, inside, 0.0).to(tl.float32)
    if scale is not None:  # loaded ahead of the sums, which then hide the wait
        factors = tl.load(scale + column, inside, 0.0)
    if ACTIVATION is not None:
        values = _activated(values, ACTIVATION)
    if gate is not None:
        values *= tl.load(gate + other, inside, 0.0).to(tl.float32)
    if addend is not None:
        rounded = (values + tl.load(addend + other, inside, 0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + row * WIDTH + column, rounded, inside)
        values = rounded.to(tl.float32)
    if NORM == "layer":
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    if NORM is not None:
        values *= tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
    if scale is not None:
        values *= factors
    if shift is not None:
        values += tl.load(shift + column, inside, 0.0)
    if STAGES:
        values = _hadamard(values, SIZE, STAGES)
    tl.store(y + row * WIDTH + column, values, inside)


def transform(
    x: Tensor,
    other: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    *,
    activation: str | None,
    norm: str | None,
    epsilon: float,
    block: int,
    dtype: torch.dtype,
) -> list[Tensor]:
    """`hadamard(z * scale + shift, block)` along the last axis, where `z` is `activation(x) * other` or
    `norm(x + other)`. Any part may be missing. The sum under a norm is the second result."""
    width, adds = x.shape[-1], norm is not None and other is not None
    results = [x.new_empty(x.shape, dtype=dtype), *([x.new_empty(x.shape)] if adds else [])]
    x = _as_rows(x)
    other = None if other is None else _as_rows(other)
    size = triton.next_power_of_2(width if norm else min(width, max(block, _CHUNK)))
    with torch.cuda.device_of(x):
        _rows[len(x) * x.shape[1], triton.cdiv(width, size)](
            x, None if adds else other, other if adds else None, scale, shift, results[0],
            results[1] if adds else None, x.shape[1], *x.stride()[:2], *(x if other is None else other).stride()[:2],
            epsilon, WIDTH=width, SIZE=size, ACTIVATION=activation, NORM=norm, STAGES=block.bit_length() - 1,
            num_warps=min(max(size // 256, 1), 16),
        )  # fmt: skip
    return results


def _as_rows(x: Tensor) -> Tensor:
    """With two axes for the rows, the heads of one part of a merged product need no copy."""
    x = x if x.stride(-1) == 1 else x.contiguous()
    return x if x.dim() == 3 else x[None, None].flatten(0, -3)
