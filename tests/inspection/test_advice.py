"""Verdicts, and the commands of the advice."""

import dataclasses
import math
import shlex

import export_kit
import pytest
import torch
import zoo

import fxquant as fq
from fxquant.cli import main
from fxquant.cli.recipe import RecipeOptions
from fxquant.inspection.commands import DATA, Request, request_for
from fxquant.numerics.verdicts import verdict_of

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")


def config_of(command):
    """What the command line makes of it."""
    given = main.commands["quantize"].make_context("quantize", shlex.split(command)[2:]).params
    recipe = RecipeOptions(**{field.name: given[field.name] for field in dataclasses.fields(RecipeOptions)})
    return recipe.config(given["format"]), given


@pytest.mark.parametrize(
    ("kl", "error", "verdict"),
    [
        (0.005, 0.9, "negligible"),
        (0.06, None, "noticeable"),
        (math.nan, 0.0, "severe"),
        (None, 0.01, "negligible"),
        (None, 0.5, "severe"),
        (None, None, None),
    ],
)
def test_verdicts(kl, error, verdict):
    assert verdict_of(kl, error) == verdict


@pytest.mark.parametrize(
    "asked",
    [
        *(Request(name) for name in fq.PRESETS),
        Request("w4a16", "mlx", 32, ("rotation", "gptq"), ("-x", "a b; $(c)"), None, False, False),
        Request("w8a8", "onnx", algorithms=(), all_operators=True),
        Request("w3a16", effort="max"),
        Request("fp8", kv_cache="fp8", eager=True),
    ],
    ids=lambda asked: asked.scheme,
)
def test_a_command_gives_the_config_that_it_was_made_of(asked):
    config, given = config_of(request_for(asked.config()).command("-odd name/'x'"))
    assert (
        config == asked.config() and given["model"] == "./-odd name/'x'" and len(given["output"].parts) == 1
    )


def test_a_config_with_rules_of_its_own_has_no_command():
    assert request_for(dataclasses.replace(fq.preset("w4a16"), layer_quant_config={"x": None})) is None


@pytest.mark.parametrize(("data", "source"), [(None, "self"), (zoo.data("llama", 2), "given")])
def test_each_piece_changes_what_it_says_and_costs_what_it_says(data, source, tmp_path):
    model = export_kit.model("wide")
    quantized = fq.quantize(
        model,
        fq.preset("w3a16", algorithms=["gptq"]),
        data,
        **({} if data else {"samples": 2, "seq_len": 16}),
    )
    fq.save(quantized, tmp_path)
    report = fq.inspect(fq.load(tmp_path), model, [export_kit.BATCH])
    assert (report.verdict, report.data_source) == ("severe", source) and len(report.advice) == 4
    for advice in report.advice:
        config, given = config_of(advice.command)
        assert (given["sources"] == (DATA,)) == (source == "given" or advice.reason.startswith("Calibrate"))
        assert advice.command in str(report)
        if advice.config is not None:
            assert config == advice.config
            assert fq.plan(model, config).nbytes - report.nbytes == pytest.approx(
                advice.added_bytes, rel=0.1, abs=300
            )


def test_small_values_are_not_taken_for_scores_that_hardly_moved():
    torch.manual_seed(0)
    model, data = torch.nn.Sequential(torch.nn.Linear(64, 32, bias=False)), [0.01 * torch.randn(64, 64)]
    quantized = fq.quantize(model, fq.preset("w2a16", algorithms=[]), data)
    report = fq.inspect(quantized, model, data)
    assert report.kl < 0.001 and report.verdict == "severe" and report.advice
    assert fq.inspect(quantized, model, data, outputs="scores").verdict == "negligible"
