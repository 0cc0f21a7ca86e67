"""Rounding to a number format, and the codes that stand for its values."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from fxquant.config.dtypes import Format, RoundType

_EXPONENT_MASK = 0x7F800000


def round_to_integer(x: Tensor, method: RoundType) -> Tensor:
    if method is RoundType.half_even:
        return torch.round(x)
    if method is RoundType.floor:
        return torch.floor(x)
    # floor(|x| + 0.5) would be wrong just below a half, where the sum itself rounds up.
    whole = torch.trunc(x)
    return whole + torch.trunc((x - whole) * 2)


def binade(x: Tensor) -> Tensor:
    """The largest power of two that is not above |x|, for float32; zero for subnormals."""
    return (x.view(torch.int32) & _EXPONENT_MASK).view(torch.float32)


def round_to_float(x: Tensor, format: Format, method: RoundType = RoundType.half_even) -> Tensor:
    """The values of a float format for float32 `x`. Overflow saturates."""
    x = x.clamp(format.lowest, format.highest)
    if not format.is_scaled:
        return x.to(code_dtype(format)).float()
    step = binade(x).clamp_(min=2.0**format.min_exponent).mul_(2.0**-format.mantissa_bits)
    return round_to_integer(x.div_(step), method).mul_(step)


def code_dtype(format: Format) -> torch.dtype:
    """The type of unpacked codes: integers as themselves, small floats as their bit patterns."""
    if not format.is_scaled:
        return torch.float16 if format.exponent_bits == 5 else torch.bfloat16
    if not format.is_integer:
        return torch.uint8
    # Torch has no arithmetic on its wider unsigned types, so those take the next signed one.
    for dtype in (torch.int8 if format.is_signed else torch.uint8, torch.int16, torch.int32):
        if format.highest <= torch.iinfo(dtype).max:
            return dtype
    return torch.int64


@functools.cache
def float_values(format: Format) -> tuple[float, ...]:
    """The value of each bit pattern of a small float. Infinities and NaNs read as the largest value."""
    magnitudes = []
    for code in range(1 << (format.bits - 1)):
        exponent, mantissa = divmod(code, 1 << format.mantissa_bits)
        significand = mantissa / (1 << format.mantissa_bits) + (exponent > 0)
        magnitudes.append(
            min(significand * 2.0 ** (max(exponent - 1, 0) + format.min_exponent), format.highest)
        )
    return (*magnitudes, *(-m for m in magnitudes))


def encode(values: Tensor, format: Format) -> Tensor:
    """The codes of values that the format holds exactly."""
    if format.is_integer or not format.is_scaled:
        return values.to(code_dtype(format))
    magnitudes = values.new_tensor(float_values(format)[: 1 << (format.bits - 1)])
    codes = torch.bucketize(values.abs().contiguous(), magnitudes, out_int32=True).to(torch.uint8)
    return codes | (torch.signbit(values).to(torch.uint8) << (format.bits - 1))


def decode(codes: Tensor, format: Format) -> Tensor:
    """Codes in a float type are their own values."""
    if format.is_integer or codes.is_floating_point():
        return codes.to(arithmetic_dtype(format))
    return torch.tensor(float_values(format), dtype=torch.float32, device=codes.device)[codes.int()]


def arithmetic_dtype(format: Format) -> torch.dtype:
    """A float type that holds every value of the format exactly."""
    return torch.float64 if format.bits > 24 else torch.float32
