"""From packed words to floats, inside the product kernels.

Nothing converts an integer to a float, which would take longer than reading the weights does. A code's bits, masked
in place, already are a subnormal float32, and one product makes that the element.
"""

from __future__ import annotations

import triton
import triton.language as tl

UNIT = tl.constexpr(2.0**-23)  # a raw code times its factor is an element times this


@triton.jit
def _raised(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Signed integer codes start at zero once their sign bits are flipped."""
    return words ^ ((0xFFFFFFFF // ((1 << BITS) - 1) << (BITS - 1)) - (1 << 32))


@triton.jit
def raw_codes(
    words: tl.tensor, plane: tl.tensor, BITS: tl.constexpr, EXPONENT: tl.constexpr, SIGNED: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A plane's codes as tiny floats, and their factor. Signed integers are raised to start at zero."""
    if EXPONENT:
        fields = (words << (32 - BITS - plane * BITS)) >> (8 - EXPONENT)
        fields &= -(1 << 31) | (((1 << (BITS - 1)) - 1) << (24 + EXPONENT - BITS))
        power = 105 - (1 << EXPONENT) // 2
    else:
        shift = plane * BITS // 24 * 12  # a float32 is linear in its lowest 24 bits
        bit = plane * BITS - shift
        if SIGNED:
            words = _raised(words, BITS)
        fields = (words >> shift) & (((1 << BITS) - 1) << bit)
        power = 126 - bit
    return fields.to(tl.float32, bitcast=True), tl.cast((power + 127) << 23, tl.float32, bitcast=True)


@triton.jit
def parameters(
    scales: tl.tensor, zeros: tl.tensor, offsets: tl.tensor, row: tl.tensor, word: tl.tensor, mask: tl.tensor,
    rows: tl.tensor, BITS: tl.constexpr, SIGNED: tl.constexpr, GROUP: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The scale, zero point and offset of each row at each word."""
    index = row + (word // (GROUP * BITS // 32) * rows if GROUP else word * 0)
    zero = 2.0 ** (BITS - 1) if SIGNED else 0.0
    if zeros is not None:
        zero += tl.load(zeros + index, mask=mask, other=0).to(tl.float32)
    offset = 0.0 if offsets is None else tl.load(offsets + index, mask=mask, other=0.0).to(tl.float32)
    return tl.load(scales + index, mask=mask, other=0.0).to(tl.float32), zero, offset


@triton.jit
def weight_values(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, offsets: tl.tensor, row: tl.tensor,
    is_row: tl.tensor, start: tl.tensor, rows: tl.tensor, depth: tl.tensor, length: tl.tensor,
    BITS: tl.constexpr, EXPONENT: tl.constexpr, SIGNED: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr,
    WORDS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The values in WORDS words of each row, exactly as the simulation has them."""
    WIDTH: tl.constexpr = row.shape[0]
    word = start + tl.arange(0, WORDS)[None, :]
    codes = tl.load(words + row.to(tl.int64) * length + word, mask=is_row & (word < length), other=0)
    first = start + tl.arange(0, WORDS // SPAN)[None, :] * SPAN
    mask = is_row & (first * (32 // BITS) < depth)
    scale, zero, offset = parameters(scales, zeros, offsets, row, first, mask, rows, BITS, SIGNED, GROUP)
    planes = tl.arange(0, 32 // BITS)[None, None, :, None]
    raw, factor = raw_codes(
        tl.reshape(codes, (WIDTH, WORDS // SPAN, 1, SPAN)), planes, BITS, EXPONENT, SIGNED
    )
    if zeros is not None:
        zero = zero[:, :, None, None]
    values = (raw * factor - zero * UNIT) * (scale * (1 / UNIT))[:, :, None, None]
    if offsets is not None:
        values += offset[:, :, None, None]
    return tl.reshape(values, (WIDTH, WORDS * 32 // BITS))


@triton.jit
def _halves(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)


@triton.jit
def whole_steps(
    codes: tl.tensor, zero: tl.tensor, DTYPE: tl.constexpr, BITS: tl.constexpr, SIGNED: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Integer codes less their zero point, as exact 16-bit floats. Codes of 8 bits must be signed, and have none.

    Two at a time go into the bits of two floats whose last digit is worth one. This order of reshaping lets Triton
    read the words straight into the matrix unit's registers.
    """
    WIDTH: tl.constexpr = codes.shape[0]
    SPANS: tl.constexpr = codes.shape[1] // SPAN
    BASE: tl.constexpr = 128.0 if DTYPE.is_bf16() else 1024.0
    BASE_BITS: tl.constexpr = 0x4300 if DTYPE.is_bf16() else 0x6400
    if SIGNED and BITS < 8:
        codes = _raised(codes, BITS)
    even, odd = tl.split(tl.reshape(codes, (WIDTH, SPANS, SPAN // 2, 2)))
    low, high = (even & 0xFFFF) | (odd << 16), ((even >> 16) & 0xFFFF) | (odd & -0x10000)
    plane = tl.arange(0, 32 // BITS)[None, None, :, None]
    pairs = tl.where(plane < 16 // BITS, low[:, :, None, :], high[:, :, None, :]) >> (plane * BITS % 16)
    if BITS == 8:  # bfloat16 has room for seven, and the sign bit adds 128 to either base
        steps = _halves(pairs & 0x7F007F | BASE_BITS * 0x10001, DTYPE)
        steps -= _halves(pairs & 0x800080 | BASE_BITS * 0x10001, DTYPE)
    else:
        pairs = (pairs & ((1 << BITS) - 1) * 0x10001) + (BASE_BITS + 16 - zero)[:, :, None, None] * 0x10001
        steps = _halves(pairs, DTYPE) - tl.cast(BASE + 16 + (1 << (BITS - 1)) * SIGNED, DTYPE)
    return tl.reshape(steps, (WIDTH, SPANS * SPAN * 32 // BITS))
