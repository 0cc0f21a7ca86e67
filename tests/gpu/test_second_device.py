"""The simulated device refuses and counts what it says it does. Where there is a GPU, that refuses the same."""

import copy

import pytest
import second_device
import torch
from torch import nn

from fxquant.compat.indices import checked_indices

REFUSED = {
    "sum": lambda x: x + torch.ones(4),
    "into a scalar": lambda x: torch.tensor(1.0).add_(x.sum()),
    "cat": lambda x: torch.cat([x, torch.ones(4, 4)]),
    "product": lambda x: x @ torch.ones(4, 4),
    "indices": lambda x: torch.ones(4)[x[0].long()],
    "gather": lambda x: x.gather(0, torch.zeros(1, 4, dtype=torch.long)),
    "numpy": lambda x: x.numpy(),
    "generator": lambda x: torch.randn(4, device=x.device, generator=torch.Generator()),
    "integer product": lambda x: x.int() @ x.int(),
    "integer pool": lambda x: torch.max_pool2d(x[None].byte(), 2),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cuda_refuses_is_refused(device, name):
    x = torch.ones(4, 4, device=device)
    with pytest.raises((RuntimeError, TypeError), match=r"device|implemented"):
        REFUSED[name](x)


OUT_OF_RANGE = {
    "index": lambda x, i: x[:, i],
    "put": lambda x, i: x.index_put_((i,), x[0].clone()),
    "embedding": lambda x, i: torch.embedding(x, i),
    "gather": lambda x, i: x.gather(1, i[None]),
    "scatter": lambda x, i: x.scatter_(1, i[None], 1.0),
    "add": lambda x, i: x.index_add(0, i, x[:2].clone()),
    "loss": lambda x, i: nn.functional.cross_entropy(x[:2], i),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_a_checked_index_raises_and_leaves_the_device_usable(device, name):
    call, x, good = OUT_OF_RANGE[name], torch.randn(4, 4), torch.tensor([0, 3])
    there = x.to(device, copy=True)
    with checked_indices([there]):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            call(there, (good + 1).to(device))
        result = call(there, good.to(device))
    torch.testing.assert_close(result.cpu(), call(x, good))


def test_a_bad_index_is_counted(simulated):
    with second_device.watch() as usage:
        for call in OUT_OF_RANGE.values():
            with pytest.raises((IndexError, RuntimeError)):
                call(torch.ones(4, 4, device=simulated), torch.tensor([0, 4], device=simulated))
    assert usage.assertions.total() == len(OUT_OF_RANGE)


def test_what_cuda_takes_is_taken(device):
    x = torch.arange(6.0, device=device).view(2, 3)
    x[torch.tensor([0])] = torch.tensor(7.0)
    x.T[2].mul_(torch.tensor(2.0))
    assert copy.deepcopy(x)[torch.tensor([1, 0])].tolist() == [[3, 4, 10], [7, 7, 14]]


def test_gradients_are_the_cpus(device):
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 3))
    moved, x = copy.deepcopy(model).to(device), torch.randn(5, 2, 8)
    for module, inputs in ((model, x), (moved, x.to(device))):
        y = module(inputs)
        (y * y.sin()).sum().backward()
    for ours, theirs in zip(moved.parameters(), model.parameters(), strict=True):
        assert type(ours) is nn.Parameter and ours.grad.device == device
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad, atol=1e-2, rtol=1e-2)


def test_work_is_counted(simulated):
    with second_device.watch() as usage:
        x = torch.ones(8).to(simulated)
        y = (x.view(2, 4).T + 1).double()
        y.sum().item(), x[x > 0], x.cpu()
    assert usage.launches.total() == 8 and usage.syncs.total() == 3 and usage.float64.total() == 2
    assert usage.bytes_to_device.total() == usage.bytes_to_host.total() == 32


def test_memory_runs_out_and_comes_back(simulated):
    with second_device.watch(memory=1000):
        view = torch.zeros(200, device=simulated)[:1]
        with pytest.raises(torch.OutOfMemoryError):
            torch.zeros(100, device=simulated)
        del view
        assert torch.zeros(250, device=simulated).nbytes == 1000


def test_a_triton_kernel_is_one_launch(simulated):
    triton = pytest.importorskip("triton")
    import triton.language as tl

    @triton.jit
    def double(x):
        tl.store(x + tl.arange(0, 4), 2 * tl.load(x + tl.arange(0, 4)))

    x = torch.arange(6.0, device=simulated)
    with second_device.watch() as usage:
        double[(1,)](x[2:])
    assert usage.launches.total() == 1 and not usage.syncs
    assert x.tolist() == [0, 1, 4, 6, 8, 10]


def test_other_tests_never_see_it():
    assert not hasattr(torch, second_device.NAME)
