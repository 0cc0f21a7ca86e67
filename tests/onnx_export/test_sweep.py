"""A seeded share of PyTorch's own operator samples, through the benchmark that runs them all."""

import collections
import importlib
import sys
from pathlib import Path

import pytest
import torch

from fxquant.backends.onnx.translation import RULES

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the sweep forks")


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("operator_sweep")


def test_no_sample_is_silently_wrong(tool):
    outcomes = dict(tool.sweep(share=0.05, seed=0, most=4))
    assert not {name: outcome for name, outcome in outcomes.items() if outcome.kind == "WRONG"}
    assert (
        collections.Counter(outcome.kind for outcome in outcomes.values())["agrees"] > 0.8 * len(outcomes) > 0
    )


def test_a_wrong_rule_does_not_pass_for_agreement(tool, monkeypatch):
    monkeypatch.setitem(RULES, torch.ops.aten.sin.default, lambda call, x: x.then("Sin") * 1.01)
    ((_, outcome),) = tool.sweep("^sin$")
    assert outcome.kind == "refused" and "failed its check" in outcome.detail
