"""Distillation, and the efforts."""

import copy
import dataclasses

import kit
import pytest
import torch
import zoo
from click.testing import CliRunner
from torch import nn

import fxquant as fq
from fxquant.calibration import backprop
from fxquant.calibration.validation import distance
from fxquant.cli import main
from fxquant.compat import torch_api
from fxquant.numerics import products

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")


def unseen(name):
    return zoo.batch(name, size=32, seed=7)


def outcome(quantized):
    (event,) = kit.events(quantized, "distill")
    return event.outcome


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("llama", "w3a16"),
        ("gpt2", "gguf-q4_1"),
        ("mixtral", "w2a16"),
        ("bert", "w3a16"),
        ("t5", "w3a16"),
        ("resnet", "w3a16"),
        ("depthwise", "w4a8"),
    ],
)
def test_it_lowers_the_error_on_unseen_data_and_leaves_the_codes(name, scheme, tmp_path):
    data = zoo.data(name, 8, size=8)
    plain, trained = (kit.quantize(name, fq.preset(scheme, algorithms=a), data) for a in ([], ["distill"]))
    before, after = (zoo.error(x, zoo.model(name), unseen(name)) for x in (plain, trained))
    assert after < 0.98 * before and outcome(trained) == "changed"
    for layer, codes in kit.weights(trained).items():
        assert torch.equal(codes.packed, kit.weights(plain)[layer].packed)
    assert trained.program.weights.keys() == plain.program.weights.keys()
    assert all(x.dtype is plain.program.weights[key].dtype for key, x in trained.program.weights.items())
    fq.save(trained, tmp_path)
    assert zoo.error(fq.load(tmp_path), trained, unseen(name)) == 0


@pytest.mark.parametrize("is_scores", [True, False])
def test_the_gradient_is_that_of_the_distance_by_which_it_is_judged(is_scores):
    blockwise = backprop.Blockwise(kit.prepare("llama" if is_scores else "bert", "w4a16").source)
    got, wanted = torch.randn(2, 3, 5, dtype=torch.float64), torch.randn(2, 3, 5)
    (gradient,), move = blockwise.gradients([got], [wanted]), 1e-2 * torch.randn(2, 3, 5)
    ends = [distance(got + sign * move, wanted, is_scores=is_scores) for sign in (1, -1)]
    factor = 6 if is_scores else 15
    assert float((gradient * move).sum()) == pytest.approx(factor * (ends[0] - ends[1]) / 2, rel=0.01)


def test_training_that_does_harm_is_undone():
    harmful = fq.preset("w4a16", algorithms=["refit", fq.DistillConfig(learning_rate=30)])
    undone, plain = (kit.quantize("gpt2", x) for x in (harmful, fq.preset("w4a16", algorithms=["refit"])))
    assert outcome(undone) == "skipped" and zoo.error(undone, plain, unseen("gpt2")) == 0


def test_the_teacher_has_the_biases_from_before_their_correction():
    prepared, seen = kit.prepare("bert", fq.preset("w2a16", algorithms=["refit"])), {}
    fq.convert(fq.calibrate(prepared, zoo.data("bert")), after_pass=lambda n, p: seen.update({n: p.copy()}))
    corrected, teacher = seen["refit"].weights, seen["refit"].uncorrected().weights
    assert any(not torch.equal(x, corrected[name]) for name, x in teacher.items())
    assert all(torch.equal(x, prepared.source.weights[name]) for name, x in teacher.items())


def test_one_sample_cannot_be_judged_and_no_data_is_refused():
    model, config = nn.Linear(64, 8), fq.preset("w4a16", algorithms=["distill"])
    with pytest.warns(fq.FxQuantWarning, match="too few samples"):
        fq.quantize(model, config, [torch.randn(1, 64)])
    with pytest.raises(fq.DataError, match="distill learns from data"):
        fq.quantize(model, config, example_inputs=torch.randn(2, 64))
    with pytest.raises(fq.ConfigError, match="needs a graph"):
        fq.quantize(model, kit.eager(config), [torch.randn(2, 64)])


@pytest.mark.parametrize(
    ("name", "algorithms"),
    [("llama", []), ("gemma", ["smoothquant"]), ("gpt2", ["smoothquant"]), ("llama", ["rotation"])],
)
def test_the_models_own_python_has_the_trained_norms(name, algorithms):
    model = zoo.build(name)
    untouched, config = copy.deepcopy(model), fq.preset("w3a16", algorithms=[*algorithms, "distill"])
    quantized, batch = fq.quantize(model, config, zoo.data(name, 8, size=8)), unseen(name)
    assert outcome(quantized) == "changed" and zoo.error(model, untouched, batch) == 0
    in_python = zoo.logits(quantized, batch | {"output_hidden_states": True})
    assert zoo.distance(in_python, zoo.logits(quantized, batch)) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_products_in_16_bits_train_too(dtype, monkeypatch):
    monkeypatch.setattr(products, "_LEAST_WORK", 1)
    monkeypatch.setattr(torch_api, "multiplies_bfloat16", lambda device: True)
    model, data = zoo.build("gpt2", dtype), zoo.data("gpt2", 8, size=8)
    usual, best = (fq.quantize(model, fq.preset("w2a16", effort=e), data) for e in ("default", "max"))
    assert zoo.error(best, model, unseen("gpt2")) < 0.95 * zoo.error(usual, model, unseen("gpt2"))


@pytest.mark.parametrize("scheme", ["w3a16", "w4a4", "mxfp4"])
def test_more_effort_loses_less(scheme):
    data = zoo.data("llama", 12, size=40)
    configs = [kit.plain(scheme), *(fq.preset(scheme, effort=e) for e in ("fast", "default", "max"))]
    results = [kit.quantize("llama", config, data) for config in configs]
    errors = [zoo.error(quantized, zoo.model("llama"), unseen("llama")) for quantized in results]
    assert errors == sorted(set(errors), reverse=True)
    assert any("takes 4 of the 12 batches" in event.detail for event in kit.events(results[1]))


@pytest.mark.parametrize("scheme", fq.PRESETS)
def test_every_preset_takes_every_effort(scheme):
    model = nn.Sequential(nn.Linear(256, 16), nn.LayerNorm(16), nn.Linear(16, 4))
    *data, test = torch.randn(6, 4, 256) @ (torch.randn(256, 256) * torch.logspace(0, -2, 256)[:, None])
    usual = zoo.error(fq.quantize(model, fq.preset(scheme, exclude="2"), data), model, test)
    for effort in ("fast", "max"):
        config = fq.preset(scheme, effort=effort, exclude="2")
        assert fq.Config.from_json(config.to_json()) == config
        assert zoo.error(fq.quantize(model, config, data), model, test) < 1.5 * usual


@pytest.mark.parametrize(("length", "count"), [(512, 8), (300, 14), (16, 32)])
def test_the_least_effort_writes_little_more_text_than_it_takes(length, count):
    model = zoo.build("llama")
    model.config.max_position_embeddings = 512
    quantized = fq.quantize(model, fq.preset("w4a16", effort="fast"), seq_len=length)
    assert any(f"wrote {count} windows of {length}" in event.detail for event in kit.events(quantized))


def test_an_effort_that_would_change_nothing_is_refused():
    with pytest.raises(fq.ConfigError, match="'fast', 'default', 'max'"):
        fq.preset("w4a16", effort="high")
    with pytest.raises(fq.ConfigError, match="own algorithms"):
        fq.preset("w4a16", effort="max", algorithms=["gptq"])
    with pytest.raises(fq.ConfigError, match="own algorithms"):
        fq.prepare(nn.Linear(4, 4), dataclasses.replace(kit.plain("w4a16"), effort="fast"), torch.ones(2, 4))


def test_eager_mode_says_what_the_most_effort_lacks():
    config = fq.preset("w4a16", effort="max", eager=True)
    quantized = fq.quantize(nn.Sequential(nn.Linear(64, 8)), config, list(torch.randn(4, 32, 64)))
    assert any("need a graph" in event.detail for event in kit.events(quantized, outcome="fallback"))


def test_regions_are_distilled_and_judged_on_the_models_output():
    def forward(self, x):
        return self.second(torch.from_numpy(self.first(x).detach().numpy()))

    def block():
        return nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64))

    model = kit.Function(forward, first=block(), second=block())
    *data, test = torch.randn(9, 64, 8) @ torch.randn(8, 64)
    plain, trained = (fq.quantize(model, fq.preset("w3a16", algorithms=a), data) for a in ([], ["distill"]))
    assert zoo.error(trained, model, test) < 0.95 * zoo.error(plain, model, test)
    best = fq.quantize(model, fq.preset("w3a16", effort="max"), data)
    assert len(kit.events(best, "distill")) == 2


def test_the_plan_has_a_time_for_each_effort():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(4)))
    example = torch.zeros(2, 4096)
    plan = fq.plan(model, fq.preset("w4a16", effort="max"), example)
    assert plan.recipe == ("refit", "distill") and "at fast effort" in str(plan)
    assert plan.seconds["fast"] < plan.seconds["default"] < plan.seconds["max"]
    assert fq.plan(model, "w4a16", example, calibration_tokens=10**6).seconds["default"] > plan.seconds["max"]
    (seconds,) = fq.plan(model, kit.plain("w4a16"), example).seconds.values()
    assert seconds < plan.seconds["fast"]


def test_a_model_without_gradients_is_solved_all_the_same():
    model = kit.Function(
        lambda self, x: torch.special.zeta(self.layer(x).abs() + 2, 1), layer=nn.Linear(64, 8)
    )
    *data, test = torch.randn(9, 64, 8) @ torch.randn(8, 64)
    with pytest.warns(fq.FxQuantWarning, match="gradients fail"):
        best = fq.quantize(model, fq.preset("w4a16", effort="max"), data)
    assert {event.step for event in kit.events(best, outcome="fallback")} == {"refit", "distill"}
    assert zoo.error(best, model, test) < zoo.error(fq.quantize(model, kit.plain("w4a16"), data), model, test)


def test_a_weight_that_two_regions_share_stays_tied():
    def forward(self, ids):
        return self.second(torch.from_numpy(self.first(ids).detach().numpy()))

    first = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 64))
    second = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 50, bias=False))
    second[2].weight = first[0].weight
    model, config = (
        kit.Function(forward, first=first, second=second),
        fq.preset("w3a16", algorithms=["distill"]),
    )
    quantized = fq.quantize(model, config, list(torch.randint(50, (8, 8, 16))))
    codes = kit.weights(quantized)
    assert kit.events(quantized, "distill", "changed")
    assert torch.equal(codes["first.0"].dequantize(), codes["second.2"].dequantize())


def test_the_command_line_takes_an_effort(tmp_path):
    zoo.model("llama").save_pretrained(tmp_path / "model")
    words = [
        "quantize",
        tmp_path / "model",
        "--effort",
        "max",
        "--samples",
        8,
        "--seq-len",
        32,
        "-o",
        tmp_path / "out",
    ]
    result = CliRunner().invoke(main, list(map(str, words)))
    assert result.exit_code == 0, result.output
    assert kit.events(fq.load(tmp_path / "out"), "distill")
