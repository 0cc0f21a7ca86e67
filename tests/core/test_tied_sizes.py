"""Sizes that can change only together, and operators' tests that need no second trace."""

from unittest import mock

import pytest
import torch
import zoo
from kit import Function
from torch import nn
from torch.nn import functional

import fxquant as fq
from fxquant.frontends import capture
from fxquant.frontends.torch import tracing
from fxquant.models import as_module


def joint_call(image, text, image_places, text_places):
    return (
        torch.randn(2, image, 8),
        torch.randn(2, text, 8),
        torch.randn(image_places, 8),
        torch.randn(text_places, 8),
    )


@pytest.mark.parametrize("text", [6, 10])
def test_lengths_that_only_their_sum_ties_stay_free(text):
    model = Function(lambda m, a, b, p, q: m.fc(torch.cat([a, b], 1) + torch.cat([p, q])), fc=nn.Linear(8, 8))
    module = as_module(capture(model, joint_call(10, text, 10, text)))
    for sizes in ((40, 6, 40, 6), (3, 21, 3, 21), (5, 5, 8, 2)):
        assert zoo.error(module, model, joint_call(*sizes)) < 1e-6
    with pytest.raises(fq.InputError):
        module(*joint_call(5, 5, 5, 4))


def test_an_operators_order_of_strides_costs_no_trace():
    def forward(m, x):
        x = m.down(x)
        x = x + m.fc(x.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape)
        return m.out(functional.interpolate(x.contiguous(), scale_factor=2.0))

    model = Function(forward, down=nn.Conv2d(3, 8, 3, 2, 1), fc=nn.Linear(8, 8), out=nn.Conv2d(8, 3, 1))
    with mock.patch.object(tracing, "export", wraps=tracing.export) as export:
        module = as_module(capture(model, torch.randn(2, 3, 8, 8)))
    assert export.call_count == 1
    assert all(zoo.error(module, model, torch.randn(1, 3, *size)) < 1e-5 for size in ((2, 9), (9, 1), (2, 2)))
