"""Attention and the KV cache against PyTorch's scaled_dot_product_attention."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from fxquant.errors import InputError
from fxquant.kernels.attention import Attention
from fxquant.kernels.cache import CacheLayout, Entry, KVCache
from fxquant.kernels.function import NativeFunction
from fxquant.kernels.rounding import Coding, Rounder
from fxquant.numerics.cache_rows import decode_rows, encode_rows
from fxquant.numerics.fitting import fit
from fxquant.numerics.grid import Grid, dequantize, quantize

TOLERANCE = {"atol": 2e-5, "rtol": 2e-5}


def reference(query, key, value, mask=None, **options):
    return functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True, **options)


def rope(x, cos, sin):
    turned, rest = x.split([cos.shape[-1], x.shape[-1] - cos.shape[-1]], -1)
    low, high = turned.chunk(2, -1)
    return torch.cat([turned * cos + torch.cat([-high, low], -1) * sin, rest], -1)


def heads(batch, count, tokens, width):
    return torch.randn(batch, tokens, count, width).transpose(1, 2)


@pytest.mark.parametrize(
    "batch, query_heads, kv_heads, queries, keys, width",
    [
        (2, 4, 2, 37, 150, 12),
        (1, 9, 3, 1, 333, 64),
        (3, 2, 2, 3, 5, 80),
        (1, 7, 1, 2, 70, 16),
        (0, 2, 1, 3, 3, 8),
    ],
)
def test_every_kind_of_mask(run, batch, query_heads, kv_heads, queries, keys, width):
    query = heads(batch, query_heads, queries, width)
    key, value = heads(batch, kv_heads, keys, width), heads(batch, kv_heads, keys, width)
    distance = torch.arange(queries)[:, None] + keys - queries - torch.arange(keys)
    holes = torch.rand(batch, query_heads, queries, keys) > 0.4
    holes[:, 0, 0] = False
    masks = [
        None,
        (distance >= 0) & (distance < 70),
        holes,
        torch.randn(batch, 1, 1, keys),
        holes.float().log(),
    ]
    for mask in masks:
        assert_close(
            run(Attention(0.2), query, key, value, mask),
            reference(query, key, value, mask, scale=0.2),
            **TOLERANCE,
        )
    assert_close(
        run(Attention(causal=True), query, key, value),
        reference(query, key, value, is_causal=True),
        **TOLERANCE,
    )


@pytest.mark.parametrize("tokens, width, rotary", [(1, 32, 32), (40, 64, 64), (5, 20, 6)])
def test_rope(run, tokens, width, rotary):
    query, key, value = heads(2, 4, tokens, width), heads(2, 2, tokens, width), heads(2, 2, tokens, width)
    cos, sin = torch.randn(2, 1, 1, tokens, rotary)
    expected = reference(rope(query, cos, sin), rope(key, cos, sin), value)
    assert_close(run(Attention(), query, key, value, None, cos, sin), expected, **TOLERANCE)


@pytest.mark.parametrize("tokens", [1, 30])
def test_softcap(run, tokens):
    query, key, value = heads(1, 2, tokens, 16), heads(1, 2, 70, 16), heads(1, 2, 70, 16)
    expected = (5 * torch.tanh(query @ key.mT / 5)).softmax(-1) @ value
    assert_close(run(Attention(1.0, softcap=5), query, key, value), expected, **TOLERANCE)


def cache_format(name, width):
    """An entry, and the numerics' way to encode and decode its rows."""
    if isinstance(name, torch.dtype):
        return Entry(3, width, name), lambda x: x.to(name), lambda rows: rows.float()
    grid = Grid.parse(name)
    if grid.scope == "token":
        entry = Entry(3, width, torch.uint8, Rounder.dynamic(grid, 4, width))
        return (
            entry,
            lambda x: encode_rows(x, grid),
            lambda rows: decode_rows(rows, grid, width, torch.float32),
        )
    params = fit(torch.tensor([-2.0, 3.0]), grid)
    coding = Coding.of(grid, params)
    entry = Entry(3, width, coding.dtype, Rounder.static(coding, width))
    return entry, lambda x: quantize(x, grid, params), lambda rows: dequantize(rows, grid, params)


def cached_attention(library):
    def describe(builder, query, key, value, mask, cache):
        return [Attention(entries=(0, 1)).plan(builder, query, key, value, mask, cache=cache)]

    return NativeFunction(library, describe, growing_masks=[3])


@pytest.mark.parametrize("width", [10, 32])
@pytest.mark.parametrize(
    "name",
    [
        *(torch.float32, torch.float16, torch.bfloat16),
        *("int8", "fp8_e4m3", "int8 scope=token axes=-1", "uint8 scope=token axes=-1 symmetric=False"),
        "fp8_e4m3 scope=token axes=-1",
    ],
    ids=str,
)
def test_a_growing_cache(library, name, width):
    entry, encode, decode = cache_format(name, width)
    layout, attend = CacheLayout((entry, entry)), cached_attention(library)
    past = expected = [encode(heads(1, 3, 0, width))] * 2
    for fresh in (5, 1, 1, 230, 1, 2, 1):
        query, *new = heads(1, 6, fresh, width), heads(1, 3, fresh, width), heads(1, 3, fresh, width)
        expected = [torch.cat([old, encode(x)], 2) for old, x in zip(expected, new, strict=True)]
        total = expected[0].shape[2]
        mask = torch.ones(1, 1, fresh, total, dtype=torch.bool).tril(total - fresh)
        cache = KVCache.resume(layout, past, total - fresh, fresh)
        (actual,) = attend(query, *new, mask, cache)
        cache.close()
        past = cache.tensors()
        assert all(map(torch.equal, past, expected))
        assert_close(actual, reference(query, *map(decode, expected), mask), **TOLERANCE)


def test_a_cache_grows_in_place_but_never_under_another_branch(library):
    layout, attend = CacheLayout((Entry(1, 16, torch.float32),) * 2), cached_attention(library)

    def extend(past):
        cache, x = KVCache.resume(layout, past, past[0].shape[2], 1), heads(1, 1, 1, 16)
        attend(x, x, x, torch.ones(1, 1, 1, 1, dtype=torch.bool), cache)
        cache.close()
        return cache.tensors()

    trunk = extend([heads(1, 1, 4, 16)] * 2)
    first = extend(trunk)
    kept = first[0].clone()
    second = extend(trunk)
    assert first[0].data_ptr() == trunk[0].data_ptr() != second[0].data_ptr()
    assert torch.equal(first[0], kept) and torch.equal(second[0][:, :, :5], trunk[0])


def test_misfits_are_refused(library, run):
    x = heads(1, 2, 3, 16)
    for inputs in ((x, heads(1, 3, 3, 16), x), (x, x, heads(1, 2, 4, 16)), (x, x, x, torch.ones(3, 4))):
        with pytest.raises(InputError):
            run(Attention(), *inputs)
    layout, mask = CacheLayout((Entry(2, 16, torch.float32),) * 2), torch.ones(1, 1, 3, 6, dtype=torch.bool)
    with pytest.raises(InputError, match="cache holds"):
        KVCache.resume(layout, [x, heads(1, 2, 2, 16)], 3, 3)
    with pytest.raises(InputError, match="6 keys"):
        cached_attention(library)(x, x, x, mask[..., :5], KVCache.resume(layout, [x, x], 3, 3))
    with pytest.raises(InputError, match="do not fit a cache"):
        cached_attention(library)(x, x, x, mask[..., :4], KVCache.resume(layout, [x, x], 3, 1))
