"""PackedMatrix products against float64 arithmetic on the numerics' own values."""

import random
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from fxquant.errors import InputError
from fxquant.kernels.elementwise import Curve
from fxquant.kernels.layout import C
from fxquant.kernels.linear import (
    Epilogue,
    FloatLinear,
    Gather,
    Linear,
    Lookup,
    Normalize,
    integer_block,
    internal_rounder,
)
from fxquant.kernels.rounding import Coding, Rounder
from fxquant.kernels.weights import PackedMatrix, UnsupportedError, choose_storage
from fxquant.numerics.fitting import fake_quantize_dynamic, fit
from fxquant.numerics.grid import Grid, QParams, dequantize, fake_quantize, quantize
from fxquant.numerics.hadamard import hadamard_transform
from fxquant.numerics.tensor import QuantizedTensor

WEIGHT_GRIDS = [
    "uint2 scope=group axes=1 group_size=16 symmetric=False scale_type=float16",
    "int2 scope=channel axes=0",
    "uint3 scope=group axes=1 group_size=32 symmetric=False scale_type=float16",
    "int3 scope=group axes=1 group_size=48",
    "uint4 scope=group axes=1 group_size=64 symmetric=False scale_type=float16",
    "uint4 scope=group axes=1 group_size=32 scale_type=float16 signed_scale=True",
    "uint4 scope=group axes=1 group_size=32 symmetric=False scale_type=float16 float_offset=True",
    "uint4 scope=group axes=1 group_size=32 symmetric=False scale_type=uint6 float_offset=True "
    "outer_group_size=256",
    "int4 scope=group axes=1 group_size=256",
    "int6 scope=group axes=1 group_size=16 scale_type=int8 signed_scale=True outer_group_size=256",
    "int8 scope=group axes=1 group_size=32 scale_type=float16",
    "int8 scope=channel axes=0",
    "int8 scope=channel axes=0 reduce_range=True",
    "uint8 symmetric=False",
    "int8 scope=channel axes=0 symmetric=False",
    "fp4 scope=group axes=1 group_size=32 scale_type=pof2 scale_rule=even",
    "fp4 scope=group axes=1 group_size=16 scale_type=fp8_e4m3",
    "fp6_e2m3 scope=group axes=1 group_size=32 scale_type=pof2",
    "fp6_e3m2 scope=group axes=1 group_size=32 scale_type=pof2",
    "fp8_e4m3 scope=channel axes=0",
    "fp8_e5m2",
    "iq4 scope=group axes=1 group_size=32 scale_type=float16 signed_scale=True",
    "uint2 scope=group axes=1 group_size=16 symmetric=False scale_type=uint6 float_offset=True outer_group_size=256",
    "int3 scope=group axes=1 group_size=16 scale_type=int8 signed_scale=True outer_group_size=48",
    "uint5 scope=group axes=1 group_size=32 scale_type=float16 signed_scale=True",
    "uint5 scope=group axes=1 group_size=16 symmetric=False",
    "int6 scope=channel axes=0",
]
ACTIVATION_GRIDS = [
    "int8 scope=token axes=-1",
    "uint8 scope=token axes=-1",
    "uint8 scope=token axes=-1 symmetric=False",
    "int8 scope=token axes=-1 symmetric=False scale_type=float16",
    "int8 scope=token axes=-1 scale_type=bfloat16 reduce_range=True",
    "int4 scope=group axes=-1 group_size=32",
    "uint4 scope=group axes=-1 group_size=24 symmetric=False",
    "int8 scope=group axes=-1 group_size=32 scale_type=pof2 scale_rule=floor",
    "int8 scope=token axes=-1 scale_type=pof2",
    "fp4 scope=group axes=-1 group_size=32 scale_type=pof2 scale_rule=even",
    "fp6_e2m3 scope=group axes=-1 group_size=32 scale_type=pof2 scale_rule=ceil",
    "fp6_e3m2 scope=group axes=-1 group_size=32 scale_type=pof2 scale_rule=floor",
    "fp8_e4m3 scope=token axes=-1",
]


def random_weight(grid, columns, depth):
    return QuantizedTensor.from_float(torch.randn(columns, depth) + 0.3, Grid.parse(grid))


def random_shapes(seed, count=5):
    draw = random.Random(seed)
    sizes = [(1, 64, 256), (0, 5, 32), (70, 33, 320), (3, 300, 64), (19, 40, 288)]
    return sizes + [(draw.randint(1, 21), draw.randint(1, 99), draw.randint(1, 400)) for _ in range(count)]


def assert_close(actual, expected, tolerance=2e-5):
    assert actual.shape == expected.shape
    if expected.numel():
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max().clamp(min=1)


def product(x, weight):
    return x.double() @ weight.dequantize().double().T


@pytest.mark.parametrize("grid", WEIGHT_GRIDS)
def test_every_weight_format_on_odd_shapes(run, library, grid):
    for rows, columns, depth in random_shapes(grid):
        weight = random_weight(grid, columns, depth)
        matrix, x = PackedMatrix.of(weight), torch.randn(depth, rows).T
        assert_close(run(Linear(matrix), x), product(x, weight))
        rounder = internal_rounder(matrix)
        assert bool(integer_block(matrix, rounder)) == (not grid.startswith(("fp8", "fp6_e3m2")))
        rounded, exact = product(fake_quantize_dynamic(x, rounder.grid), weight), product(x, weight)
        assert_close(run(Linear(matrix, rounder=replace(rounder, is_optional=False)), x), rounded)
        either = run(Linear(matrix, rounder=rounder), x)
        assert_close(either, rounded.where((either - rounded).abs() < (either - exact).abs(), exact))
        codes = QuantizedTensor.from_codes(matrix.codes(library, 0), weight.grid, weight.params)
        assert torch.equal(codes.dequantize(), weight.dequantize())
        indices = torch.randint(columns, (2, rows))
        assert_close(run(Lookup(matrix), indices), weight.dequantize()[indices], 1e-6)


@pytest.mark.parametrize("grid", WEIGHT_GRIDS)
def test_a_row_gives_the_same_bits_alone_and_among_others(run, grid):
    matrix, x = PackedMatrix.of(random_weight(grid, 150, 320)), torch.randn(37, 320)
    layer = Linear(matrix, rounder=internal_rounder(matrix))
    together = run(layer, x)
    for rows in (1, 2, 3, 7, 9, 16):
        tolerance = 0 if integer_block(matrix) else 1e-5  # floats are added in another order
        assert_close(run(layer, x[:rows]), together[:rows], tolerance)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_codes_keep_their_width_and_two_level_scales_take_a_byte(run, bits):
    grid = f"int{bits} scope=group axes=1 group_size=16 scale_type=int8 outer_group_size=256"
    matrix = PackedMatrix.of(random_weight(grid, 64, 512))
    run(Linear(matrix), torch.randn(1, 512))
    assert matrix.data.size * 8 == 64 * 512 * (bits + 8 / 16 + 16 / 256)


@pytest.mark.parametrize("bits", [4, 5, 6])
def test_the_largest_products_of_small_codes_do_not_overflow(run, bits):
    grid, depth = Grid.parse(f"uint{bits} scope=channel axes=0 symmetric=False"), 256
    params = QParams(torch.ones(80, 1), torch.zeros(80, 1, dtype=torch.uint8))
    weight = QuantizedTensor.from_codes(torch.full((80, depth), 2**bits - 1, dtype=torch.uint8), grid, params)
    layer = Linear(PackedMatrix.of(weight), input_coding=Coding(Grid.parse("int8"), 1.0, 0.0))
    for rows in (1, 5, 20):
        sums = run(layer, torch.full((rows, depth), -128, dtype=torch.int8))
        assert sums.unique().tolist() == [-128 * depth * (2**bits - 1)]


def test_a_float_layer(run):
    for rows, columns, depth in random_shapes("float"):
        weight, bias, x = torch.randn(columns, depth), torch.randn(columns), torch.randn(rows, depth)
        assert_close(run(FloatLinear(weight, Epilogue(bias)), x), functional.linear(x, weight, bias))


@pytest.mark.parametrize("grid", ACTIVATION_GRIDS)
@pytest.mark.parametrize("weight_grid", [WEIGHT_GRIDS[4], WEIGHT_GRIDS[11], WEIGHT_GRIDS[19]])
def test_dynamic_activations_round_as_the_numerics_do(run, grid, weight_grid):
    for rows, columns, depth in random_shapes(grid, 2):
        weight, x = random_weight(weight_grid, columns, depth), torch.randn(rows, depth) * torch.rand(rows, 1)
        x[:1, : depth // 2] = 0
        layer = Linear(PackedMatrix.of(weight), rounder=Rounder.dynamic(Grid.parse(grid), 2, depth))
        assert_close(run(layer, x), product(fake_quantize_dynamic(x, Grid.parse(grid)), weight))


@pytest.mark.parametrize("grid", ["int8", "uint8 symmetric=False", "uint4 symmetric=False", "fp8_e4m3"])
def test_static_activations_as_floats_and_as_codes(run, grid):
    grid = Grid.parse(grid)
    for rows, columns, depth in random_shapes(str(grid), 2):
        weight, x = random_weight(WEIGHT_GRIDS[4], columns, depth), torch.randn(rows, depth)
        params = fit(torch.tensor([-1.0, 2.0]), grid)
        coding, expected = Coding.of(grid, params), product(fake_quantize(x, grid, params), weight)
        assert_close(run(Linear(PackedMatrix.of(weight), rounder=Rounder.static(coding, depth)), x), expected)
        if grid.format.is_integer:
            assert_close(
                run(Linear(PackedMatrix.of(weight), input_coding=coding), quantize(x, grid, params)), expected
            )


@pytest.mark.parametrize(
    "grid", ["int8", "int8 reduce_range=True", "uint8", "uint4", "int4", "uint3", "uint2"]
)
@pytest.mark.parametrize("rows", [1, 13, 27])
def test_extreme_codes_sum_exactly(run, grid, rows):
    """255 * 127 twice is more than the int16 that AVX2's byte product saturates at."""
    grid, one = Grid.parse(grid), QParams(torch.tensor(1.0))
    codes = torch.tensor([[grid.highest], [grid.lowest]]).expand(2, 128)
    weight = QuantizedTensor.from_codes(codes.to(torch.int8 if grid.lowest else torch.uint8), grid, one)
    for element, dtype in (("uint8", torch.uint8), ("int8", torch.int8)):
        layer = Linear(PackedMatrix.of(weight), input_coding=Coding(Grid.parse(element), 1.0, 0.0))
        for extreme in (torch.iinfo(dtype).min, torch.iinfo(dtype).max):
            x = torch.full((rows, 128), extreme, dtype=dtype)
            assert torch.equal(run(layer, x).long(), x.long() @ codes.long().T)


@pytest.mark.parametrize("weight_grid", ["scope=channel axes=0", "scope=group axes=1 group_size=80"])
@pytest.mark.parametrize("depth", [64, 79, 200, 1040])
def test_many_rows_of_8_bit_codes_sum_exactly(run, weight_grid, depth):
    """From 24 rows on, AVX2 multiplies sums of weights and inputs, and takes the surplus off."""
    grid = Grid.parse(f"int8 {weight_grid}")
    codes = torch.randint(grid.lowest, grid.highest + 1, (21, depth), dtype=torch.int8)
    ones = QParams(torch.ones_like(fit(codes.float(), grid).scale))
    layer = Linear(
        PackedMatrix.of(QuantizedTensor.from_codes(codes, grid, ones)),
        input_coding=Coding(Grid.parse("int8"), 1.0, 0.0),
    )
    for rows in (23, 24, 39, 301):
        x = torch.randint(-128, 128, (rows, depth), dtype=torch.int8)
        assert torch.equal(run(layer, x).long(), x.long() @ codes.long().T)


@pytest.mark.parametrize("grid", ["int8", "int8 reduce_range=True", "uint8", "uint8 symmetric=False"])
@pytest.mark.parametrize("element, zero", [("int8", 0), ("uint8", 0), ("uint8", 114), ("uint8", 255)])
def test_inputs_near_their_zero_point_sum_exactly(run, grid, element, zero):
    """AVX2 adds these up in 16 bits. Extreme weights overflow that wherever an outlier is missed."""
    grid, coding = Grid.parse(grid), Coding(Grid.parse(element), 1.0, float(zero))
    dtype = torch.int8 if grid.lowest else torch.uint8
    for depth, size in [(64, 1.5), (147, 5), (400, 12), (272, 24), (1030, 3), (96, 45)]:
        codes = torch.randint(grid.lowest, grid.highest + 1, (70, depth))
        codes[:3], codes[3:6] = grid.lowest, grid.highest
        params = QParams(torch.tensor(1.0), None if grid.symmetric else torch.tensor(7, dtype=dtype))
        weight = QuantizedTensor.from_codes(codes.to(dtype), grid, params)
        layer = Linear(PackedMatrix.of(weight), input_coding=coding)
        x = torch.randn(43, depth) * size
        x[::2].abs_()
        x += (torch.rand(x.shape) < 0.004) * torch.randint(-255, 256, x.shape)
        x[1:9] = 0
        for row, value in enumerate([32, -32, 64, -64, 65, -65, 128, -128], 1):  # just past the limits
            x[row, : 16 if abs(value) != 65 else 2] = value
        x = (x.round() + zero).clamp(coding.grid.lowest, coding.grid.highest).to(coding.dtype)
        together = run(layer, x)
        assert torch.equal(together, torch.cat([run(layer, rows) for rows in x.split(4)]))
        assert (
            together - product(x.double() - zero, weight)
        ).abs().max() <= 2  # an offset is added as a float


@pytest.mark.parametrize("grid", ACTIVATION_GRIDS[:3])
@pytest.mark.parametrize("weight_grid", WEIGHT_GRIDS[11:15])
def test_rows_with_outliers_give_the_same_bits_alone_and_among_others(run, grid, weight_grid):
    weight, x = random_weight(weight_grid, 80, 300), torch.randn(37, 300)
    x[:, 17] = 25 * torch.randn(37).sign()
    layer = Linear(PackedMatrix.of(weight), rounder=Rounder.dynamic(Grid.parse(grid), 2, 300))
    together = run(layer, x)
    assert_close(together, product(fake_quantize_dynamic(x, Grid.parse(grid)), weight))
    assert torch.equal(together, torch.cat([run(layer, rows) for rows in x.split(5)]))


@pytest.mark.parametrize("rows", [2, 25])
def test_rows_too_long_for_one_integer_sum(run, rows):
    weight = QuantizedTensor.from_float(torch.ones(3, 140_000), Grid.parse("int8"))
    layer = Linear(
        PackedMatrix.of(weight), rounder=Rounder.dynamic(Grid.parse(ACTIVATION_GRIDS[0]), 2, 140_000)
    )
    assert_close(run(layer, torch.ones(rows, 140_000)), torch.full((rows, 3), 140_000.0))


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_non_finite_row_stays_non_finite_and_alone(run, bad):
    matrix, x = PackedMatrix.of(random_weight(WEIGHT_GRIDS[4], 8, 128)), torch.randn(3, 128)
    x[1, 77] = bad
    finite = run(Linear(matrix, rounder=internal_rounder(matrix)), x).isfinite()
    assert finite[[0, 2]].all() and not finite[1].any()


CURVES = {
    Curve(C.CURVE_CLAMP, 0): functional.relu,
    Curve(C.CURVE_SILU): functional.silu,
    Curve(C.CURVE_GELU): functional.gelu,
    Curve(C.CURVE_GELU_TANH): lambda x: functional.gelu(x, approximate="tanh"),
    Curve(C.CURVE_SIGMOID): torch.sigmoid,
}


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("columns", [5, 16, 41, 64])
def test_gate_bias_and_residual(run, curve, columns):
    gate, up = (random_weight(WEIGHT_GRIDS[4], columns, 96) for _ in range(2))
    x, bias, residual = torch.randn(2, 19, 96), torch.randn(2 * columns), torch.randn(2, 19, columns)
    grid = Grid.parse(ACTIVATION_GRIDS[2])
    rounder, rounded = Rounder.dynamic(grid, 3, 96), fake_quantize_dynamic(x, grid)
    opened = CURVES[curve](product(rounded, gate) + bias[:columns])
    plain = Linear(PackedMatrix.of(gate), rounder=rounder, after=Epilogue(bias[:columns], curve))
    assert_close(run(plain, x, residual), opened + residual)
    both = PackedMatrix([gate, up], choose_storage(gate), gated=True)
    expected = opened * (product(rounded, up) + bias[columns:]) + residual
    assert_close(run(Linear(both, rounder=rounder, after=Epilogue(bias, curve)), x, residual), expected)


def test_stacked_weights_and_coded_output(run):
    parts = [random_weight(WEIGHT_GRIDS[11], columns, 70) for columns in (20, 7, 40)]
    x, grid = torch.randn(9, 70), Grid.parse("uint8 symmetric=False")
    expected = torch.cat([product(x, part) for part in parts], dim=1).float()
    params = fit(expected / 2, grid)
    layer = Linear(
        PackedMatrix(parts, choose_storage(parts[0])), after=Epilogue(output_coding=Coding.of(grid, params))
    )
    assert_close(dequantize(run(layer, x), grid, params), fake_quantize(expected, grid, params))


@pytest.mark.parametrize(
    "width, block", [(37, 0), (96, 2), (96, 8), (96, 16), (96, 32), (192, 64), (256, 256)]
)
def test_norms_gains_and_hadamard(run, width, block):
    x, (norm_weight, bias, late) = torch.randn(11, width) + 2, torch.randn(3, width)
    weight = random_weight(WEIGHT_GRIDS[11], 10, width)
    for norm, reference in ((C.NORM_RMS, functional.rms_norm), (C.NORM_LAYER, functional.layer_norm)):
        before = Normalize(norm, 1e-3, norm_weight, bias, block, late)
        expected = hadamard_transform(reference(x, [width], eps=1e-3) * norm_weight + bias, block or 1) * late
        assert_close(run(before, x), expected)
        assert_close(run(Linear(PackedMatrix.of(weight), before), x), product(expected, weight))
    assert_close(run(Normalize(hadamard=block), x), hadamard_transform(x, block or 1))


@pytest.mark.parametrize("rows, columns", [(18, 32), (1, 7), (10, 5), (3, 100), (256, 2), (2, 128)])
def test_a_kronecker_product_comes_last(run, rows, columns):
    width, left, right = rows * columns, torch.randn(rows, rows), torch.randn(columns, columns)
    x, gain, whole = torch.randn(5, width), torch.randn(width), torch.kron(left.T.contiguous(), right)
    weight = random_weight(WEIGHT_GRIDS[11], 10, width)
    assert_close(run(Normalize(late_weight=gain, factors=(left, right)), x), (x * gain) @ whole)
    assert_close(
        run(Linear(PackedMatrix.of(weight), Normalize(factors=(left, right))), x), product(x @ whole, weight)
    )
    with pytest.raises(InputError, match="do not suit"):
        run(Normalize(factors=(left, right)), x[:, 1:])


def test_gathering_rows(run):
    tables, indices = torch.randn(3, 5, 40)[..., :21], torch.tensor([4, -5, 1, 1])
    assert torch.equal(run(Gather(wrap=True), tables, indices), tables[:, indices])
    with pytest.raises(IndexError):
        run(Gather(), tables[0], indices)


def test_half_precision_inputs(run):
    weight = random_weight(WEIGHT_GRIDS[4], 9, 70)
    for dtype in (torch.float16, torch.bfloat16):
        x = torch.randn(3, 70).to(dtype)
        assert_close(run(Linear(PackedMatrix.of(weight)), x), product(x, weight))


def test_bad_calls_never_reach_native_code(run):
    matrix = PackedMatrix.of(random_weight(WEIGHT_GRIDS[4], 8, 64))
    for x in (torch.randn(2, 63), torch.tensor(1.0), torch.ones(2, 64).long(), torch.ones(2, 64).double()):
        with pytest.raises(InputError):
            run(Linear(matrix), x)
    with pytest.raises(InputError, match="CPU"):
        run(Linear(matrix), torch.empty(2, 64, device="meta"))
    with pytest.raises(InputError, match="bias"):
        run(Linear(matrix, after=Epilogue(torch.ones(7))), torch.randn(2, 64))
    with pytest.raises(InputError, match="int64"):
        run(Lookup(matrix), torch.tensor([1], dtype=torch.int32))
    for index in (-1, 8):
        with pytest.raises(IndexError, match="out of range"):
            run(Lookup(matrix), torch.tensor([0, index]))


@pytest.mark.parametrize(
    "grid, reason",
    [
        ("int16", "int16"),
        ("int8 scope=channel axes=1", "axis 1"),
        ("int4 scope=group axes=1 group_size=8", "16"),
    ],
)
def test_weights_without_a_kernel_say_why(grid, reason):
    with pytest.raises(UnsupportedError, match=reason):
        choose_storage(random_weight(grid, 4, 32))
