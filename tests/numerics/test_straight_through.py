"""The gradients of fake quantization, against autograd on the formula as LSQ's paper writes it."""

import pytest
import torch

from fxquant.numerics import products
from fxquant.numerics.fitting import fake_quantize_dynamic, fit
from fxquant.numerics.grid import Grid, QParams, dequantize, fake_quantize, quantize
from fxquant.numerics.trainable import TrainableParams

GROUPS = "scope=group axes=1 group_size=16"
GRIDS = {
    "int8": "int8",
    "asymmetric": f"uint4 {GROUPS} symmetric=False scale_type=float16",
    "unsigned symmetric": "uint4 scope=channel axes=0 scale_type=bfloat16",
    "fp8": "fp8_e4m3 scope=channel axes=0",
    "mxfp4": f"fp4 {GROUPS} scale_type=pof2 scale_rule=even",
    "nvfp4": f"fp4 {GROUPS} scale_type=fp8_e4m3",
    "q4_1": f"uint4 {GROUPS} symmetric=False scale_type=float16 float_offset=True",
    "q4_k": f"uint4 {GROUPS} symmetric=False scale_type=uint6 float_offset=True outer_group_size=32",
    "q6_k": f"int6 {GROUPS} scale_type=int8 signed_scale=True outer_group_size=32",
}


@pytest.fixture(params=GRIDS)
def case(request):
    """Parameters that clip part of the values."""
    grid, x = Grid.parse(GRIDS[request.param]), torch.randn(6, 64, generator=torch.Generator().manual_seed(0))
    return x, grid, fit(0.6 * x, grid)


def naive(x, grid, params):
    scale, zero_point, offset = (0 if part is None else part for part in params.spread(grid, x.shape))
    with torch.no_grad():
        elements = grid.snap(x, params.spread(grid, x.shape))
    position = (x - offset) / scale + zero_point
    last_step = 1 if grid.format.is_integer else grid.highest / 2 ** (grid.format.mantissa_bits + 1)
    position = position.clamp(grid.lowest - last_step / 2, grid.highest + last_step / 2)
    return (position + (elements - position).detach() - zero_point) * scale + offset


def test_values_are_the_stored_ones_and_gradients_are_those_of_lsq(case):
    x, grid, start = case
    params, pull = TrainableParams(grid, start), torch.randn(x.shape)
    variables = [x.requires_grad_(), *params.parameters()]
    ours = fake_quantize(x, grid, params())
    assert torch.equal(ours, dequantize(quantize(x.detach(), grid, start), grid, start))
    got, wanted = (torch.autograd.grad(y, variables, pull) for y in (ours, naive(x, grid, params())))
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)
    assert all(gradient.any() for gradient in got) and 0.5 < got[0].count_nonzero() / x.numel() < 1


def test_the_gradients_of_three_values():
    x = torch.tensor([0.3, 1.4, 9.0], requires_grad=True)
    scale, zero_point = torch.tensor(0.5, requires_grad=True), torch.tensor(3.0, requires_grad=True)
    y = fake_quantize(x, Grid.parse("uint4 symmetric=False"), QParams(scale, zero_point))
    y.sum().backward()
    assert y.tolist() == [0.5, 1.5, 6.0] and x.grad.tolist() == [1, 1, 0]
    assert float(scale.grad) == pytest.approx((1 - 0.6) + (3 - 2.8) + (15 - 3)) and zero_point.grad == -0.5


@pytest.mark.parametrize("size", [0, 0.5, 1000])
def test_parameters_can_be_stored_wherever_they_move(case, size):
    x, grid, start = case
    params = TrainableParams(grid, start)
    for shift in params.parameters():
        shift.data = size * torch.randn(shift.shape)
    stored = params.stored()
    torch.testing.assert_close(params().affine(grid), stored.affine(grid), atol=0, rtol=0)
    assert [part is None or part.dtype for part in stored] == [part is None or part.dtype for part in start]
    assert stored.affine(grid).scale.ne(0).all() and not stored.affine(grid).scale.isnan().any()
    assert torch.equal(fake_quantize(x, grid, stored), fake_quantize(x, grid, start)) == (size == 0)
    if grid.symmetric and start.zero_point is not None:
        assert torch.equal(stored.zero_point, start.zero_point)


def test_a_dynamic_outer_scale_learns_only_from_rounding_and_clipping():
    grid, x = Grid.parse(GRIDS["nvfp4"]), torch.randn(64, 64)
    gradients = []
    for factor in (2.0, 0.25):
        outer = (factor * fit(x, grid).outer_scale).requires_grad_()
        y = fake_quantize_dynamic(x, grid, outer)
        assert torch.equal(y, fake_quantize_dynamic(x, grid, outer.detach()))
        gradients.append(float(torch.autograd.grad((y - x).square().sum(), outer)[0] * outer.detach()))
    assert gradients[1] < -100 * abs(gradients[0]) < 0


def test_a_large_product_passes_gradients():
    x, weight, bias = torch.randn(256, 256, requires_grad=True), torch.randn(256, 256), torch.randn(256)
    for variables in ([x], [x, bias]):
        variables[-1].requires_grad_()
        outputs = products.linear(x, weight, bias), x @ weight.T + bias
        got, wanted = (torch.autograd.grad(y.sin().sum(), variables) for y in outputs)
        torch.testing.assert_close(got, wanted, atol=0.01, rtol=0.01)
