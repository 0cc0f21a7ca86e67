"""Rounds activations in one launch, as `numerics.fitting` and `Grid.snap` do in about twenty."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from fxquant.triton_kernels import grids

if TYPE_CHECKING:
    from fxquant.triton_kernels.scaling import Scaling

_VALUES = 2048  # for one program, unless a row has more


@triton.jit
def _scale(
    low: tl.tensor, high: tl.tensor, outer: tl.tensor, S: tl.constexpr, INNER: tl.constexpr
) -> tl.tensor:
    if S.is_symmetric:
        ideal = tl.maximum(tl.div_rn(high, S.up), tl.div_rn(-low, S.down))
    else:
        ideal = tl.div_rn(high - low, S.up + S.down)
        ideal = tl.where(
            ideal < float("inf"), ideal, tl.div_rn(high, S.up + S.down) - tl.div_rn(low, S.up + S.down)
        )
    if S.stored == "pof2":
        source = tl.maximum(-low, high) if S.follows_largest else ideal
        exponent = (((source.to(tl.int32, bitcast=True) & 0x7FFFFFFF) + S.carry) >> 23) - S.top_exponent
        scale = tl.maximum(tl.minimum(tl.maximum(exponent, 0), 254) << 23, 1 << 22).to(
            tl.float32, bitcast=True
        )
    elif S.stored == "fp8_e4m3":
        inner = tl.clamp(tl.div_rn(ideal, tl.load(outer)), S.least, S.most)
        scale = grids.snap(inner, 1.0, None, None, INNER) * tl.load(outer)
    else:  # rounded up, since a scale that shrank would clip
        scale = tl.clamp(ideal, S.least, S.most)
        if S.stored == "bfloat16":
            scale = ((scale.to(tl.int32, bitcast=True) + 0xFFFF) >> 16 << 16).to(tl.float32, bitcast=True)
        elif S.stored == "float16":
            half = scale.to(tl.float16)
            bits = half.to(tl.int16, bitcast=True) + (half.to(tl.float32) < scale).to(tl.int16)
            scale = bits.to(tl.float16, bitcast=True).to(tl.float32)
    return scale


@triton.jit(do_not_specialize=["count"])
def _round(
    x: tl.tensor, y: tl.tensor, scales: tl.tensor, zeros: tl.tensor, given_scale: tl.tensor,
    given_zero: tl.tensor, count: tl.tensor, width: tl.tensor, S: tl.constexpr, ELEMENTS: tl.constexpr,
    INNER: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    mask = (row < count) & (column < width)
    values = tl.load(x + row * width + column, mask=mask, other=0.0).to(tl.float32)
    zero = tl.full((ROWS, 1), S.middle, tl.float32)
    if S.is_dynamic:
        low = tl.minimum(tl.min(values, 1, keep_dims=True), 0.0)
        scale = _scale(low, tl.maximum(tl.max(values, 1, keep_dims=True), 0.0), given_scale, S, INNER)
        if not S.is_symmetric:
            zero = (ELEMENTS.lowest - tl.div_rn(low, scale) + 1.5 * 2.0**23) - 1.5 * 2.0**23
            zero = tl.clamp(zero, ELEMENTS.lowest, ELEMENTS.highest)
        # No code stands for NaN, so the scale has to.
        scale = tl.where(tl.max((values != values).to(tl.int32), 1, keep_dims=True) > 0, float("nan"), scale)
    else:
        values = tl.where(values == values, values, 0.0)
        scale = tl.zeros((ROWS, 1), tl.float32) + tl.load(given_scale)
        if given_zero is not None:
            zero = tl.zeros((ROWS, 1), tl.float32) + tl.load(given_zero)
    elements = grids.snap(values, scale, zero, None, ELEMENTS)
    if scales is None:
        results = grids.value(elements, scale, zero, None)
        if y.dtype.element_ty == tl.float16:
            results = tl.clamp(results, -65504.0, 65504.0, tl.PropagateNan.ALL)
    else:
        tl.store(scales + row, scale, mask=row < count)
        if ELEMENTS.is_integer:
            half = 0.0 if ELEMENTS.lowest < 0 else 128.0
            results = elements - half
            tl.store(zeros + row, zero - half, mask=row < count)
        else:  # scaled until its least step is float32's, a small float's bits are its code
            tiny = tl.abs(elements) * (ELEMENTS.epsilon / ELEMENTS.least_step) * 2.0**-126
            results = tiny.to(tl.int32, bitcast=True) >> (23 - S.mantissa_bits) | tl.where(
                elements < 0, S.sign, 0
            )
    tl.store(y + row * width + column, results, mask=mask)


def _launch(
    x: Tensor, outputs: tuple[Tensor | None, ...], scaling: Scaling, scale: Tensor | None, zero: Tensor | None
) -> None:
    block = triton.next_power_of_2(x.shape[1])
    rows = max(_VALUES // block, 1)
    _round[(triton.cdiv(len(x), rows),)](
        *(x, *outputs, scale, zero, *x.shape, scaling, scaling.elements, scaling.inner, rows, block),
        num_warps=min(rows * block // 512, 16),
        enable_fp_fusion=False,
    )


def rounded(x: Tensor, scaling: Scaling, scale: Tensor | None, zero: Tensor | None) -> Tensor:
    """The values nearest to contiguous rows. `scale` is a static one, or the outer one above FP8 scales."""
    y = torch.empty_like(x)
    _launch(x, (y, None, None), scaling, scale, zero)
    return y


def encoded(
    x: Tensor, scaling: Scaling, scale: Tensor | None, zero: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """A byte for each value, and each row's scale and zero point. Integers are signed, and floats have no -0."""
    codes = torch.empty_like(x, dtype=torch.int8)
    scales, zeros = (x.new_empty(len(x), 1, dtype=torch.float32) for _ in range(2))
    _launch(x, (codes, scales, zeros), scaling, scale, zero)
    return codes, scales, zeros
