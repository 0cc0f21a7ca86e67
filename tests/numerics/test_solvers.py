"""Each solver against a naive version from its paper, in float64."""

import kit
import pytest
import torch
from torch import nn

import fxquant as fq
from fxquant.numerics import gptq
from fxquant.numerics.fitting import fit
from fxquant.numerics.grid import Affine, Grid
from fxquant.numerics.learned import AdaQuant, AdaRound, learn
from fxquant.numerics.moments import Moments

GRID = Grid(fq.Dtype.uint4, "group", (1,), 8, symmetric=False)
SPEC = kit.Spec(fq.Dtype.uint4, qscheme="per_group", group_size=8)


def correlated(tokens, width):
    return torch.randn(tokens, width) @ (torch.randn(width, width) * torch.rand(width) + torch.eye(width))


def column_rounder(weight, grid):
    affine = fit(weight, grid).spread(grid, weight.shape).map(lambda part: part.expand(weight.shape))
    return lambda values, j: grid.nearest(values.float(), affine.map(lambda part: part[:, j])).double()


def naive_gptq(w, hessian, columns, round_column):
    """Optimal brain quantization in a fixed order: round, spread the error, drop the column from the inverse."""
    columns = list(columns)
    while columns:
        inverse, j = torch.linalg.inv(hessian[columns][:, columns]), columns[0]
        rounded = round_column(w[:, j], j)
        w[:, columns] -= ((w[:, j] - rounded) / inverse[0, 0])[:, None] * inverse[0]
        w[:, columns.pop(0)] = rounded
    return w.float()


def solved(model, config, x, name):
    return kit.weights(fq.quantize(model, config, [x]))[name]


def share_equal(a, b):
    return torch.isclose(a, b, atol=1e-6).float().mean()


@pytest.mark.parametrize(
    "spec", [SPEC, kit.Spec(fq.Dtype.fp8_e4m3), kit.Spec(fq.Dtype.mx, mx_element_dtype=fq.Dtype.fp4)]
)
@pytest.mark.parametrize("desc_act", [True, False])
def test_gptq(spec, desc_act):
    layer, x = nn.Linear(40, 12), correlated(200, 40)
    codes = solved(
        layer, kit.config(spec, algo_config=fq.GPTQConfig(desc_act=desc_act, block_size=16)), x, "weight"
    )
    weight, hessian = layer.weight.detach(), x.double().T @ x.double()
    order = hessian.diagonal().argsort(descending=True).tolist() if desc_act else range(40)
    hessian += 0.01 * hessian.diagonal().mean() * torch.eye(40)
    expected = naive_gptq(weight.double(), hessian, order, column_rounder(weight, codes.grid))
    assert share_equal(codes.dequantize(), expected) == 1


def test_gptq_refits_each_group_when_groups_are_not_static():
    layer, x = nn.Linear(28, 12), correlated(200, 28)
    config = kit.config(SPEC, algo_config=fq.GPTQConfig(desc_act=False, static_groups=False))
    w, hessian = layer.weight.detach().double(), x.double().T @ x.double()
    hessian += 0.01 * hessian.diagonal().mean() * torch.eye(28)
    rounders = []

    def round_column(values, j):
        if j % 8 == 0:
            rounders.append(column_rounder(w[:, j : j + 8].float(), GRID))
        return rounders[-1](values, j % 8)

    expected = naive_gptq(w, hessian, range(28), round_column)
    assert share_equal(solved(layer, config, x, "weight").dequantize(), expected) == 1


def test_qronos():
    model, x = nn.Sequential(nn.Linear(24, 24, bias=False), nn.ReLU(), nn.Linear(24, 12)), correlated(300, 24)
    codes = kit.weights(fq.quantize(model, kit.config(SPEC, algo_config=fq.QronosConfig()), [x]))
    clean, noisy = ((x @ w.T).relu().double().T for w in (model[0].weight.detach(), codes["0"].dequantize()))
    w, h, c = model[2].weight.detach().double(), noisy @ noisy.T, clean @ noisy.T
    damping = 1e-3 * torch.linalg.eigvalsh(h)[-1] * torch.eye(24)
    first, *rest = h.diagonal().argsort(descending=True).tolist()
    round_column, q = column_rounder(w.float(), GRID), w.clone()
    q[:, first] = round_column((w @ c[:, first] - w[:, rest] @ h[first, rest]) / h[first, first], first)
    q[:, rest] = (w @ (c + damping)[:, rest] - q[:, [first]] * h[first, rest]) @ torch.linalg.inv(
        (h + damping)[rest][:, rest]
    )
    assert share_equal(codes["2"].dequantize(), naive_gptq(q, h + damping, rest, round_column)) == 1


def test_coordinate_descent_ends_where_no_single_code_can_improve():
    weight, x = torch.randn(1, 6, 16), correlated(100, 16)
    grid, affine = Grid(fq.Dtype.int4), Affine(torch.full((1, 6, 16), 0.6))
    factor = gptq.factorize((x.T @ x)[None], torch.zeros(1, 1), by_activity=True)
    start = gptq.round_columns(weight, factor, grid, affine)
    elements = gptq.descend(weight, start, factor, grid, affine, sweeps=20)[0]

    def errors(codes):
        return ((codes * 0.6 - weight[0]) @ x.T).square().sum(dim=-1)

    neighbours = (elements + torch.cat([torch.eye(16), -torch.eye(16)])[:, None]).clamp(-8, 7)
    assert (errors(elements) <= errors(start[0]) + 1e-3).all() and (
        errors(elements) <= errors(neighbours) + 1e-3
    ).all()


def naive_learning(variable, loss, iterations, rate):
    optimizer = torch.optim.Adam([variable], rate, eps=1e-20)
    for iteration in range(iterations):
        optimizer.param_groups[0]["lr"] = rate * min(1, 2 * (1 - iteration / iterations))
        optimizer.zero_grad()
        loss(iteration / iterations).backward()
        optimizer.step()


@pytest.fixture
def problem():
    weight, x = torch.randn(8, 16), correlated(100, 16)
    grid = Grid(fq.Dtype.int4, "channel", (0,))
    params = fit(weight * 1.2, grid)
    unit = (((weight / params.scale).round() * params.scale - weight) @ x.T).square().sum()
    return weight, grid, params, lambda candidate: ((candidate - weight) @ x.T).square().sum() / unit


def test_adaround(problem):
    weight, grid, params, error = problem
    floor = (weight / params.scale).floor()
    v = (-torch.log(1.2 / (weight / params.scale - floor + 0.1) - 1)).requires_grad_()

    def loss(progress):
        h = (torch.sigmoid(v) * 1.2 - 0.1).clamp(0, 1)
        penalty = 4 * progress * (1 - (2 * h - 1).abs() ** (4 - 2 * progress)).mean()
        return error(params.scale * (floor + h).clamp(-8, 7)) + penalty

    naive_learning(v, loss, 200, 0.1)
    (codes,) = learn([AdaRound(weight, grid, params)], lambda weights: error(weights[0]), 200, 0.1)
    assert share_equal(codes.codes().float(), floor + (v >= 0)) > 0.98 and error(codes.dequantize()) < 0.8


def test_adaquant(problem):
    weight, grid, params, error = problem
    offset = torch.zeros_like(weight, requires_grad=True)

    def rounded():
        steps = weight / params.scale + offset
        return (steps + (steps.round().clamp(-8, 7) - steps).detach()) * params.scale

    def loss(progress):
        distance = weight + offset * params.scale - rounded().detach()
        return error(rounded()) + progress * 12 * distance.square().mean() / params.scale.square().mean()

    naive_learning(offset, loss, 10, 0.02)
    fixed = AdaQuant(weight, grid, params, learns_scale=False)
    assert share_equal(learn([fixed], lambda w: error(w[0]), 10, 0.02)[0].dequantize(), rounded()) > 0.98
    (codes,) = learn([AdaQuant(weight, grid, params)], lambda weights: error(weights[0]), 200, 0.02)
    assert error(codes.dequantize()) < 0.9 and not torch.equal(codes.params.scale, params.scale)


def test_moments_give_the_true_error():
    x, miss, importance = torch.randn(2, 50, 6) + 1, torch.randn(2, 50, 3), torch.rand(2, 50, 1)
    change = torch.randn(2, 3, 6)
    moments = Moments.zeros(change)
    for part in (slice(20), slice(20, None)):
        moments.add(x[:, part], miss[:, part], importance[:, part])
    shift = moments.best_bias_change(change)
    remainder = x @ change.mT + shift.mT - miss
    expected = (importance * (remainder.square() - miss.square())).sum()
    assert moments.error(change, shift) == pytest.approx(expected.item(), rel=1e-4)
    assert (importance * remainder).sum(dim=1).abs().max() < 1e-3


def test_a_singular_hessian_gets_more_damping_and_a_broken_one_none():
    x = torch.randn(3, 10)
    assert gptq.factorize((x.T @ x)[None], torch.zeros(1, 1), by_activity=False).extra_damping > 0
    assert gptq.factorize(torch.full((1, 4, 4), torch.nan), torch.zeros(1, 1), by_activity=False) is None


def test_best_scales_converge_to_the_least_squares_fit():
    weight, x = torch.randn(1, 5, 24), torch.randn(200, 24) @ torch.randn(24, 24)
    hessian, elements = (x.T @ x)[None], torch.randint(8, (1, 5, 24)).float()
    weight = 0.3 * (elements - 4) + 0.1 * weight
    factor = gptq.factorize(hessian, torch.full((1, 1), 50.0), by_activity=True)
    affine = Affine(torch.full((1, 5, 24), 0.28), torch.full((1, 5, 24), 4.0))
    for _ in range(30):
        affine = gptq.best_scales(weight, elements, factor, affine, 8, torch.float32)
    damped = hessian[0] + 50 * torch.eye(24)
    for row in range(5):
        basis = torch.block_diag(*(elements[0, row] - 4).split(8))
        expected = torch.linalg.solve(basis @ damped @ basis.T, basis @ damped @ weight[0, row])
        assert torch.allclose(affine.scale[0, row, ::8], expected, atol=1e-4)
