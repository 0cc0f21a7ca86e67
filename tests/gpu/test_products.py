"""The GPU's layers against the simulation: on a GPU if there is one, and else in Triton's interpreter."""

import dataclasses
import types
import warnings

import pytest
import torch
import triton_kit
import zoo
from kit import Function, Spec, config, graph_of, plain
from torch import nn
from triton_kit import DEVICE, HALVES, HAS_GPU

import fxquant as fq
from fxquant.backends.gpu import GpuTarget
from fxquant.backends.gpu.rounding import Rounder
from fxquant.backends.gpu.weights import Weights, layout_of
from fxquant.backends.lowering import hardware
from fxquant.config.dtypes import Dtype, RoundType, ScaleRule, ScaleType
from fxquant.config.presets import PRESETS
from fxquant.ir import ops
from fxquant.numerics import formats
from fxquant.numerics.fitting import FakeQuantizer, fit
from fxquant.numerics.grid import Grid, QParams
from fxquant.numerics.tensor import QuantizedTensor

products = pytest.importorskip("fxquant.triton_kernels.products")
activations = pytest.importorskip("fxquant.triton_kernels.activations")
HALF = HALVES[-1]
TOLERANCES = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 6e-3}


def grouped(element, size, **fields):
    return Grid(element, "group", (-1,), size, **fields)


WEIGHT_GRIDS = [
    grouped(Dtype.uint4, 128, symmetric=False, scale_type=ScaleType.float16),
    grouped(Dtype.uint2, 48, symmetric=False),
    grouped(Dtype.int3, 8, scale_type=ScaleType.bfloat16),
    grouped(Dtype.int4, 32, scale_type=ScaleType.float16, signed_scale=True),
    grouped(
        Dtype.uint5, 32, symmetric=False, scale_type=ScaleType.uint6, outer_group_size=256, float_offset=True
    ),
    grouped(Dtype.int6, 16, scale_type=ScaleType.int8, outer_group_size=256, signed_scale=True),
    grouped(Dtype.fp4, 16, scale_type=ScaleType.fp8_e4m3),
    grouped(Dtype.fp6_e2m3, 32, scale_type=ScaleType.pof2),
    grouped(Dtype.fp6_e3m2, 4096),
    Grid(Dtype.int8, "channel", (0,), symmetric=False),
    Grid(Dtype.fp8_e4m3),
    Grid(Dtype.fp8_e5m2, "channel", (0,)),
    Grid(Dtype.int8, "channel", (0,)),
    Grid(Dtype.int4, "channel", (0,), symmetric=False),
    grouped(Dtype.int8, 32, signed_scale=True),
    grouped(Dtype.int4, 64),
    grouped(Dtype.uint3, 192, symmetric=False),
    grouped(Dtype.int2, 128, symmetric=False),
]


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    if not HAS_GPU:  # the CPU has forms of both products
        own = hardware.Products(int4=True, int8=True, fp8=torch.float8_e4m3fn)
        monkeypatch.setattr(hardware, "products_of", lambda device: own)
    with triton_kit.kernels_on():
        yield


def packed(grid, *shape, scale=1.0):
    weight = QuantizedTensor.from_float(torch.randn(*shape, device=DEVICE) * scale, grid)
    return weight, Weights({"w": weight}, layout_of(weight))


def lower(quantized):
    """No kernel may fail its check, and no layer may be simulated."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", fq.FxQuantWarning)
        return GpuTarget().lower(graph_of(quantized))


def kernels_of(lowered):
    return [event.detail.partition(":")[0] for event in lowered.program.events if event.step == "lower"]


@pytest.mark.parametrize("grid", WEIGHT_GRIDS, ids=str)
def test_each_kernel_reads_each_grid(grid):
    weight, held = packed(grid, 21, 512 if grid.outer_group_size else 333)
    values, bias = weight.dequantize(), torch.randn(21, device=DEVICE)
    assert torch.equal(products.decode(held.matrix, torch.float32), values)
    assert torch.equal(held.readers()["w"](), weight.packed)
    tiles = [(products.tile_product, 19, dtype) for dtype in HALVES]
    for product, rows, dtype in [(products.row_product, 2, torch.float32), *tiles]:
        x = torch.randn(rows, weight.shape[1], device=DEVICE).to(dtype)
        expected = x.double() @ values.double().T + bias.to(dtype)
        assert zoo.distance(product(x, held.matrix, bias.to(dtype)), expected) < TOLERANCES[dtype]


@pytest.mark.parametrize("grid", WEIGHT_GRIDS[-6:], ids=str)
def test_the_tiles_read_each_integer_code_exactly(grid):
    weight, held = packed(grid, 16, 192)
    x = torch.eye(192, dtype=HALF, device=DEVICE)
    assert torch.equal(products.tile_product(x, held.matrix), weight.dequantize().T.to(HALF))


@pytest.mark.parametrize("product", ["row_product", "tile_product"])
def test_a_deep_layer_takes_several_steps_and_splits(product):
    weight, held = packed(WEIGHT_GRIDS[0], 16, 4096 + 640)
    x, bias = (
        torch.randn(2, 4096 + 640, device=DEVICE).to(HALF),
        torch.full((16,), 50.0, device=DEVICE).to(HALF),
    )
    expected = x.double() @ weight.dequantize().double().T + 50
    assert zoo.distance(getattr(products, product)(x, held.matrix, bias), expected) < TOLERANCES[HALF]


@pytest.mark.parametrize(("weights", "inputs"), [(1e-7, 1e-12), (1e8, 1e10), (1.0, 1e-25), (1e-3, 1e25)])
def test_extreme_sizes_keep_their_precision(weights, inputs):
    weight, held = packed(grouped(Dtype.uint4, 32, symmetric=False), 8, 128, scale=weights)
    x = torch.randn(1, 128, device=DEVICE) * inputs
    assert (
        zoo.distance(products.row_product(x, held.matrix), x.double() @ weight.dequantize().double().T) < 1e-5
    )


@pytest.mark.parametrize("product", ["row_product", "tile_product"])
@pytest.mark.parametrize(("group", "dtype"), [(32, torch.float32), (64, HALF), (256, HALF)])
def test_experts_take_their_own_rows(product, group, dtype):
    weight, held = packed(grouped(Dtype.uint4, group, symmetric=False), 5, 12, 192)
    x, ends = (
        torch.randn(27, 192, device=DEVICE).to(dtype),
        torch.tensor([0, 19, 19, 20, 24], device=DEVICE),
    )
    actual = getattr(products, product)(x, held.matrix, None, ends)
    assert (
        zoo.distance(actual, ops.expert_linear(x.double(), weight.dequantize().double(), ends))
        < TOLERANCES[dtype]
    )
    assert not actual[24:].any()


ACTIVATION_GRIDS = [
    Grid(Dtype.uint8, symmetric=False),
    Grid(Dtype.fp8_e4m3),
    Grid(Dtype.int8, "token", (-1,)),
    Grid(Dtype.uint8, "token", (-1,), scale_type=ScaleType.bfloat16),
    Grid(Dtype.int4, "token", (-1,), symmetric=False, scale_type=ScaleType.float16, rounding=RoundType.round),
    Grid(Dtype.fp8_e4m3, "token", (-1,)),
    grouped(Dtype.fp4, 16, scale_type=ScaleType.fp8_e4m3),
    grouped(Dtype.int8, 32, scale_type=ScaleType.pof2, scale_rule=ScaleRule.floor),
    *(grouped(Dtype.fp4, 32, scale_type=ScaleType.pof2, scale_rule=rule) for rule in ScaleRule),
]


def rounder_of(grid, x):
    params = fit(x * 0.7, grid)
    is_dynamic = grid.scope != "tensor"
    quantizer = FakeQuantizer(
        grid, QParams(outer_scale=params.outer_scale) if is_dynamic else params, is_dynamic
    )
    return quantizer, Rounder(quantizer, grid.group_size or x.shape[-1])


@pytest.mark.parametrize("grid", ACTIVATION_GRIDS, ids=str)
def test_activations_round_to_the_simulations_very_bits(grid):
    x = torch.randn(23, 96, device=DEVICE) * torch.logspace(-6, 3, 23, device=DEVICE)[:, None]
    x[3], x[4] = 0, x[4].abs()
    quantizer, rounder = rounder_of(grid, x)
    for dtype in (torch.float32, *HALVES):
        assert torch.equal(rounder(x.to(dtype)), quantizer(x.to(dtype)))
    codes, scales, zeros = rounder.encode(x)
    elements = (
        codes.float() - zeros.view(23, -1)[:, :1]
        if grid.format.is_integer
        else formats.decode(codes.view(torch.uint8), grid.format)
    )
    assert torch.equal(elements * scales.repeat_interleave(96 // scales.shape[1], 1), quantizer(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(256, 32), nn.Linear(256, 32, bias=False), nn.Linear(256, 16)

    def forward(self, x):
        return self.gate(x).sigmoid() * self.up(x), self.down(x)


def quantized_block(scheme, dtype):
    x = torch.randn(70, 256).to(dtype)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fq.FxQuantWarning)
        return fq.quantize(Block().to(dtype), scheme, [x]).to(DEVICE), x.to(DEVICE)


NARROW = {"w8a8": "_int_mm", "w8a8-dynamic": "_int_mm", "fp8": "_scaled_mm", "fp8-dynamic": "_scaled_mm"}


# No GPU kernel reads iq4, which the first three are or fall back to. The rest are for NPUs.
WITHOUT_KERNELS = ("gguf-iq4", "gguf-q2", "gguf-q3", "xint8", "a16w8", "bf16")
WITH_KERNELS = [name for name in PRESETS if not name.startswith(WITHOUT_KERNELS)]


@pytest.mark.parametrize("preset", WITH_KERNELS if HAS_GPU else [*NARROW, "w4a16", "w4a4", "nvfp4"])
def test_a_lowered_preset_equals_the_converted_one(preset):
    quantized, x = quantized_block(plain(preset), HALF)
    lowered = lower(quantized)
    assert [name.endswith(NARROW.get(preset, "triton")) for name in kernels_of(lowered)] == [True] * 3
    for rows in (x[:0], x[:1], x[:5], x):
        for actual, expected in zip(lowered(rows), quantized(rows), strict=True):
            assert actual.stride() == expected.stride() and actual.shape == expected.shape
            assert not len(rows) or zoo.distance(actual, expected) < 2 * TOLERANCES[HALF]
    state = lowered.state_dict()
    assert all(torch.equal(state[name], tensor) for name, tensor in graph_of(quantized).state_dict().items())


def test_layers_that_read_one_input_are_one_launch_unless_the_caller_sees_their_strides():
    quantized, x = quantized_block(plain("w4a16"), torch.float32)
    lowered = lower(quantized)
    with triton_kit.launches() as found:
        lowered(x[:1])
    assert [name for _, name, *_ in found] == ["_row_product"] * 2


@pytest.mark.parametrize("preset", ["w4a16", "w8a8-dynamic", "fp8-dynamic"])
def test_nan_stays_in_its_row(preset):
    quantized, x = quantized_block(plain(preset), torch.float32)
    x[1, 7], lowered = torch.nan, lower(quantized)
    for count in (2, 9):
        assert lowered(x[:count])[1].isnan().all(1).tolist() == [row == 1 for row in range(count)]


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_decoder_with_its_embedding_and_experts(name):
    quantized = fq.quantize(zoo.model(name), plain("w4a16", group_size=32)).to(DEVICE)
    assert zoo.error(lower(quantized), quantized, zoo.tokens(1, 5).to(DEVICE)) < 1e-4


def test_a_faulty_kernel_gives_way_to_pytorchs(monkeypatch):
    monkeypatch.setattr(products, "row_product", lambda x, matrix, bias: x[:, : len(matrix.words)])
    quantized, x = quantized_block(plain("w8a16"), torch.float32)
    with pytest.warns(fq.FxQuantWarning, match="does not work"):
        lowered = GpuTarget().lower(graph_of(quantized))
    assert set(kernels_of(lowered)) == {"torch._weight_int8pack_mm"}
    assert zoo.distance(lowered(x[:1])[1], quantized(x[:1])[1]) < 1e-5


def test_a_grid_with_no_kernel_is_reported():
    model = Function(lambda self, x: self.layer(x), layer=nn.Linear(16, 16))
    quantized = fq.quantize(model, config(Spec(Dtype.int16)), [torch.randn(2, 16)]).to(DEVICE)
    with pytest.warns(fq.FxQuantWarning, match="simulated.*no kernel reads int16"):
        GpuTarget().lower(graph_of(quantized))


@pytest.mark.parametrize("preset", ["mxfp4", "nvfp4"])
def test_fp4_operands_are_laid_out_as_torchao_reads_them(monkeypatch, preset):
    """Few devices have the product. It is stood in for, after PyTorch's own check of its arguments."""
    from_blocked = pytest.importorskip("torchao.prototype.mx_formats.utils").from_blocked
    unpack = pytest.importorskip("torchao.prototype.mx_formats.kernels")
    scaled_mm = nn.functional.scaled_mm

    def values(codes, scales):
        elements = unpack.f4_unpacked_to_f32(unpack.unpack_uint4(codes.view(torch.uint8).contiguous()))
        size = 32 if preset == "mxfp4" else 16
        blocks = from_blocked(scales.view(torch.uint8), len(codes), elements.shape[1] // size)
        return elements * blocks.view(scales.dtype).float().repeat_interleave(size, 1)

    def product(*given):
        if preset == "nvfp4":  # for MX, that check takes a byte for one value
            scaled_mm(*(part.to("meta") if isinstance(part, torch.Tensor) else part for part in given))
        return (values(given[0], given[2]) @ values(given[1].T, given[4]).T).bfloat16()

    monkeypatch.setattr(nn.functional, "scaled_mm", product)
    monkeypatch.setattr(hardware, "products_of", lambda device: hardware.Products(mxfp4=True, nvfp4=True))
    quantized, x = quantized_block(plain(preset), torch.bfloat16)
    lowered = lower(quantized)
    assert set(kernels_of(lowered)) == {"torch.nn.functional.scaled_mm"}
    assert all(zoo.distance(*pair) < 0.02 for pair in zip(lowered(x), quantized(x), strict=True))


def test_every_kernel_compiles_for_nvidia_and_amd():
    x = torch.randn(16, 1024, device=DEVICE).bfloat16()
    matrix, floats = (packed(WEIGHT_GRIDS[index], 64, 1024)[1].matrix for index in (0, 6))
    with triton_kit.launches(run=False) as found:
        products.tile_product(x, matrix)
        products.tile_product(x, floats, None, torch.tensor([3, 16], device=DEVICE))
        products.row_product(x[:1], matrix)
        products.row_product(x[:1], floats)
        products.tile_product(x, packed(Grid(Dtype.int8, "channel", (0,)), 64, 1024)[1].matrix)
        products.decode(matrix, x.dtype)
        rounder_of(ACTIVATION_GRIDS[5], x)[1].encode(x)
    texts = triton_kit.compiled(found)
    assert "mma.sync" in texts["sm_80"][0] and "mma" in texts["sm_90"][0] and "v_mfma" in texts["gfx942"][0]
    assert not any("fma.rn.ftz" in text for text in texts["sm_90"])  # the codes are subnormal


def test_each_type_of_scale_compiles_to_a_kernel_of_its_own():
    """The interpreter reads a constant's fields directly, and the compiler through a wrapper with fields of its own."""
    x = torch.randn(16, 64, device=DEVICE)
    scaling = rounder_of(grouped(Dtype.fp4, 32, scale_type=ScaleType.pof2), x)[1].scaling
    with triton_kit.launches(run=False) as found:
        for name in ("pof2", "fp8_e4m3", "bfloat16", "float16", "float32"):
            activations.rounded(x, dataclasses.replace(scaling, stored=name), x[0, 0], None)
    assert len(set(triton_kit.compiled(found, ["sm_90"])["sm_90"])) == 5


@pytest.mark.parametrize(
    ("hip", "name", "capability", "expected"),
    [
        (None, "", (7, 5), set()),
        (None, "", (8, 0), {"int4", "int8"}),
        (None, "", (8, 9), {"int4", "int8", "fp8"}),
        (None, "", (12, 0), {"int4", "int8", "fp8", "mxfp4", "nvfp4"}),
        ("7.0", "gfx942:sramecc+:xnack-", (9, 4), {"int4", "int8", "fp8"}),
        ("7.0", "gfx1030", (10, 3), set()),
        ("7.0", "gfx1100", (11, 0), set()),
    ],
)
def test_a_device_is_given_only_the_products_that_it_has(monkeypatch, hip, name, capability, expected):
    monkeypatch.undo()
    properties = types.SimpleNamespace(gcnArchName=name, major=capability[0], minor=capability[1])
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert {
        key for key, has in hardware.products_of(torch.device("cuda"))._asdict().items() if has
    } == expected
