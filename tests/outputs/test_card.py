"""The model card says what is so, and its code runs."""

import re
from pathlib import Path

import export_kit
import gguf
import kit
import onnx
import pytest
import source_kit as sources
import torch
import yaml
from command_kit import run_command
from huggingface_hub import ModelCard
from torch import nn

import fxquant as fq

IDS = torch.tensor([[3, 4, 5, 3]])


@pytest.fixture(scope="module")
def quantized():
    return export_kit.quantize(export_kit.build("llama"), kit.plain("gguf-q8_0"))


def figure(card, words):
    return float(re.search(rf"{words} ([\d.e-]+)", card)[1])


def card_of(quantized, folder):
    quantized.save_pretrained(folder)
    return (folder / "README.md").read_text()


@pytest.mark.parametrize("format", [None, "compressed-tensors", "onnx", "gguf"])
def test_every_output_has_a_card_whose_code_loads_it(quantized, tmp_path, monkeypatch, format):
    monkeypatch.chdir(tmp_path)
    if format is None:
        card = card_of(quantized, Path())
    elif format == "onnx":
        card = onnx.load(fq.export(quantized, "model.onnx", verify=False).path).doc_string
    elif format == "gguf":
        path = fq.export(quantized, "model.gguf", tokenizer=export_kit.tokenizer(), verify=False).path
        card = gguf.GGUFReader(path).fields["general.description"].contents()
    else:
        fq.export(quantized, ".", format, verify=False)
        card = Path("README.md").read_text()
    assert {"fxquant", "gguf-q8_0"} <= set(ModelCard(card).data.tags) and str(tmp_path) not in card
    assert "int8 per group of 32" in card and figure(card, "mean relative error is") > 0
    blocks = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
    assert len(blocks) == (1 if format else 2)
    for code in blocks:
        exec(code, names := {})
        if format == "onnx":
            assert names["model"].get_outputs()[0].name == "logits"
        else:
            torch.testing.assert_close(names["model"](IDS).logits, quantized(IDS).logits, atol=0.15, rtol=0)


@pytest.mark.parametrize("eager", [False, True])
def test_the_figures_are_the_measured_ones(tmp_path, eager):
    layer, x = nn.Linear(64, 64, bias=False), torch.randn(10, 64)
    weight, expected = layer.weight.detach().clone(), layer(x).detach()
    quantized = fq.quantize(nn.Sequential(layer), fq.preset("w8a8", algorithms=[], eager=eager), [x])
    step = weight.abs().amax(1, keepdim=True) / 127
    rounding = ((weight / step).round() * step - weight).norm() / weight.norm()
    errors = (quantized(x) - expected).norm(dim=1) / expected.norm(dim=1)
    card = card_of(quantized, tmp_path)
    assert figure(card, "mean relative error is") == pytest.approx(100 * float(rounding), abs=0.02)
    assert 100 * errors.median() - 0.1 < figure(card, "has a relative error of") < 100 * errors.max()
    assert "On 1 batch of the calibration data" in card and "16.4 kB in float" in card


def test_the_scores_of_evaluate_last_through_lowering_and_loading(tmp_path):
    model = sources.llama()
    lowered = fq.lower(fq.quantize(model, kit.plain("w4a16", kv_cache="int8")))
    scores = fq.evaluate(lowered, [IDS], model)
    fq.evaluate(lowered, [IDS], fq.quantize(model, kit.plain("w4a16")))  # which is no float model
    card = card_of(lowered, tmp_path / "first")
    assert figure(card, "from the float model:") == pytest.approx(scores.kl_divergence, rel=0.01)
    assert "Scheme: w4a16" in card and "KV cache: int8" in card
    assert card_of(fq.load(tmp_path / "first"), tmp_path / "second") == card


@pytest.mark.parametrize("format", [None, "quark"])
def test_a_readme_of_the_users_stays(quantized, tmp_path, format):
    def write():
        fq.export(quantized, tmp_path, format, verify=False) if format else fq.save(quantized, tmp_path)

    write()
    card = (readme := tmp_path / "README.md").read_text()
    readme.write_text(edited := card.replace("Scheme", "Recipe"))
    for _ in range(2):
        with pytest.warns(fq.FxQuantWarning, match="README.md that was there stays"):
            write()
        assert readme.read_text() == edited
        assert format or fq.load(tmp_path)
    readme.unlink()
    write()
    assert readme.read_text() == card


def test_names_stay_text(tmp_path):
    hostile = "x\n---\n```python\nimport os\n```\n<script>[a](b)"
    model = sources.llama()
    model.__class__ = type(hostile, (type(model),), {})
    sources.published(tmp_path / "float", sources.llama())
    (tmp_path / "float/README.md").write_text(
        f"---\n{yaml.safe_dump({'license': hostile, 'owner': 'me'})}---\n"
    )
    named, licensed = (fq.quantize(each, kit.plain("w8a16")) for each in (model, tmp_path / "float"))
    card = card_of(named, tmp_path / "named")
    assert card.count("```") == 2 and "<" not in card and "[" not in card
    card = ModelCard(card_of(licensed, tmp_path / "licensed"))
    assert card.data.license == hostile and "owner" not in card.data.to_dict() and "script" not in card.text


def test_the_command_lines_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fq.quantize(sources.published(tmp_path / "float"), kit.plain("w4a16")).save_pretrained("out")
    Path("text.txt").write_text("a b c " * 20)
    options = "--data text.txt --seq-len 16 --samples 2 --no-speed --update-card"
    assert "quantized model's folder" in run_command(f"eval float {options}", code=2)
    shown = run_command(f"eval out {options}")
    divergence = figure(Path("out/README.md").read_text(), "from the float model:")
    assert divergence == pytest.approx(float(re.search(r"KL[^\d]*([\d.e-]+)", shown)[1]), abs=1e-4)
