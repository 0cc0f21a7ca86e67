"""Pushing to the hub, and loading by name and revision. The hub is a mock on this machine."""

import importlib
import json
import re
import warnings
from pathlib import Path

import hub_kit
import kit
import pytest
import source_kit as sources
import torch
import transformers as hf
import zoo
from command_kit import run_command
from docs_kit import run_page
from hub_kit import TOKEN

import fxquant as fq

IDS = torch.tensor([[3, 4, 5, 3]])
W8 = kit.plain("w8a16")
WORDS = [f"w{index}" for index in range(zoo.VOCAB - 3)]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with hub_kit.serving(tmp_path / "cache") as server:
        yield server


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """A float model's files at two revisions, with other weights, words, settings and licences."""
    found = {}
    for seed, (branch, license) in enumerate({"main": "mit", "v2": "apache-2.0"}.items()):
        torch.manual_seed(seed)
        model, folder = sources.llama(), tmp_path_factory.mktemp(branch)
        model.generation_config.max_new_tokens = seed + 2
        sources.published(folder, model, WORDS[:: -1 if seed else 1])
        (folder / "README.md").write_text(f"---\nlicense: {license}\n---\nA secret.")
        found[branch] = fq.quantize(model, W8), sources.snapshot(folder)
    return found


def publish(hub, versions):
    return {branch: hub.put("acme/float", files, branch) for branch, (_, files) in versions.items()}


def same(a, b):
    return torch.equal(a(IDS).logits, b(IDS).logits)


def test_a_push_is_one_commit_of_our_files(hub, versions, tmp_path):
    first, second = (model for model, _ in versions.values())
    hub.put("me/q", {"notes.txt": b"mine", "onnx/model.onnx": b"large"})
    address = first.push_to_hub(
        "q", token=TOKEN, commit_message="First", tokenizer=sources.tokenizer("a", template="x")
    )
    repository = hub.repositories["me/q"]
    assert address.startswith(hub.url) and repository.messages[1:] == ["First"]
    fq.lower(second).push_to_hub("me/q", token=TOKEN)
    second.save_pretrained("local")
    files, local = dict(repository.files()), sources.snapshot(Path("local"))
    assert 'fq.load("me/q")' in files["README.md"].decode() and len(repository.messages) == 3
    assert files.keys() == {
        "notes.txt",
        "onnx/model.onnx",
        *local,
    }  # the first's weights and tokenizer are gone
    assert not any(
        x in content for content in files.values() for x in (TOKEN.encode(), str(tmp_path).encode())
    )
    hub.downloads.clear()
    assert same(fq.load("me/q"), second)
    assert set(hub.downloads) == local.keys() - {"README.md"}


def test_revisions_and_private_repositories(hub, versions):
    first, second = (model for model, _ in versions.values())
    first.push_to_hub("me/q", token=TOKEN, private=True)
    second.save_pretrained("q", push_to_hub=True, token=TOKEN, revision="v2")
    assert same(fq.load("me/q", token=TOKEN), first) and same(
        fq.load("me/q", revision="v2", token=TOKEN), second
    )
    importlib.import_module("fxquant.hf")
    for cls in (hf.AutoModelForCausalLM, hf.LlamaForCausalLM):
        assert same(cls.from_pretrained("me/q", revision="v2", token=TOKEN), fq.lower(second))
    card = hub.repositories["me/q"].files("v2")["README.md"].decode()
    assert 'fq.load("me/q", revision="v2")' in card
    with pytest.raises(fq.LoadError, match="revision"):
        fq.load("me/q", revision="v3", token=TOKEN)


def test_what_a_push_refuses_or_keeps(hub, versions):
    model, files = versions["main"]
    hub.put("me/float", files)
    hub.put("me/public", {"README.md": b"My own words."})
    for name, options, cause in (
        ("me/float", {}, "me/float holds another model"),
        ("me/public", {"private": True}, "is public"),
        ("me/public", {"token": "wrong"}, "401"),
        ("me/public", {"brunch": "v2"}, "no option 'brunch'"),
    ):
        with pytest.raises(fq.ExportError, match=cause):
            model.push_to_hub(name, **{"token": TOKEN} | options)
        assert len(hub.repositories[name].messages) == 1
    with pytest.warns(fq.FxQuantWarning, match="README.md that was there stays"):
        model.push_to_hub("me/public", token=TOKEN)
    assert hub.repositories["me/public"].files()["README.md"] == b"My own words."
    assert same(fq.load("me/public"), model)


def test_a_subfolder_and_the_cache_without_a_network(hub, versions, monkeypatch):
    for branch, (model, _) in versions.items():
        model.save_pretrained(f"both/{branch}[1]")
    hub.put("me/both", sources.snapshot(Path("both")))
    assert same(fq.load("me/both", subfolder="v2[1]"), model) and same(
        fq.load("both", subfolder="v2[1]"), model
    )
    assert all(path.startswith("v2[1]/") for path in hub.downloads)
    with pytest.raises(fq.LoadError, match=r"has no fxquant\.json"):
        fq.load("me/both")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.repositories.clear()
    assert same(fq.load("me/both", subfolder="v2[1]"), model)


def test_a_missing_folder_is_not_taken_for_a_strangers_model(hub, versions):
    versions["main"][0].push_to_hub("runs/best", token=TOKEN)
    for name in ("best", "./runs/best", Path("runs/best"), "other/best"):
        with pytest.raises(fq.LoadError, match="is not a folder"):
            fq.load(name)
    Path("runs").mkdir()
    with pytest.raises(fq.LoadError, match="is not a folder"):
        fq.load("runs/best")
    assert same(fq.load("runs/best", revision="main"), versions["main"][0])
    with pytest.raises(fq.ConfigError, match="name on the hub"):
        fq.load("runs", revision="v2")


@pytest.mark.parametrize("way", ["name", "eager", "loaded"])
def test_all_of_a_source_comes_from_its_revision(hub, versions, way):
    commits = publish(hub, versions)
    if way == "loaded":  # its tokenizer is not in the cache
        quantized = fq.quantize(hf.AutoModelForCausalLM.from_pretrained("acme/float", revision="v2"), W8)
    else:
        quantized = fq.quantize("acme/float", kit.eager(W8) if way == "eager" else W8, revision="v2")
    hub.put("acme/float", versions["main"][1], "v2")
    quantized.save_pretrained("out")
    loaded, card = fq.load("out"), Path("out/README.md").read_text()
    torch.testing.assert_close(loaded(IDS).logits, versions["v2"][0](IDS).logits)
    assert loaded.generation_config.max_new_tokens == 3
    assert Path("out/tokenizer.json").read_bytes() == versions["v2"][1]["tokenizer.json"]
    assert "base_model: acme/float\nbase_model_relation: quantized" in card and commits["v2"] in card
    assert "license: apache-2.0" in card and "secret" not in card


def test_the_command_line_takes_names_and_revisions(hub, versions):
    publish(hub, versions)
    hub.put("acme/float", {}, "main")  # so that any file from there would be missed
    run_command("plan acme/float --revision v2")
    run_command("quantize acme/float --revision v2 --scheme w8a16 --algorithms none -o out")
    hub.put("me/q", {}, "main")
    hub.put("me/q", sources.snapshot(Path("out")), "int8")
    hub.put("acme/float", versions["main"][1], "v2")  # the reference is the commit, not the branch
    Path("text.txt").write_text(" ".join(WORDS))
    words = run_command("generate out w1 --max-new-tokens 2")
    assert words in run_command("generate me/q w1 --revision int8 --max-new-tokens 2")
    line = "inspect me/q --revision int8 --data text.txt --seq-len 16 --samples 1 --measured 0 --json"
    own, other = (run_command(line + extra) for extra in ("", " --reference acme/float@v2"))
    divergences = [float(re.search(r'"kl": (\S+),', output)[1]) for output in (own, other)]
    assert divergences[0] < divergences[1] / 100
    assert "KL" in run_command(
        "eval me/q --revision int8 --data text.txt --seq-len 16 --samples 1 --no-speed"
    )
    assert "name on the hub" in run_command("generate out w1 --revision int8", code=2)
    assert "quantized already" in run_command("quantize me/q@int8 -o again", code=1)


def test_the_manuals_page(hub, versions, monkeypatch):
    publish(hub, versions)
    replacements = [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "acme/float"),
        ('"w4a16"', '"w8a16"'),
        ("private=True", f"token={TOKEN!r}"),
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("error", fq.FxQuantWarning)
        names = run_page("docs/hub.md", replacements)
    assert same(names["loaded"], names["quantized"]) and same(names["model"], fq.lower(names["quantized"]))
    assert "KL divergence" in hub.repositories["me/smol-w4a16"].files("v2")["README.md"].decode()
    assert json.loads(Path("smol/config.json").read_text())["quantization_config"] == {
        "quant_method": "fxquant"
    }
