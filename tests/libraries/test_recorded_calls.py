"""`fq.record_calls`."""

import collections
import itertools

import pytest
import torch
from torch import nn

import fxquant as fq


class Denoiser(nn.Module):
    def forward(self, sample, timestep, prompt=None):
        return sample.add_(1)


def recorded(prompts, timesteps, limit):
    model, largest = Denoiser(), 0
    with fq.record_calls(model, limit) as calls:
        for prompt, timestep in itertools.product(range(prompts), timesteps):
            model(torch.zeros(1), timestep, prompt=prompt)
            largest = max(largest, len(calls))
    model(torch.zeros(1), -1)
    assert largest == len(calls) == limit
    assert all(call["sample"] == 0 for call in calls)
    return calls


def test_many_prompts_share_the_timesteps_evenly():
    calls = recorded(50, torch.arange(900, -1, -100), limit=40)
    assert collections.Counter(int(call["timestep"]) for call in calls) == dict.fromkeys(
        range(0, 1000, 100), 4
    )
    halves = collections.Counter(call["prompt"] // 25 for call in calls)
    assert min(halves[0], halves[1]) >= 12


def test_many_timesteps_are_thinned_evenly_and_keep_their_ends():
    kept = sorted(call["timestep"] for call in recorded(2, range(999, -1, -1), limit=21))
    assert (kept[0], kept[-1]) == (0, 999)
    assert max(b - a for a, b in itertools.pairwise(kept)) <= 100  # twice an even spread's


def test_any_modules_calls_are_data():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    with fq.record_calls(model[1]) as calls:
        model(x := torch.randn(4, 8))
    assert torch.equal(calls[0][0], model[0](x))


def test_bad_arguments_are_named():
    with pytest.raises(fq.ConfigError, match="at least 2"), fq.record_calls(Denoiser(), 0):
        pass
    with pytest.raises(fq.InputError, match=r"pipe\.unet"), fq.record_calls("pipe"):
        pass
