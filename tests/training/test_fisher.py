"""Rounding that knows what the model's output makes of each token and each row."""

import types

import kit
import pytest
import torch
import zoo
from torch import nn

import fxquant as fq
from fxquant.calibration import backprop
from fxquant.calibration.fisher import Fisher
from fxquant.ir.interpreter import Interpreter
from fxquant.numerics.fisher import TURNS, OutputFisher, RowFeedback
from fxquant.numerics.moments import Moments
from fxquant.runs import progress

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")


def refit(scheme, *, fisher, **options):
    return fq.preset(scheme, algorithms=[fq.RefitConfig(fisher=fisher)], **options)


def naive_matrix(gradients, size):
    whole = sum(torch.outer(g, g) / g.norm() for g in gradients if g.any())
    block = torch.arange(len(whole)) // size
    return whole * (block == block[:, None])


def test_the_blocks_are_those_of_the_summed_outer_products():
    gradients = torch.cat([torch.randn(30, 11), torch.zeros(1, 11)])
    fisher = OutputFisher.zeros(11, 4)
    for part in gradients.split(16):
        fisher.add(part)
    torch.testing.assert_close(fisher.times(torch.eye(11)), naive_matrix(gradients, 4))


def test_the_weighed_error_is_that_of_each_token_in_turn():
    x, miss, change, shift = torch.randn(40, 6), torch.randn(40, 5), torch.randn(5, 6), torch.randn(5)
    moments, fisher = Moments.zeros(change[None]), OutputFisher.zeros(5, 8)
    moments.add(x[None], miss[None])
    fisher.add(gradients := torch.randn(9, 5))
    matrix = naive_matrix(gradients, 8)
    wanted = sum(e @ matrix @ e for e in x @ change.T + shift - miss) - sum(e @ matrix @ e for e in miss)
    assert moments.error(change[None], shift[None, :, None], fisher) == pytest.approx(float(wanted), rel=1e-4)


@pytest.mark.parametrize("rows", [3, 64, 70])
def test_every_row_has_one_turn_and_later_ones_cancel_what_the_output_sees(rows):
    fisher = OutputFisher.zeros(rows, 64)
    fisher.add(torch.randn(200, 1 + rows // 16) @ torch.randn(1 + rows // 16, rows))
    steps = torch.logspace(-0.5, 0.5, rows)[:, None]
    feedback, weight = RowFeedback([fisher], [steps[:, 0] ** 2]), 10 * torch.randn(rows, 500)
    assert sorted(torch.cat([feedback.rows(turn) for turn in range(TURNS)]).tolist()) == list(range(rows))
    target, errors = weight.clone(), weight.clone()
    for turn in range(TURNS):
        feedback.carry(turn, errors, target)
        own = feedback.rows(turn)
        errors[own] -= (target[own] / steps[own]).round() * steps[own]
    nearest = weight - (weight / steps).round() * steps
    assert (fisher.times(errors) * errors).sum() < 0.9 * (fisher.times(nearest) * nearest).sum()


@pytest.mark.parametrize("scheme", ["w4a16", "w3a16", "mxfp4"])
@pytest.mark.parametrize("kind", ["linear", "conv"])
def test_a_layer_whose_outputs_are_read_in_few_directions_loses_far_less(scheme, kind):
    layer = (lambda a, b: nn.Conv1d(a, b, 1)) if kind == "conv" else nn.Linear
    model = nn.Sequential(layer(64, 64), layer(64, 3))
    *data, test = torch.randn(9, 64, 64, 4) if kind == "conv" else torch.randn(9, 256, 64)
    plain, aware = (
        zoo.error(fq.quantize(model, refit(scheme, fisher=on, exclude="1"), data), model, test)
        for on in (False, True)
    )
    assert aware < 0.8 * plain


def test_the_token_that_the_output_rests_on_is_kept_exact():
    weights = torch.cat([torch.full((1, 1), 100.0), torch.ones(63, 1)])
    model = kit.Function(lambda self, x: self.layer(x) * weights, layer=nn.Linear(64, 64, bias=False))
    batches = torch.randn(9, 4, 64, 64)
    batches[:, :, 0] = torch.randn(64)
    *data, test = batches
    plain, aware = (
        zoo.error(fq.quantize(model, refit("w3a16", fisher=on), data), model, test) for on in (False, True)
    )
    assert aware < 0.5 * plain


@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_blocks_that_run_again_give_the_same_gradients(name, monkeypatch):
    config, runs, run_calls = refit("w4a16", fisher=True), [], Interpreter.run_calls
    monkeypatch.setattr(backprop.QuickInterpreter, "run_calls", lambda *a: (runs.append(a), run_calls(*a))[1])
    roomy, count = kit.quantize(name, config), len(runs)
    monkeypatch.setattr(backprop, "memory_budget", lambda is_paged: 0)
    assert kit.same_codes(kit.quantize(name, config), roomy)
    assert len(runs) > 2.3 * count


def test_the_time_left_for_the_blocks_does_not_count_the_gradients(monkeypatch, caplog):
    hours, measure = [], Fisher._measure
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: 3600.0 * len(hours)))
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    monkeypatch.setattr(Fisher, "_measure", lambda *args: hours.append(measure(*args)))
    with caplog.at_level("INFO", logger="fxquant"):
        kit.quantize("llama", refit("w4a16", fisher=True), zoo.data("llama", 4))
    lines = [message for message in caplog.messages if message.startswith("Solving blocks")]
    assert len(hours) == 1 and lines and all(line.endswith("about 00:00 left") for line in lines)
