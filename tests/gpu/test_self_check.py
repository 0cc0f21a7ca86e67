"""A kernel is checked once on each device, and one that fails is replaced with a warning."""

import pytest
import torch
import triton_kit

import fxquant as fq
from fxquant import triton_kernels


def test_a_kernel_is_checked_once_for_each_variant():
    checked = []
    with triton_kit.kernels_on():
        for variant in (4, 8, 4):
            assert triton_kernels.works("k", triton_kit.DEVICE, variant, lambda: not checked.append(1))
    assert len(checked) == 2


@pytest.mark.parametrize(
    ("trial", "cause"), [(lambda: False, "differ"), (lambda: 1 / 0, "ZeroDivisionError")]
)
def test_a_failure_is_told_once(trial, cause):
    with triton_kit.kernels_on(), pytest.warns(fq.FxQuantWarning, match=cause) as told:
        assert not any(triton_kernels.works("k", triton_kit.DEVICE, None, trial) for _ in range(2))
    assert len(told) == 1


def test_no_kernel_is_tried_on_a_cpu():
    assert not triton_kernels.works("k", torch.device("cpu"), None, pytest.fail)
