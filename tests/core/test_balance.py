"""Scaling all channels at once, for weights and activations with one scale each."""

import edge_zoo
import kit
import pytest
import torch
import zoo

import fxquant as fq
from fxquant.numerics.balancing import Term, balanced_scales


def uneven():
    """The residual stream's channels differ a thousandfold, which the layers that read it undo."""
    model, scales = edge_zoo.build("residual"), torch.logspace(-1.5, 1.5, 16)
    for norm in (model.stem[1], model.second[1]):
        norm.weight *= scales
        norm.bias *= scales
    model.first[0].weight /= scales.view(-1, 1, 1)
    model.head[2].weight /= scales
    return model


@pytest.mark.parametrize("name", edge_zoo.MODELS)
def test_it_keeps_the_float_function(name):
    model, x = edge_zoo.build(name), edge_zoo.pictures(name)
    quantized = fq.quantize(model, fq.preset("xint8", algorithms=["balance"]), [x])
    outcomes = [event.outcome for event in kit.events(quantized, "balance")]
    assert outcomes == (["skipped"] if name in ("mixed", "patches") else ["changed"])  # and so was not undone


def test_it_reaches_a_residual_stream_which_equalization_cannot(tmp_path):
    model, data = uneven(), edge_zoo.pictures("residual", 64).split(16)
    x = edge_zoo.pictures("residual", 16, seed=1)
    errors = {
        name: zoo.distance(fq.quantize(model, fq.preset("xint8", algorithms=[name]), data)(x), model(x))
        for name in ("cle", "balance")
    }
    assert errors["balance"] < 0.02 and errors["cle"] > 0.1
    fq.save(fq.quantize(model, "xint8", data), tmp_path)
    loaded = fq.load(tmp_path, model=model)
    report = fq.inspect(loaded, reference=model, data=[x])
    assert "balance" in kit.events(loaded, "best_recipe")[0].detail
    assert max(layer.error_alone for layer in report.layers) < 0.1
    assert zoo.distance(loaded.stem(x), model.stem(x)) < 0.1  # its own Python undoes the scales


def test_two_tensors_meet_at_the_optimum_that_calculus_gives():
    """The noise is (8 s)^2 / s^2 + (8 s)^2 + (1 / s)^2 s^2 + (1 / s)^2 near its least, where s^4 = 1 / 64."""
    classes, fixed, ones = torch.tensor([[0, 1]]), torch.tensor([[0]]), torch.ones(1, 2)
    written = Term(classes, fixed, torch.tensor([[[0.01], [8.0]]]), ones, ones[:, :1])
    read = Term(fixed, classes, torch.tensor([[[0.01, 1.0]]]), ones[:, :1], ones)
    scales, share = balanced_scales([written, read], 2)
    assert scales.tolist() == pytest.approx([1, 64**-0.25], rel=0.02)
    assert share == pytest.approx((65 + 16) / 130, rel=0.01)
