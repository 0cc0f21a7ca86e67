"""Runs the Python examples of the manual. The blocks of one page share their names."""

import re
from pathlib import Path

import pytest
import transformers
import zoo

ROOT = Path(__file__).parent.parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")


def run_page(name, replacements=()):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(encoding="utf-8"), re.DOTALL))
    for old, new in replacements:
        assert old in code
        code = code.replace(old, new)
    names = {"__name__": __name__}
    exec(compile(code, name, "exec"), names)
    return names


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
        ("onnx-input", "quantized"),
    ],
)
def test_page(page, result):
    assert result in run_page(f"docs/{page}.md")


def test_the_page_on_large_models(tmp_path):
    zoo.model("llama").save_pretrained("llama-70b")
    assert zoo.error(run_page("docs/large-models.md")["quantized"], zoo.model("llama"), zoo.tokens()) < 0.3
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
    assert list(names["results"]) == ["int8", "uint4", "dynamic", "fp8"]
    assert all(0 < zoo.distance(logits, expected) < 0.35 for logits in names["results"].values())
    assert names["model"](names["ids"]).cache.layers[0].keys.element_size() == 1
    assert (tmp_path / "fp8" / "model.safetensors").exists()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
