"""--json, the gate, and commands that run as they are printed."""

import json
import shlex
from unittest import mock

import export_kit
import kit
import pytest
import torch
import transformers as hf
from command_kit import invoke, saved_llama

import fxquant as fq
from fxquant.config.runtimes import HARDWARE, RUNTIMES
from fxquant.config.targets import all_targets

SMALL = ("--samples", 4, "--seq-len", 24)
pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return saved_llama(tmp_path_factory.mktemp("my models") / "tiny", "wide")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_json(*words, code=0):
    def refuse(constant):
        raise AssertionError(f"{constant} is no JSON")

    return json.loads(invoke(*words, "--json", code=code).stdout, parse_constant=refuse)


def test_own_text_beside_the_users(source, tmp_path):
    (tmp_path / "wind.txt").write_text("".join(f"The wind {index} blows. " for index in range(200)))
    words = ("--scheme", "w4a16", "--calib", "wind.txt", "--calib", "self", "--samples", 8, "--seq-len", 24)
    invoke("quantize", source, *words, "-o", "q")
    prepared = fq.calibrate(fq.prepare(source, "w4a16"), "wind.txt", samples=8, seq_len=24)
    alone, both = fq.convert(prepared), fq.convert(fq.calibrate(prepared, "self", samples=2, seq_len=24))
    assert kit.same_codes(fq.load("q"), both) and not kit.same_codes(alone, both)
    assert any("beside what was given" in event.detail for event in kit.events(both))
    assert (
        "beside other sources" in invoke("eval", "q", "--data", "wind.txt", "--data", "self", code=2).output
    )


def test_every_command_prints_one_object(source, tmp_path):
    made = as_json("quantize", source, "--scheme", "w8a16", "--eval-data", "self", *SMALL, "-o", "q")
    assert made["verdict"] == "negligible" and made["file_bytes"] > made["nbytes"] > 0
    scored = as_json("eval", "q", "--no-lower", "--no-speed", "--seq-len", 24)
    assert scored["scores"]["kl_divergence"] == pytest.approx(made["scores"]["kl_divergence"], rel=1e-3)
    inspected = as_json("inspect", "q", "--reference", source, *SMALL)
    assert (inspected["verdict"], inspected["advice"], inspected["suggestion"]) == ("negligible", [], None)
    words = ("generate", "q", "The wind", "--no-chat", "--max-new-tokens", 4)
    assert as_json(*words)["outputs"][0]["text"] + "\n" == invoke(*words).stdout
    found = as_json("search", source, "--bits", 3.5, "--candidates", "w3a16,w4a16", *SMALL, "-o", "c.json")
    assert fq.Config.from_dict(found["config"]) == fq.Config.from_file("c.json")
    assert as_json("plan", source, "--scheme", "w8a16")["nbytes"] == made["nbytes"]
    assert "gone" in as_json("eval", tmp_path / "gone", code=1)["error"]


@pytest.mark.parametrize("gate", [("--require-kl", 0.001), ("--require-agreement", 0.99, "--eager")])
def test_a_failed_gate_leaves_no_output(source, gate, tmp_path):
    words = ("quantize", source, "--scheme", "w2a16", "--algorithms", "none", *SMALL, "-o", "out")
    found = as_json(*words, *gate, code=3)
    assert found["verdict"] == "severe" and "Nothing was written" in found["error"]
    assert not (tmp_path / "out").exists()


def test_a_gate_that_is_met_and_one_on_a_saved_model(source):
    words = ("quantize", source, "--algorithms", "none", *SMALL, "--format", "gptq", "-o", "out")
    assert "faithful. The loss is" in invoke(*words, "--require-kl", 5).stdout
    assert "Give --reference" in invoke("eval", source, "--require-kl", 1, code=2).stderr
    invoke(*words[:-4], "-o", "own")
    assert "at most 1e-06" in invoke("eval", "own", *SMALL, "--no-speed", "--require-kl", 1e-6, code=3).stderr


def test_the_first_advice_runs_as_printed_and_helps(source):
    invoke("quantize", source, "--scheme", "w3a16", *SMALL, "-o", "q")
    before = as_json("inspect", "q", "--reference", source, *SMALL)
    assert str(source) not in json.dumps(before)
    text = invoke("inspect", "q", "--reference", source, *SMALL).stdout
    words = shlex.split(next(line for line in text.splitlines() if line.startswith("  fxquant quantize")))
    invoke(*words[1:], *SMALL)
    assert as_json("inspect", words[-1], "--reference", source, *SMALL)["comparison"]["kl"] < (
        before["comparison"]["kl"] * 2 / 3
    )


@pytest.mark.parametrize("runtime", ["vllm", "llama.cpp", "mlx", "onnxruntime", "cpu"])
def test_the_first_command_runs_as_printed_and_weighs_what_was_said(source, runtime, tmp_path):
    with mock.patch(
        "fxquant.models.checkpoint.mapped_tensors", side_effect=AssertionError("it read the weights")
    ):
        first = as_json("recommend", source, "--for", runtime)["choices"][0]
    written = as_json(*shlex.split(first["command"])[1:], "--algorithms", "none")
    assert written["file_bytes"] == pytest.approx(first["nbytes"], rel=0.1)  # a tiny model's text files count


def test_memory_and_hardware_choose_the_scheme(tmp_path):
    config = hf.LlamaConfig(num_hidden_layers=2, num_key_value_heads=8, architectures=["LlamaForCausalLM"])
    config.save_pretrained(tmp_path / "large")
    roomy = fq.recommend(tmp_path / "large", "vLLM", hardware="H100", context=1000)
    assert roomy.choices[0].scheme == "fp8-dynamic"
    assert (
        roomy.choices[0].cache_bytes == 2 * 2 * 8 * 128 * 1000 * 2
    )  # layers, K and V, heads, width, tokens, bytes
    assert not any("will not serve" in note for choice in roomy.choices for note in choice.notes)
    sizes = {choice.scheme: choice.nbytes + choice.cache_bytes for choice in roomy.choices}
    tight = fq.recommend(tmp_path / "large", "vllm", memory=round(sizes["w4a16"] / 0.89), context=1000)
    assert [(choice.scheme, choice.fits) for choice in tight.choices[:2]] == [
        ("w4a16", True),
        (mock.ANY, False),
    ]
    assert not any("fp8" in choice.scheme for choice in tight.choices)


def test_measuring_plots_loss_against_size(source, tmp_path):
    result = invoke("recommend", source, "--for", "mlx", "--measure", *SMALL, "--html", "plot.html").stdout
    rows = {line.split()[1]: line.split() for line in result.splitlines() if "decoding" in line}
    losses = [float(rows[scheme][-2]) for scheme in ("w8a16", "w4a16", "w3a16")]
    assert losses == sorted(losses) and rows["w8a16"][-1] == "negligible"
    assert " | " in result and "Plotly.newPlot" in (tmp_path / "plot.html").read_text()


def test_every_runtime_has_schemes_on_each_of_its_machines():
    for runtime in RUNTIMES.values():
        for hardware in (own for own in HARDWARE.values() if own.kind in runtime.kinds):
            schemes = [
                x for target in all_targets() for x in target.accelerated(runtime.name, hardware, "decoder")
            ]
            assert schemes and set(schemes) <= set(fq.PRESETS), (runtime, hardware)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"runtime": "vlm"}, "vllm"),
        ({"runtime": "mlx", "hardware": "h100"}, "There is for apple"),
        ({"runtime": "cpu", "memory": "lots"}, "cannot be read"),
        ({"runtime": "cpu", "context": 0}, "context from 1"),
    ],
)
def test_bad_requests(source, options, text):
    with pytest.raises(fq.ConfigError, match=text):
        fq.recommend(source, **options)


def test_an_encoder_gets_schemes_for_its_products(tmp_path):
    hf.BertModel(hf.BertConfig(**export_kit.zoo.ENCODER)).to(torch.float32).save_pretrained(tmp_path / "bert")
    first, static, *_ = fq.recommend(tmp_path / "bert", "onnxruntime").choices
    assert (first.scheme, first.cache_bytes) == ("w8a8-dynamic", 0) and "--calib" in static.command
    with pytest.raises(fq.ConfigError, match="causal language models"):
        fq.recommend(tmp_path / "bert", "llama.cpp")
