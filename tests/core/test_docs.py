"""Runs the Python examples of the manual."""

import copy
import re

import pytest
import torch
import transformers
import zoo
from docs_kit import ROOT, run_page

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")


def rounded_naively(model, bits, group_size=None, rounds_inputs=False):
    """A control: what plain rounding of the linear layers costs, with one scale a tensor or asymmetric groups."""

    def rounded(x):
        if group_size:
            groups = [(part, part.amin(1, True), part.amax(1, True)) for part in x.split(group_size, 1)]
            steps = [(high - low) / (2**bits - 1) for _, low, high in groups]
            return torch.cat(
                [(part / s).round() * s for (part, _, _), s in zip(groups, steps, strict=True)], 1
            )
        step = x.abs().max() / (448 if bits == "fp8" else 127)
        return ((x / step).to(torch.float8_e4m3fn).float() if bits == "fp8" else (x / step).round()) * step

    control = copy.deepcopy(model)
    for layer in control.base_model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = rounded(layer.weight.data)
            if rounds_inputs:
                layer.register_forward_pre_hook(lambda _, args: rounded(args[0]))
    return control


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("page", "result"),
    [
        ("usage", "fast"),
        ("configuration", "quantized"),
        ("architecture", "graphs"),
        ("pt2e", "fast"),
        ("inspection", "log"),
        ("evaluation", "scores"),
        ("algorithms", "quantized"),
        ("training", "trainable"),
        ("onnx-input", "quantized"),
        ("onnx", "quantized"),
        ("onnx-tensorrt", "exported"),
        ("onnx-npu", "exported"),
        ("torch-export", "exported"),
    ],
)
def test_page(page, result):
    assert result in run_page(f"docs/{page}.md")


def test_the_page_on_large_models(tmp_path):
    zoo.model("llama").save_pretrained("llama-70b")
    model, quantized = zoo.model("llama"), run_page("docs/large-models.md")["quantized"]
    control = rounded_naively(model, 4, 32)
    assert 0 < zoo.error(quantized, model, zoo.tokens()) < 1.5 * zoo.error(control, model, zoo.tokens())
    assert any(tmp_path.glob("work/run-*/*.pt"))


@pytest.mark.parametrize("kind", ["opt", "smollm2"])
def test_the_quark_examples(kind, tmp_path):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    except OSError as error:
        pytest.skip(f"{SMOL} cannot be downloaded: {error}")
    if kind == "opt":
        shape = {
            **zoo.DECODER,
            "vocab_size": len(tokenizer),
            "hidden_size": 128,
            "ffn_dim": 256,
            "word_embed_proj_dim": 128,
        }
        model = transformers.OPTForCausalLM(transformers.OPTConfig(**shape)).eval()
    else:  # its first blocks, with their real weights
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32", num_hidden_layers=2)
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    names = run_page("docs/quark.md", [("facebook/opt-125m", "model")])
    expected = zoo.logits(model, names["ids"])
    controls = {
        "int8": rounded_naively(model, 8),
        "uint4": rounded_naively(model, 4, 128),
        "dynamic": rounded_naively(model, 8, rounds_inputs=True),
        "fp8": rounded_naively(model, "fp8", rounds_inputs=True),
    }
    assert list(names["results"]) == list(controls)
    for name, control in controls.items():
        cost = zoo.distance(zoo.logits(control, names["ids"]), expected)
        assert cost / 1.2 < zoo.distance(names["results"][name], expected) < 1.2 * cost, name
    assert names["model"](names["ids"]).cache.layers[0].keys.element_size() == 1
    assert (tmp_path / "fp8" / "model.safetensors").exists()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (
                path,
                anchor,
            )


def test_the_source_files_that_the_docs_name_exist():
    named = re.findall(
        r"`(\w+/[\w/]+\.py)`", "".join(p.read_text(encoding="utf-8") for p in ROOT.glob("docs/*.md"))
    )
    assert (
        named
        and [n for n in named if not any((root / n).exists() for root in (ROOT, ROOT / "fxquant"))] == []
    )
