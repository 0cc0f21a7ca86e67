"""What solving launches and waits for on a device, and the moments that it gathers there."""

import kit
import pytest
import second_device
import torch
import triton_kit
import zoo
from launch_kit import SWEEPS, column_loop_launches, solver_usage
from torch import nn
from triton_kit import DEVICE, needs_gpu

import fxquant as fq
from fxquant.calibration import im2col
from fxquant.numerics import moments, products
from fxquant.numerics.moments import Moments

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
OURS = ("numerics/", "solvers/", "calibration/gathering", "calibration/im2col", "calibration/solving")


@pytest.mark.parametrize("algorithm, sweeps", SWEEPS.items())
def test_a_wide_layer_takes_a_fiftieth_of_the_launches_and_no_more_syncs(simulated, algorithm, sweeps):
    pytest.importorskip("triton")
    launches, syncs = solver_usage(simulated, 4096, algorithm)
    assert 50 * launches <= column_loop_launches(simulated, 4096) * sweeps
    assert syncs == solver_usage(simulated, 128, algorithm)[1]


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.experts = nn.Linear(16, 16), nn.Parameter(torch.randn(2, 8, 16))

    def forward(self, x):
        ends = torch.stack([(x[:, 0] > 0).sum(), x[:, 0].isfinite().sum()]).int()
        return torch._grouped_mm(self.first(x), self.experts.mT, ends)


def test_more_batches_bring_no_more_syncs(simulated):
    def syncs(count):
        batches = [(torch.randn(24, 16).bfloat16(),) for _ in range(count)]
        with second_device.watch() as usage:
            result = fq.quantize(model, fq.preset("w4a16", algorithms=["refit"]), batches, device=simulated)
        assert len(kit.weights(result)) == 2
        return {site: own for site, own in usage.syncs.items() if site.startswith(OURS)}

    model = Routed().bfloat16()
    assert syncs(2) == syncs(4) != {}


def test_padded_experts_get_their_own_tokens_moments(device, monkeypatch):
    monkeypatch.setattr(im2col, "values_at_once", lambda *_: 1)
    x, ends = torch.randn(20, 4), [2, 2, 13, 18]
    x[18:] = torch.nan  # rows that reach no expert
    found = Moments.zeros(torch.empty(4, 1, 4, device=device))
    for rows, is_token in im2col.padded_runs(x.to(device), torch.tensor(ends, device=device), 11):
        found.add(rows, importance=is_token)
    runs = x.tensor_split(ends)[:-1]
    torch.testing.assert_close(found.hessian.cpu(), torch.stack([run.T @ run for run in runs]))
    torch.testing.assert_close(found.input_sum.cpu()[:, 0], torch.stack([run.sum(0) for run in runs]))
    assert found.tokens.tolist() == found.mass.flatten().tolist() == [2, 0, 11, 5]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_moments_of_16_bit_values_are_summed_in_float32(dtype, monkeypatch):
    if not triton_kit.HAS_GPU:  # a CPU has no such product
        monkeypatch.setattr(
            moments, "add_product", lambda total, a, b: total.baddbmm_(a.float().mT, b.float())
        )
    x, miss = ((torch.randn(2, 512, width) * 30 + 10).to(DEVICE, dtype) for width in (32, 8))
    importance = 0.25 ** torch.randint(3, (2, 512, 1), device=DEVICE)
    found = Moments.zeros(torch.empty(2, 8, 32, device=DEVICE))
    for part in (slice(200), slice(200, None)):
        found.add(x[:, part], miss[:, part], importance[:, part])
    x, miss, weights = x.double(), miss.double(), importance.double()
    expected = {
        "hessian": x.mT @ (x * weights),
        "cross": miss.mT @ (x * weights),
        "input_sum": weights.mT @ x,
        "miss_sum": miss.mT @ weights,
        "mass": weights.sum(1, keepdim=True),
    }
    for name, exact in expected.items():
        assert (getattr(found, name) - exact).norm() < 1e-5 * exact.norm(), name


@needs_gpu
@pytest.mark.parametrize("name", ["llama", "mixtral", "depthwise"])
def test_a_16_bit_model_is_solved_as_well_on_the_tensor_cores(name):
    model, data = zoo.build(name, torch.bfloat16), zoo.data(name, 8, 8, 32)
    data = [(batch[0].bfloat16(),) if name == "depthwise" else batch for batch in data]
    assert products.operand_dtype(torch.ones(1, device=DEVICE).bfloat16()) is torch.bfloat16
    ours, theirs = (
        sum(zoo.error(fq.quantize(model, "w3a16", data, device=place), model, batch) for batch in data[:2])
        for place in (DEVICE, "cpu")
    )
    assert ours < 1.25 * theirs
