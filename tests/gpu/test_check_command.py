"""benchmarks/gpu_check.py must tell a sound device from a faulty one, and outlive any part."""

import functools
import importlib
import multiprocessing
import os
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from triton_kit import DEVICE

import fxquant as fq


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    with mock.patch.dict(os.environ):
        yield importlib.import_module("gpu_check")


@pytest.mark.parametrize(("factor", "passes"), [(1.0, True), (1.1, False)])
def test_a_wrong_lowering_fails_its_recipe(gpu_check, monkeypatch, factor, passes):
    lower = fq.lower
    monkeypatch.setattr(fq, "lower", lambda model: lambda x: lower(model)(x) * factor)
    monkeypatch.setattr(gpu_check.gpu_recipes, "_LENGTHS", (1,))
    assert gpu_check.gpu_recipes.check("convolutions", DEVICE)["passed"] is passes


@pytest.mark.parametrize(
    ("part", "seconds", "error"),
    [
        (functools.partial(int, "x"), 60, "ValueError"),
        (functools.partial(os._exit, 3), 60, "died"),
        (functools.partial(time.sleep, 60), 0.1, "ran out"),
    ],
)
def test_a_part_that_breaks_is_recorded(gpu_check, monkeypatch, part, seconds, error):
    monkeypatch.setattr(gpu_check, "_processes", multiprocessing.get_context("fork"))
    result = gpu_check.run(part, time.monotonic() + seconds)
    assert not result["passed"] and error in result["error"]
