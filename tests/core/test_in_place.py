"""Writes to part of a tensor, which capture makes functional."""

import kit
import onnxruntime
import pytest
import torch

from fxquant.backends.onnx import export_program
from fxquant.frontends import capture
from fxquant.models import as_module


def nested_slices(_, x):
    whole = x * 2
    row = whole[:, 0]
    for start in (0, 1):
        row[:, start::3] = whole[:, -1, start::3] + row[:, start::3]
    return whole + 1, row.sum(-1)


def through_the_result(_, x):
    whole = x * 2
    part = whole[:, 1:].mul_(3)
    before = whole + 0
    part.add_(1)
    return whole + before, part + 0


def one_of_two_results(_, x):
    values, indices = x.topk(2)
    values /= values.sum(-1, keepdim=True)
    return values + 0, indices + 0


def beside_another_view(_, x):
    whole = x * 2
    first, second = whole[..., :4], whole[..., 2:]
    first.add_(1)
    return second + 0, whole + 0


@pytest.mark.parametrize(
    "function", [nested_slices, through_the_result, one_of_two_results, beside_another_view]
)
def test_later_readers_see_a_write(function, monkeypatch):
    if function is not beside_another_view:  # the others need no second trace
        monkeypatch.setattr(torch.export.ExportedProgram, "run_decompositions", None)
    model, x = kit.Function(function), torch.rand(3, 4, 6)
    torch.testing.assert_close(as_module(capture(model, torch.rand(2, 4, 6)))(x), model(x))


def test_onnx_runtime_writes_to_slices(tmp_path):
    model, x = kit.Function(nested_slices), torch.rand(3, 5, 7)
    export_program(capture(model, torch.rand(2, 4, 6)), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    results = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(tuple(map(torch.from_numpy, results)), model(x))
