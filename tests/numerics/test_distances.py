import math

import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from fxquant.numerics.distances import summed_kl


def test_it_equals_the_librarys_divergence():
    got, wanted = torch.randn(2, 3, 5, 11)
    wanted[..., 0] = got[..., 0] = -torch.inf  # a masked class
    expected = kl_divergence(Categorical(logits=wanted), Categorical(logits=got)).sum()
    assert summed_kl(got, wanted) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize("broken", [torch.nan, torch.inf, -torch.inf])
def test_broken_scores_are_infinitely_far(broken):
    got, wanted = torch.randn(2, 4, 7)
    got[1, 2] = broken
    assert summed_kl(got, wanted) == math.inf
