"""Our operators, under `torch.ops.fxquant`. Those that round take their grid in the short form of `Grid.parse`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxquant.numerics import cache_rows, formats, packing, recurrences
from fxquant.numerics import grid as grids
from fxquant.numerics.fitting import fake_quantize_dynamic
from fxquant.numerics.grid import Grid, QParams
from fxquant.numerics.hadamard import hadamard_transform
from fxquant.numerics.kronecker import kronecker_transform

aten = torch.ops.aten
_LIBRARY = torch.library.Library("fxquant", "FRAGMENT")
_PARAMS = ", ".join(f"Tensor? {name}=None" for name in QParams._fields)
Results = Tensor | tuple[Tensor, ...]

# The Python function behind each operator. Unlike the operators, autograd can see through these.
REFERENCE: dict[object, Callable[..., Results]] = {}


def _operator(
    name: str,
    arguments: str,
    run: Callable[..., Results],
    fake: Callable[..., Results],
    results: str = "Tensor",
) -> Any:
    _LIBRARY.define(f"{name}({arguments}) -> {results}")
    _LIBRARY.impl(name, lambda *args: _fresh(run(*args), args[0]), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fxquant::{name}", fake, lib=_LIBRARY)
    overload = getattr(torch.ops.fxquant, name).default
    REFERENCE[overload] = run
    return overload


def _fresh(result: Results, source: Tensor) -> Results:
    """An operator's result must be contiguous, as its fake says, and no alias of its input."""
    if isinstance(result, tuple):
        return tuple(part.contiguous() for part in result)
    return result.clone(memory_format=torch.contiguous_format) if result is source else result.contiguous()


def _same_type(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _dequantize_weight(
    packed: Tensor, grid: str, shape: Sequence[int], dtype: torch.dtype, *params: Tensor | None
) -> Tensor:
    parsed = Grid.parse(grid)
    return grids.dequantize(packing.unpack(packed, parsed.format, shape), parsed, QParams(*params), dtype)


def _expert_linear(x: Tensor, weight: Tensor, ends: Tensor | None = None) -> Tensor:
    if ends is None:
        return x @ weight.mT
    *runs, unrouted = x.tensor_split(ends.tolist())
    outputs = [run @ matrix.T for run, matrix in zip(runs, weight, strict=True)]
    return torch.cat([*outputs, unrouted.new_zeros(len(unrouted), weight.shape[1])])


def _expert_linear_type(x: Tensor, weight: Tensor, ends: Tensor | None = None) -> Tensor:
    return x @ weight.mT if ends is None else x.new_empty(x.shape[0], weight.shape[1])


def _kronecker_type(x: Tensor, left: Tensor, right: Tensor) -> Tensor:
    is_square = all(factor.dim() == 2 and factor.shape[0] == factor.shape[1] for factor in (left, right))
    if not is_square or x.shape[-1] != left.shape[0] * right.shape[0]:
        raise RuntimeError(
            f"Factors of {tuple(left.shape)} and {tuple(right.shape)} do not suit rows of {x.shape[-1]}."
        )
    return _same_type(x)


def _recurrence_type(query: Tensor, key: Tensor, value: Tensor, *others: Tensor) -> Results:
    return _same_type(value), _same_type(others[-1])


def _for_each_token(gates: Tensor, hidden: Tensor) -> Tensor:
    return hidden.new_empty(gates.shape[0], *hidden.shape)


# Static quantization of an activation: unpacked codes in the shape of `x`, and back.
quantize = _operator(
    "quantize",
    f"Tensor x, str grid, {_PARAMS}",
    lambda x, grid, *params: grids.quantize(x, Grid.parse(grid), QParams(*params)),
    lambda x, grid, *_: x.new_empty(x.shape, dtype=formats.code_dtype(Grid.parse(grid).format)),
)
dequantize = _operator(
    "dequantize",
    f"Tensor codes, str grid, ScalarType dtype, {_PARAMS}",
    lambda codes, grid, dtype, *params: grids.dequantize(codes, Grid.parse(grid), QParams(*params), dtype),
    lambda codes, grid, dtype, *_: codes.new_empty(codes.shape, dtype=dtype),
)
# Dynamic quantization and dequantization in one. Only NVFP4 has a calibrated part, `outer_scale`.
fake_quantize = _operator(
    "fake_quantize",
    "Tensor x, str grid, Tensor? outer_scale=None",
    lambda x, grid, outer_scale=None: fake_quantize_dynamic(x, Grid.parse(grid), outer_scale),
    _same_type,
)
# A packed constant, as `numerics.packing` lays it out.
dequantize_weight = _operator(
    "dequantize_weight",
    f"Tensor packed, str grid, int[] shape, ScalarType dtype, {_PARAMS}",
    _dequantize_weight,
    lambda packed, grid, shape, dtype, *_: packed.new_empty(shape, dtype=dtype),
)
# A dynamically quantized KV cache, as `numerics.cache_rows` lays it out. A static one is plain
# `dequantize(cat([past, quantize(new)]))`.
cache_encode = _operator(
    "cache_encode",
    "Tensor x, str grid",
    lambda x, grid: cache_rows.encode_rows(x, Grid.parse(grid)),
    lambda x, grid: x.new_empty(
        (*x.shape[:-1], x.shape[-1] + cache_rows.trailer_bytes(Grid.parse(grid), x.shape[-1])),
        dtype=torch.uint8,
    ),
)
cache_decode = _operator(
    "cache_decode",
    "Tensor rows, str grid, int width, ScalarType dtype",
    lambda rows, grid, width, dtype: cache_rows.decode_rows(rows, Grid.parse(grid), width, dtype),
    lambda rows, grid, width, dtype: rows.new_empty((*rows.shape[:-1], width), dtype=dtype),
)
# Each run of `block` values along the last axis, times `numerics.hadamard.hadamard_matrix(block)`.
hadamard = _operator("hadamard", "Tensor x, int block", hadamard_transform, _same_type)
# Each vector along the last axis, laid out as a matrix X, becomes left @ X @ right.
kronecker = _operator(
    "kronecker", "Tensor x, Tensor left, Tensor right", kronecker_transform, _kronecker_type
)
# `weight` is [experts, out, in]. With `ends`, the rows of `x` are sorted by expert and expert e has those
# up to ends[e]; without, this is `x @ weight.mT`.
expert_linear = _operator(
    "expert_linear", "Tensor x, Tensor weight, Tensor? ends=None", _expert_linear, _expert_linear_type
)
# The identity. It marks [experts, out, in] weights that the model gathers from, as a weight-only layer.
expert_weights = _operator("expert_weights", "Tensor weight", lambda weight: weight, _same_type)
# Recurrences, as `numerics.recurrences` defines them.
delta_rule = _operator(
    "delta_rule",
    "Tensor query, Tensor key, Tensor value, Tensor log_decay, Tensor beta, Tensor state",
    recurrences.delta_rule,
    _recurrence_type,
    "(Tensor, Tensor)",
)
selective_scan = _operator(
    "selective_scan",
    "Tensor query, Tensor key, Tensor value, Tensor log_decay, Tensor state",
    recurrences.selective_scan,
    _recurrence_type,
    "(Tensor, Tensor)",
)
lstm = _operator(
    "lstm",
    "Tensor gates, Tensor weight, Tensor hidden, Tensor cell, Tensor? projection=None",
    recurrences.lstm,
    lambda gates, weight, hidden, cell, *_: (_for_each_token(gates, hidden), _same_type(cell)),
    "(Tensor, Tensor)",
)
gru = _operator(
    "gru",
    "Tensor gates, Tensor weight, Tensor hidden, Tensor? bias=None, bool resets_first=False",
    recurrences.gru,
    lambda gates, weight, hidden, *_: _for_each_token(gates, hidden),
)
# The identity. It marks an [out, in] matrix that a recurrence multiplies its own state by, as a weight-only layer.
recurrent_weight = _operator("recurrent_weight", "Tensor weight", lambda weight: weight, _same_type)
