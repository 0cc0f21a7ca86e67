"""Codes that move after they were solved."""

import kit
import pytest
import torch
import zoo
from torch import nn

import fxquant as fq
from fxquant.calibration import block_tuning
from fxquant.numerics import formats
from fxquant.numerics.grid import Grid
from fxquant.numerics.moving_codes import MovingCodes
from fxquant.numerics.tensor import QuantizedTensor

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")


def refit(scheme, steps, **options):
    return fq.preset(scheme, algorithms=[fq.RefitConfig(steps=steps, **options)])


def tunings(quantized):
    return [event for event in kit.events(quantized, "refit") if "tun" in event.detail]


def sparse_block(layer=nn.Linear, mix=lambda x: x, axis=-1):
    """Each kind of token has hidden channels of its own. The layer after it sets the block apart."""

    def forward(self, x):
        is_on = torch.cat([x.narrow(axis, 0, 8)] * 8, dim=axis)
        x = x + self.down(mix(self.up(x) * is_on))
        return x + self.last(x) / 100

    return kit.Function(forward, up=layer(64, 64), down=layer(64, 64), last=layer(64, 64))


def clustered(*shape):
    """Tokens of eight kinds, which their first channels tell. Each kind spans few directions, and all span many."""
    kinds = torch.randint(8, shape)
    spread = (torch.randn(*shape, 1, 12) @ torch.randn(8, 12, 56)[kinds])[..., 0, :]
    return torch.cat([nn.functional.one_hot(kinds, 8), spread / 4], dim=-1)


@pytest.mark.parametrize(
    "grid",
    ["uint2 symmetric=False", "int4 signed_scale=True", "iq4 signed_scale=True", "fp4 scale_type=pof2"],
)
def test_codes_start_as_they_were_solved_and_move_one_level_downhill(grid):
    grid, weight = Grid.parse(f"{grid} scope=group axes=1 group_size=32"), torch.randn(8, 64)
    start = QuantizedTensor.from_float(weight, grid)
    moving = MovingCodes(start, weight + 3 * torch.randn(8, 64))
    assert torch.equal(moving.weight(), start.dequantize())
    gradient = torch.randn(8, 64).sign()
    moving.set_gradient(gradient.clone())
    moving.positions -= moving.positions.grad
    result = moving.result()
    assert torch.equal(moving.weight(), result.dequantize()) and result.params.equals(start.params)
    assert ((result.dequantize() - start.dequantize()) * gradient <= 0).all()
    levels = [formats.decode(x.codes(), grid.format) for x in (start, result)]
    table = torch.cat(levels).unique()
    steps = (torch.searchsorted(table, levels[0]) - torch.searchsorted(table, levels[1])).abs()
    assert steps.max() == 1 and steps.float().mean() > 0.6


@pytest.mark.parametrize("scheme, kind", [("w2a16", "tokens"), ("gguf-mxfp4", "tokens"), ("w3a16", "images")])
def test_a_block_loses_less_on_unseen_data_in_the_same_bytes(scheme, kind):
    model, batches = sparse_block(), clustered(21, 16, 16)
    if kind == "images":
        model, batches = sparse_block(lambda a, b: nn.Conv1d(a, b, 1), axis=1), batches.mT
    *data, test = batches
    solved, tuned = (fq.quantize(model, refit(scheme, steps), data) for steps in (0, 80))
    assert [event.outcome for event in tunings(tuned)] == ["changed"]
    assert zoo.error(tuned, model, test) < 0.98 * zoo.error(solved, model, test)
    assert kit.weights(tuned)["up"].params.equals(kit.weights(solved)["up"].params)


def test_tuning_that_does_harm_is_undone(monkeypatch):
    monkeypatch.setattr(block_tuning, "_LEARNING_RATE", 30.0)
    model, data = sparse_block(), list(clustered(8, 2, 64))
    solved, undone = (fq.quantize(model, refit("w3a16", steps), data) for steps in (0, 10))
    assert "undone" in tunings(undone)[0].detail and kit.same_codes(solved, undone)


def test_a_block_that_mixes_tokens_is_tuned_on_whole_samples():
    model, (*data, test) = sparse_block(mix=lambda x: x + x.roll(1, dims=1) / 2), clustered(21, 16, 16)
    solved, tuned = (fq.quantize(model, refit("w2a16", steps), data) for steps in (0, 80))
    assert zoo.error(tuned, model, test) < 0.98 * zoo.error(solved, model, test)
    uneven = fq.quantize(model, refit("w2a16", 5), [*data[:3], test[:, :9]])
    assert "differ in size" in tunings(uneven)[0].detail


def test_attention_is_left_as_it_was_solved_and_said_to_be():
    events = tunings(kit.quantize("llama", refit("w2a16", 8, fisher=True), zoo.data("llama", 8, size=8)))
    assert all(("not tuned" in event.detail) == ("q_proj" in event.subject) for event in events)
    assert {"q_proj" in event.subject for event in events} == {True, False}


def test_it_works_in_inference_mode_and_is_refused_in_eager_mode():
    model, data = sparse_block(), list(clustered(20, 4, 64))
    with torch.inference_mode():
        inside = fq.quantize(model, refit("w2a16", 80), data)
    assert kit.same_codes(inside, fq.quantize(model, refit("w2a16", 80), data))
    assert tunings(inside)[0].outcome == "changed"
    with pytest.raises(fq.ConfigError, match="needs a graph"):
        fq.quantize(model, kit.eager(refit("w2a16", 80)), data)
