"""Experts and their routing against PyTorch's operators."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from fxquant.errors import InputError
from fxquant.kernels.experts import Experts, ExpertStack, Mix, Reduce, Route
from fxquant.kernels.layout import C
from fxquant.kernels.linear import Linear, internal_rounder
from fxquant.kernels.rounding import Rounder
from fxquant.kernels.weights import PackedMatrix
from fxquant.numerics.fitting import fake_quantize_dynamic
from fxquant.numerics.grid import Grid
from fxquant.numerics.tensor import QuantizedTensor

GRIDS = [
    "uint4 scope=group axes=2 group_size=32 symmetric=False scale_type=float16",
    "uint4 scope=group axes=2 group_size=32 symmetric=False scale_type=uint6 float_offset=True outer_group_size=64",
    "int8 scope=channel axes=0",
    "fp8_e4m3",
]
# Decoding, an expert with several blocks of rows, rows that no expert takes, and no rows.
ENDS = [([0, 1, 1, 2, 3], 3), ([2, 2, 90, 107, 110], 110), ([1, 1, 4, 4, 5], 45), ([0] * 5, 2), ([0] * 5, 0)]


def stack_of(library, grid, columns=70, depth=96):
    weight = QuantizedTensor.from_float(torch.randn(5, columns, depth) + 0.3, Grid.parse(grid))
    return weight.dequantize(), ExpertStack(library, weight, "codes"), weight


def as_ends(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("inputs", [None, "uint8 scope=token axes=-1 symmetric=False"])
def test_each_expert_multiplies_its_own_rows(run, library, grid, inputs):
    values, stack, weight = stack_of(library, grid)
    layer = Experts(stack, inputs and Rounder.dynamic(Grid.parse(inputs), 2, 96))

    def expected(x, ends):
        rounded = fake_quantize_dynamic(x, Grid.parse(inputs)) if inputs else x
        return torch.ops.fxquant.expert_linear(rounded, values, ends)

    for ends, rows in ENDS:
        x, ends, picks = torch.randn(rows, 96), as_ends(ends), torch.randint(4, (rows,))
        assert_close(run(layer, x, ends), expected(x, ends), atol=2e-4, rtol=0)
        x = torch.randn(4, 96)
        assert_close(run(layer, x, ends, picks), expected(x[picks], ends), atol=2e-4, rtol=0)
    for shape in ((3, 96), (5, 3, 96), (2, 1, 3, 96)):
        x = torch.randn(shape)
        assert_close(run(layer, x), expected(x, None), atol=2e-4, rtol=0)
    assert torch.equal(stack.readers(library)["codes"](), weight.packed)


def test_an_expert_checks_its_rounding_as_a_layer_of_its_own_does(run, library):
    floats = torch.randn(5, 70, 96)
    floats[3, :, 0] = 0  # this one ignores the feature that sets the scale
    grid, x = Grid.parse("int4 scope=group axes=-1 group_size=32"), torch.randn(5, 96)
    x[:, 0] = 3000
    stack = ExpertStack(library, QuantizedTensor.from_float(floats, grid))
    rounder, ends = internal_rounder(stack.matrices[0]), as_ends([1, 2, 3, 4, 5])
    together = run(Experts(stack, rounder), x, ends)
    for index, row in enumerate(x):
        alone = Linear(PackedMatrix.of(QuantizedTensor.from_float(floats[index], grid)), rounder=rounder)
        assert torch.equal(together[index], run(alone, row))
    assert_close(together[3], run(Experts(stack), x, ends)[3], atol=1e-4, rtol=0)
    unchecked = run(Experts(stack, replace(rounder, is_optional=False)), x, ends)
    assert (unchecked[3] - together[3]).abs().max() > 1


def test_bad_indices_are_refused_and_bad_ends_stay_inside(run, run_all, library):
    values, stack, _ = stack_of(library, GRIDS[0])
    x, ends = torch.randn(3, 96), as_ends([1, 1, 2, 2, 3])
    for picks in ([0, 3, 1], [0, -1, 1]):
        with pytest.raises(IndexError):
            run(Experts(stack), x, ends, torch.tensor(picks))
        with pytest.raises(IndexError):
            run(Mix(), x, torch.tensor(picks), torch.ones(3, 1))
        with pytest.raises(IndexError):
            run_all(Route(3), torch.tensor([picks]))
    with pytest.raises(InputError, match="5 experts"):
        run(Experts(stack), x, ends[:4])
    assert_close(run(Experts(stack), x, as_ends([-4, 2**30, 1, 0, 9])), x @ values[1].T, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("tokens", "experts", "per_token"), [(1, 8, 2), (300, 37, 5), (0, 4, 4), (3, 1, 1)])
def test_routing(run, run_all, tokens, experts, per_token):
    scores = torch.randn(tokens, experts + 3)[:, :experts] * 4
    assert_close(run(Reduce(C.REDUCE_SOFTMAX), scores), scores.softmax(-1))
    assert_close(run(Reduce(C.REDUCE_SUM), scores), scores.sum(-1, keepdim=True), atol=1e-4, rtol=0)
    weights, choices = run_all(Reduce(C.REDUCE_TOP, per_token), scores)
    assert_close((weights, choices), tuple(scores.topk(per_token)), atol=0, rtol=0)
    found = dict(zip(Route.RESULTS, run_all(Route(experts), choices), strict=True))
    values, order = choices.flatten().sort(stable=True)
    ends = values.bincount(minlength=experts).cumsum(0, dtype=torch.int32)
    expected = {"sorted": values, "order": order, "tokens": order // per_token, "places": order.argsort()}
    assert_close(found, expected | {"ends": ends})
    rows = torch.randn(tokens, per_token, 45)
    mixed = run(Mix(), rows.flatten(0, 1)[order], found["places"], weights)
    assert_close(mixed, (rows * weights[..., None]).sum(1), atol=1e-4, rtol=0)


def test_scores_that_are_not_finite(run, run_all):
    inf, nan = torch.inf, torch.nan
    scores = torch.tensor([[1, -inf, 3, 2], [1, nan, inf, 2], [-inf] * 4, [nan] * 4])
    assert_close(run(Reduce(C.REDUCE_SOFTMAX), scores), scores.softmax(-1), equal_nan=True)
    values, choices = run_all(Reduce(C.REDUCE_TOP, 2), scores)
    assert_close(values, scores.topk(2).values, equal_nan=True)
    assert choices.tolist() == [[2, 3], [1, 2], [0, 1], [0, 1]]
