"""TF32 and sums in 16 bits are off while fxquant computes, and the user's settings come back."""

import contextlib
import threading

import pytest
import torch
from torch import nn

import fxquant as fq
from fxquant.compat.precision import full_precision

BACKENDS, MATMUL, CUDNN = torch.backends, torch.backends.cuda.matmul, torch.backends.cudnn
OPERATORS = (MATMUL, CUDNN.conv, CUDNN.rnn, BACKENDS.mkldnn.matmul, BACKENDS.mkldnn.conv)
SHORT_SUMS = (
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)
CHOICES = {
    "the defaults": lambda: None,
    "the old flags": lambda: (setattr(MATMUL, "allow_tf32", True), setattr(CUDNN, "allow_tf32", False)),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "everywhere": lambda: setattr(BACKENDS, "fp32_precision", "tf32"),
    "by operator": lambda: (
        setattr(MATMUL, "fp32_precision", "tf32"),
        setattr(CUDNN.rnn, "fp32_precision", "ieee"),
    ),
    "short sums": lambda: (
        setattr(MATMUL, SHORT_SUMS[0], (False, False)),
        setattr(MATMUL, SHORT_SUMS[2], True),
    ),
}


def settings():
    """All that a user can read. The old API refuses to answer where the new one has set something else."""
    old = []
    for read in (lambda: MATMUL.allow_tf32, lambda: CUDNN.allow_tf32, torch.get_float32_matmul_precision):
        old.append("refused")
        with contextlib.suppress(RuntimeError):
            old[-1] = read()
    new = [place.fp32_precision for place in (*OPERATORS, BACKENDS, CUDNN)]
    return (
        old,
        new,
        [getattr(MATMUL, name) for name in SHORT_SUMS],
        getattr(MATMUL, f"{SHORT_SUMS[0]}_split_k"),
    )


@pytest.fixture(autouse=True)
def own_settings():
    """Each test starts from PyTorch's defaults, and leaves them."""
    from fxquant.compat import precision

    with contextlib.ExitStack() as undo:
        precision._without_tf32(undo)
        precision._without_short_sums(undo)
        CUDNN.allow_tf32 = MATMUL.allow_bf16_reduced_precision_reduction = True
        MATMUL.fp32_precision = "none"
        yield


@pytest.mark.parametrize("choice", CHOICES)
def test_a_run_is_in_full_precision_and_leaves_the_settings(choice):
    model, seen = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).eval(), []
    CHOICES[choice]()
    before = settings()
    fq.quantize(model, "w8a8", [torch.randn(2, 3, 8, 8)], after_pass=lambda *_: seen.append(settings()))
    assert seen and settings() == before
    for old, new, sums, _ in seen:
        assert old == [False, False, "highest"] and set(new) <= {"none", "ieee"} and not any(sums)


def test_what_was_inherited_still_is_afterwards_even_after_an_error():
    BACKENDS.fp32_precision = "tf32"
    with pytest.raises(fq.ConfigError):
        fq.prepare(nn.Linear(4, 4), "no such preset")
    assert MATMUL.fp32_precision == "tf32"
    BACKENDS.fp32_precision = "ieee"
    assert MATMUL.fp32_precision == "ieee"


def test_the_last_thread_to_leave_restores_them():
    before, entered, may_leave = settings(), threading.Event(), threading.Event()
    thread = threading.Thread(target=full_precision()(lambda: (entered.set(), may_leave.wait())))
    with full_precision():
        thread.start()
        entered.wait()
    is_allowed = CUDNN.allow_tf32
    may_leave.set()
    thread.join()
    assert not is_allowed and settings() == before
