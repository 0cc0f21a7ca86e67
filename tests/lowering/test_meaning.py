"""A lowered model means what the converted one does: on extreme values, and in its strides and aliases."""

import functools
import itertools

import kit
import pytest
import torch
import zoo
from kit import Function
from torch import nn
from torch.nn import functional as F

import fxquant as fq
from fxquant.kernels import build

KERNELS = pytest.mark.parametrize("kernels", [*build.supported(), "torch"])
pytestmark = pytest.mark.filterwarnings("ignore:Some layers are simulated")


@functools.cache
def layer(scheme):
    torch.manual_seed(0)
    return fq.quantize(nn.Linear(128, 32, bias=False), kit.plain(scheme), [torch.randn(9, 128)])


def assert_agree(actual, expected, tolerance, slack=0):
    """NaN and infinities are in the same places, and each row's other values are close."""
    torch.testing.assert_close(*(x.where(~x.isfinite(), 0) for x in (actual, expected)), equal_nan=True)
    actual, expected = (x.where(x.isfinite(), 0).double() for x in (actual, expected))
    assert ((actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1) + slack).all()


@pytest.mark.parametrize("scheme", [name for name in fq.PRESETS if not name.startswith("gguf")])
def test_extreme_inputs(scheme):
    quantized, x = layer(scheme), torch.randn(15, 128)
    x[:3, 5] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    x[3:] *= torch.tensor([0, 1e-36, 1e-30, 1e-22, 1e-19, 1e-16, 1e-10, 1, 1e8, 1e19, 1e30, 1e36])[:, None]
    # A zero point is taken off in floats, which leaves a trace where every code is zero.
    assert_agree(fq.lower(quantized)(x), quantized(x), 0.02, 1e-6 if scheme == "w8a8" else 0)


@pytest.mark.parametrize("scheme", ["w8a16", "w4a16"])
@pytest.mark.parametrize("kernels", ["", "torch"])
@pytest.mark.parametrize("norm", [nn.Identity, nn.LayerNorm, nn.RMSNorm])
def test_extreme_inputs_to_a_norm_and_to_pytorchs_kernels(scheme, kernels, norm, monkeypatch):
    monkeypatch.setenv("FXQUANT_KERNELS", kernels)
    x = torch.randn(7, 128)
    quantized = fq.quantize(nn.Sequential(norm(128), nn.Linear(128, 32, bias=False)), kit.plain(scheme), [x])
    x[:2, 5] = torch.tensor([torch.nan, torch.inf])
    x[2:] *= torch.tensor([0, 1e-30, 1, 1e15, 1e30])[:, None]
    actual, expected = (model(x).nan_to_num(*[torch.nan] * 3) for model in (fq.lower(quantized), quantized))
    assert_agree(actual, expected, 0.02)


@pytest.mark.parametrize("scheme", ["w8a16", "w8a8", "fp8"])
@pytest.mark.parametrize(
    "curve", [F.relu, F.silu, torch.sigmoid, functools.partial(F.gelu, approximate="tanh")]
)
def test_extreme_values_between_layers(scheme, curve):
    model = Function(lambda m, x, y: m.b(curve(m.a(x) + y)), a=nn.Linear(32, 32), b=nn.Linear(32, 32))
    x, y = torch.randn(2, 6, 32)
    quantized = fq.quantize(model, kit.plain(scheme), [(x, y)])
    y[:5, 3] = torch.tensor([torch.nan, torch.inf, -torch.inf, -1e38, 1e30])
    assert_agree(fq.lower(quantized, round_activations=False)(x, y), quantized(x, y), 0.02)


def ignored_features(layer, x):
    layer.weight[:, ::16] = 0
    x[:, ::16] *= 1000


def large_in_a_few_outputs(layer, x):
    layer.weight[2:, ::16] = 0
    x[:, ::16] *= 1000


def scaled_inversely(layer, x):
    scales = torch.ones(128).index_fill(0, torch.arange(0, 128, 16), 100)
    layer.weight /= scales
    x *= scales


def offset_that_the_weights_cancel(layer, x):
    layer.weight[:, 1::2] = -layer.weight[:, ::2]
    x += 300


HARMS = [ignored_features, large_in_a_few_outputs, scaled_inversely, offset_that_the_weights_cancel]


@KERNELS
@pytest.mark.parametrize("harm", HARMS)
def test_inputs_are_rounded_only_where_that_is_harmless(kernels, harm, monkeypatch):
    monkeypatch.setenv("FXQUANT_KERNELS", kernels)
    for scheme in ("w8a16", "w4a16"):
        quantized, plain, harmful = _harmed(harm, scheme)
        lowered, exact = fq.lower(quantized), fq.lower(quantized, round_activations=False)
        mixed = torch.cat([harmful, plain])
        assert_agree(lowered(mixed)[:, 2:], quantized(mixed)[:, 2:], 0.04)
        if kernels != "torch":
            assert_agree(lowered(mixed), torch.cat([lowered(row) for row in mixed.split(1)]), 1e-5)
            is_redone = torch.isclose(lowered(plain), exact(plain), rtol=0, atol=1e-6)
            assert is_redone.float().mean() < 0.05


@functools.cache
@torch.no_grad()
def _harmed(harm, scheme):
    """It is quantized with no data."""
    model, (plain, harmful) = nn.Linear(128, 64, bias=False), torch.randn(2, 37, 128)
    harm(model, harmful)
    return fq.quantize(model, kit.plain(scheme), example_inputs=plain), plain, harmful


@torch.no_grad()
def test_fused_layers_and_convolutions_are_redone_too():
    gated = Function(
        lambda m, x: F.silu(m.a(x * m.scale)) * m.b(x * m.scale),
        a=nn.Linear(70, 20),
        b=nn.Linear(70, 20),
        scale=torch.rand(70),
    )
    convolution, shifted = nn.Conv2d(16, 24, 3, padding=1), nn.Linear(64, 16)
    for weight in (gated.a.weight, gated.b.weight, convolution.weight):
        weight[:, ::8] = 0
    x, image = torch.randn(40, 70), torch.randn(2, 16, 7, 7)
    x[:, ::8] *= 1000
    image[:, ::8] *= 1000
    shifted.weight.copy_(torch.randint(-1, 2, (16, 64)))  # so that it is quantized exactly
    shifted.bias.copy_(-300 * shifted.weight.sum(1))
    for model, inputs in ((gated, x), (convolution, image), (shifted, torch.randn(9, 64) + 300)):
        quantized = fq.quantize(model, kit.plain("w8a16"), example_inputs=inputs)
        assert zoo.error(fq.lower(quantized), quantized, inputs) < 0.01


POOLS = {
    "ceil": (lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True), 2),
    "after a cat": (lambda x: F.max_pool2d(torch.cat([x, x], 2), 3, 2, ceil_mode=True), 2),
    "with indices": (lambda x: F.max_pool2d(x, 2, return_indices=True)[0], 2),
    "as one volume": (lambda x: F.max_pool3d(x, (1, 2, 2)), 2),
    "sequence": (lambda x: F.max_pool1d(x, 3, 2, ceil_mode=True), 1),
}


@pytest.mark.parametrize("name", POOLS)
def test_max_pools_on_more_pixels_than_a_byte_counts(name):
    pool, axes = POOLS[name]
    conv = nn.Conv2d if axes == 2 else nn.Conv1d
    model = Function(lambda m, x: m.b(pool(m.a(x).relu())), a=conv(3, 8, 3, padding=1), b=conv(8, 4, 1))
    x = torch.randn(2, 3, *([18, 20] if axes == 2 else [300]))
    quantized = fq.quantize(model, kit.plain("w8a8"), [x])
    assert zoo.error(fq.lower(quantized), quantized, x) < 0.005


def test_a_mean_over_one_axis_is_no_global_pool():
    model = Function(lambda m, x: m.a(x).mean(1, keepdim=True).mean(3, keepdim=True), a=nn.Conv2d(3, 4, 1))
    x = torch.randn(2, 3, 5, 6)
    quantized = fq.quantize(model, kit.plain("w8a16"), [x])
    assert zoo.error(fq.lower(quantized, round_activations=False), quantized, x) < 1e-5


def views(m, x):
    h = m.conv(x)
    a, b = m.a(h.mean((2, 3))), m.b(h.mean((2, 3)))
    windows = h.contiguous().as_strided((h.shape[0], 5), (7, 2), 3)
    return (
        h,
        h.permute(0, 2, 3, 1),
        h[:, 1:3],
        F.interpolate(h.relu(), scale_factor=2),
        a,
        b,
        b.T,
        *a.chunk(2, 1),
        windows + 1,
        x[:, 0],
    )


def aliases(tensors):
    return [
        a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
        for a, b in itertools.combinations(tensors, 2)
    ]


def test_strides_and_aliases_are_the_float_models():
    model = Function(views, conv=nn.Conv2d(16, 16, 3), a=nn.Linear(16, 8), b=nn.Linear(16, 8))
    x = torch.randn(3, 16, 7, 8)
    quantized = fq.quantize(model, kit.plain("w8a16"), [x])
    lowered = fq.lower(quantized, round_activations=False)
    for inputs in (x, x[:1], x.contiguous(memory_format=torch.channels_last)):
        ours, floats = lowered(inputs), model(inputs)
        torch.testing.assert_close(ours, quantized(inputs), atol=1e-5, rtol=0)
        assert [(y.stride(), y.storage_offset()) for y in ours] == [
            (y.stride(), y.storage_offset()) for y in floats
        ]
        assert aliases([inputs, *ours]) == aliases([inputs, *floats])


def test_a_cast_that_is_there_to_round_stays():
    model = Function(lambda m, x: m.b(m.a(x).half().float()), a=nn.Linear(32, 32), b=nn.Linear(32, 32))
    x = torch.randn(4, 32)
    quantized = fq.quantize(model, kit.plain("w8a16"), [x])
    x[0] *= 1e6
    assert_agree(fq.lower(quantized, round_activations=False)(x), quantized(x), 1e-4)


def test_options_are_checked():
    with pytest.raises(fq.ConfigError, match="Did you mean 'round_activations'"):
        fq.lower(layer("w8a16"), round_activation=False)
    with pytest.raises(fq.ConfigError, match="True or False"):
        fq.lower(layer("w8a16"), round_activations="false")
