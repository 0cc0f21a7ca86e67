"""Convolution, pooling and elementwise steps against PyTorch's."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from fxquant.errors import InputError
from fxquant.kernels.elementwise import Concatenate, Curve, Map
from fxquant.kernels.function import NativeFunction
from fxquant.kernels.image import Convolution, Pool, Window
from fxquant.kernels.layout import C
from fxquant.kernels.linear import Epilogue, internal_rounder
from fxquant.kernels.rounding import Coding
from fxquant.kernels.weights import PackedMatrix
from fxquant.numerics.fitting import fit
from fxquant.numerics.grid import Grid, dequantize, fake_quantize, quantize
from fxquant.numerics.tensor import QuantizedTensor

GRIDS = [Grid.parse("uint8 symmetric=False"), Grid.parse("int8")]


def coded(x, grid, reach=1.0):
    """Codes, their values and their coding."""
    params = fit(torch.tensor([-2.0, 3.0]) * reach, grid)
    codes = quantize(x, grid, params)
    return codes, dequantize(codes, grid, params), Coding.of(grid, params)


def random_cases(seed, count):
    draw = random.Random(seed)

    def pair(low, high):
        return draw.randint(low, high), draw.randint(low, high)

    for case in range(count):
        kernel = pair(1, 4)
        padding = tuple(draw.randint(0, size // 2) for size in kernel)
        x = torch.randn(case % 3, draw.choice([1, 3, 16, 21, 70]), *pair(7, 13))
        yield x, Window(kernel, pair(1, 3), padding, pair(1, 2)), draw.randint(1, 70)


@pytest.mark.parametrize("grid", GRIDS, ids=str)
@pytest.mark.parametrize("weight_grid", ["int8 scope=channel axes=0", "int8 reduce_range=True", "int4"])
def test_convolution(run, grid, weight_grid):
    for x, window, columns in random_cases(weight_grid, 12):
        weight = torch.randn(columns, x.shape[1], *window.kernel) / 8
        weight = QuantizedTensor.from_float(weight, Grid.parse(weight_grid))
        (codes, values, coding), bias = coded(x, grid), torch.randn(columns)
        expected = functional.conv2d(
            values, weight.dequantize(), bias, window.stride, window.padding, window.dilation
        )
        layer = Convolution(PackedMatrix.of(weight), window, coding, Epilogue(bias))
        assert_close(run(layer, codes), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "weight_grid", ["fp8_e4m3", "uint4 scope=group axes=1 group_size=16 symmetric=False"]
)
def test_convolution_of_floats(run, weight_grid):
    for x, window, columns in random_cases(weight_grid, 6):
        x = torch.randn(len(x), 32, *x.shape[2:])
        weight = QuantizedTensor.from_float(
            torch.randn(columns, 32, *window.kernel) / 8, Grid.parse(weight_grid)
        )
        expected = functional.conv2d(
            x, weight.dequantize(), None, window.stride, window.padding, window.dilation
        )
        matrix = PackedMatrix.of(weight)
        assert_close(run(Convolution(matrix, window), x), expected, atol=1e-4, rtol=1e-4)
        rounding = Convolution(matrix, window, rounder=internal_rounder(matrix))
        assert (run(rounding, x) - expected).norm() <= 0.01 * expected.norm()


@pytest.mark.parametrize("grid", GRIDS, ids=str)
@pytest.mark.parametrize("size", [1, 3])
def test_every_integer_epilogue(run, grid, size):
    weight = torch.randn(40, 8, size, size) / (3 * size)
    weight, bias = (
        QuantizedTensor.from_float(weight, Grid.parse("int8 scope=channel axes=0")),
        torch.randn(40),
    )
    codes, values, coding = coded(torch.randn(2, 8, 9, 9), grid)
    # A ratio of scales like 1.37 would put sums exactly between two codes, where either is right.
    skip, skip_values, skip_coding = coded(torch.randn(2, 40, 9, 9), grid, 2**0.5)
    window = Window((size, size), padding=(size // 2, size // 2))
    for first, regrid, adds, last in itertools.product([False, True], repeat=4):
        expected = functional.conv2d(values, weight.dequantize(), bias, padding=size // 2)
        expected = expected.clamp(-1, 2) if first else expected
        _, regridded, inner = coded(expected, grid, 0.713)
        expected = (regridded if regrid else expected) + (skip_values if adds else 0)
        clamps = [Curve(C.CURVE_CLAMP, -1, 2) if first else None, Curve(C.CURVE_CLAMP, 0) if last else None]
        after = Epilogue(bias, clamps[0], inner if regrid else None, skip_coding, clamps[1], coding)
        actual = run(
            Convolution(PackedMatrix.of(weight), window, coding, after), codes, skip if adds else None
        )
        difference = (actual.int() - coded(expected.relu() if last else expected, grid)[0]).abs()
        assert difference.max() <= 1 and difference.float().mean() < 1e-3


@pytest.mark.parametrize("grid", [None, *GRIDS], ids=str)
def test_pooling_and_depthwise_convolution(run, grid):
    for x, window, _ in random_cases(str(grid), 10):
        source, values, coding = (x, x, None) if grid is None else coded(x, grid)
        kernel, *geometry, _ = vars(window).values()
        overhanging = Pool(C.POOL_MAX, replace(window, ceil_mode=True), None, coding)
        assert_close(run(overhanging, source), functional.max_pool2d(values, kernel, *geometry, True))
        expected = functional.max_pool2d(values, kernel, *geometry)
        assert_close(run(Pool(C.POOL_MAX, window, None, coding), source), expected)
        assert_close(run(Pool(C.POOL_MEAN, None, None, coding), source), values.mean((2, 3), keepdim=True))
        expected = functional.avg_pool2d(values, kernel, *geometry[:2])
        assert_close(run(Pool(C.POOL_MEAN, Window(kernel, *geometry[:2]), None, coding), source), expected)
        taps, bias = torch.randn(x.shape[1], 1, *kernel), torch.randn(x.shape[1])
        layer = Pool(C.POOL_DEPTHWISE, window, taps[:, 0].permute(1, 2, 0), coding, Epilogue(bias))
        assert_close(run(layer, source), functional.conv2d(values, taps, bias, *geometry, x.shape[1]))


def test_images_that_do_not_fit_are_refused(run):
    weight = QuantizedTensor.from_float(torch.randn(4, 3, 3, 3), Grid.parse("int8"))
    for shape in ((1, 4, 8, 8), (1, 3, 2, 8), (3, 8, 8)):
        codes, _, coding = coded(torch.randn(shape), GRIDS[0])
        with pytest.raises(InputError):
            run(Convolution(PackedMatrix.of(weight), Window((3, 3)), coding), codes)


@pytest.mark.parametrize(
    "left, right",
    [
        ((3, 50), (50,)),
        ((2, 1, 7), (5, 1)),
        ((), (4,)),
        ((0, 3), (3,)),
        ((2, 3, 2, 5, 2, 3), (3, 1, 5, 1, 3)),
    ],
)
def test_broadcasting(run, left, right):
    a, b = torch.randn(left[::-1]).permute(tuple(range(len(left)))[::-1]), torch.randn(right)
    assert_close(run(Map(2, 1, C.COMBINE_MUL, Curve(C.CURVE_SILU)), a, b), functional.silu((a * 2 + 1) * b))
    assert_close(run(Map(combine=C.COMBINE_ADD), b, a), a + b)


def test_curves_over_their_whole_range(run):
    x = torch.cat([torch.linspace(-12, 12, 20001), torch.tensor([-1e4, -100, 100, 1e4, float("nan")])])
    references = {
        C.CURVE_GELU: functional.gelu,
        C.CURVE_SILU: functional.silu,
        C.CURVE_SIGMOID: torch.sigmoid,
    }
    for kind, reference in references.items():
        assert_close(
            run(Map(curve=Curve(kind)), x),
            reference(x.double()).float(),
            atol=1e-6,
            rtol=1e-6,
            equal_nan=True,
        )


@pytest.mark.parametrize("grid", [*map(str, GRIDS), "int4", "fp8_e4m3", "fp8_e5m2"])
def test_codes_equal_the_numerics(run, grid):
    grid = Grid.parse(grid)
    x = torch.randn(2, 3, 30, 31) * torch.logspace(-6, 1, 31)
    params = fit(x / 2, grid)
    codes = run(Map(output_coding=Coding.of(grid, params), channels_last=True), x)
    assert torch.equal(codes, quantize(x, grid, params))
    assert_close(run(Map(left_coding=Coding.of(grid, params)), codes), fake_quantize(x, grid, params))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_conversions_equal_torch(library, run, dtype):
    def narrow(builder, x):
        Map().write(builder, output := builder.empty(x.shape, dtype), x)
        return [output]

    x = torch.randn(50, 41) * torch.logspace(-9, 5, 41)
    assert torch.equal(NativeFunction(library, narrow)(x)[0], x.to(dtype))
    assert torch.equal(run(Map(), x.to(dtype)), x.to(dtype).float())


def test_concatenation(run):
    parts = [torch.randn(2, size, 5) for size in (3, 0, 18)]
    assert torch.equal(run(Concatenate(-2), *parts), torch.cat(parts, 1))
