import pickle

import kit
import numpy as np
import pytest
import torch
from torch import nn

import fxquant as fq
from fxquant.numerics.fitting import fit_range
from fxquant.numerics.grid import Grid, fake_quantize

CLIPPING = [fq.PerTensorPercentileObserver, fq.PerTensorMSEObserver, fq.PerTensorEntropyObserver]


def observed(kind, grid, chunks):
    observer = kind(grid)
    for chunk in chunks:
        observer.observe(chunk[None])
    return observer


def heavy_tailed():
    return torch.randn(200_000) * torch.randn(200_000).exp().sqrt()


@pytest.mark.parametrize("kind", [fq.PerTensorMinMaxObserver, *CLIPPING])
@pytest.mark.parametrize("symmetric", [True, False])
def test_memory_is_constant_and_batching_does_not_matter(kind, symmetric):
    x, grid = heavy_tailed().sort().values, Grid(fq.Dtype.int8, symmetric=symmetric)
    whole, streamed = observed(kind, grid, [x]), observed(kind, grid, x.flip(0).split(4000))
    assert all(map(torch.equal, whole.range(), streamed.range()))
    assert len(pickle.dumps(streamed)) < 1.01 * len(pickle.dumps(observed(kind, grid, [x[:10]])))


@pytest.mark.parametrize("kind", CLIPPING)
@pytest.mark.parametrize("value", [0.0, 1e-30, -3.0, 1e30])
def test_constant_data_is_covered(kind, value):
    low, high = observed(kind, Grid(fq.Dtype.uint8, symmetric=False), [torch.full((100,), value)]).range()
    assert low == high == torch.tensor(value)


def test_percentile_equals_numpy():
    class Observer(fq.PerTensorPercentileObserver):
        percentile = 99.0

    x = heavy_tailed()
    assert observed(Observer, Grid(fq.Dtype.int8), [x]).range()[1].item() == pytest.approx(
        np.percentile(x.abs(), 99), rel=0.01
    )
    bounds = observed(Observer, Grid(fq.Dtype.uint8, symmetric=False), [x]).range()
    assert [bound.item() for bound in bounds] == pytest.approx(np.percentile(x, [0.5, 99.5]), rel=0.01)


@pytest.mark.parametrize(
    "grid", [Grid(fq.Dtype.int4), Grid(fq.Dtype.uint4, symmetric=False), Grid(fq.Dtype.fp4)], ids=str
)
def test_mse_is_as_good_as_a_search_on_the_values_themselves(grid):
    x = heavy_tailed()[:20_000] + 0.5

    def error(low, high):
        return (fake_quantize(x, grid, fit_range(low, high, grid)) - x).square().sum()

    best = min(error(x.min() * share, x.max() * share) for share in torch.linspace(0.03, 1, 98))
    assert error(*observed(fq.PerTensorMSEObserver, grid, [x]).range()) <= 1.02 * best


def test_entropy_drops_outliers_and_keeps_a_flat_distribution():
    grid = Grid(fq.Dtype.int8)
    spiked = torch.cat([torch.randn(100_000), torch.tensor([30.0])])
    assert 2.5 < observed(fq.PerTensorEntropyObserver, grid, [spiked]).range()[1] < 12
    assert observed(fq.PerTensorEntropyObserver, grid, [torch.rand(100_000)]).range()[1] > 0.97


@pytest.mark.parametrize(
    ("low", "high", "scale"), [(-1, 127, 1), (-1, 127.5, 2), (-128, 1, 1), (-0.51, 0.2, 2**-7)]
)
def test_non_overflow_takes_the_least_power_of_two_that_clips_nothing(low, high, scale):
    layer = nn.Linear(2, 1)
    layer.weight.data = torch.tensor([[low, high]], dtype=torch.float32)
    config = kit.config(kit.Spec(fq.Dtype.int8, fq.NonOverflowObserver))
    (codes,) = kit.weights(fq.quantize(layer, config, example_inputs=torch.ones(2, 2))).values()
    assert codes.affine().scale == scale


class FixedRange(fq.Observer):
    def observe(self, rows):
        self.count = len(rows)

    def range(self):
        return torch.full((self.count,), -12.7), torch.full((self.count,), 12.7)


def test_a_users_own_observer():
    spec = kit.Spec(fq.Dtype.int8, FixedRange)
    config = kit.config(spec, spec)
    quantized = fq.quantize(nn.Linear(8, 4), config, [torch.randn(3, 8)])
    assert kit.activation_scales(quantized).item() == pytest.approx(0.1)
    assert kit.weights(quantized)["weight"].affine().scale.item() == pytest.approx(0.1)
    assert fq.Config.from_json(config.to_json()) == config


def test_an_observer_with_a_bad_range_is_named():
    class Backwards(FixedRange):
        def range(self):
            return super().range()[::-1]

    with pytest.raises(fq.ConfigError, match=r"Backwards.range\(\)"):
        fq.quantize(
            nn.Linear(8, 4), kit.config(inputs=kit.Spec(fq.Dtype.int8, Backwards)), [torch.randn(3, 8)]
        )
