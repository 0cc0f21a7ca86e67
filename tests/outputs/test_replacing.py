"""fxquant replaces only what it wrote, and an output is whole, old or new."""

import errno
import os
import signal
import stat
from pathlib import Path
from unittest import mock

import kit
import pytest
import source_kit as sources
import torch
import transformers as hf
from click.testing import CliRunner
from source_kit import snapshot

import fxquant as fq
from fxquant.backends.files.atomic import staged_folder
from fxquant.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
OLD = {"config.json": "1", "model-1.safetensors": "1", "model-2.safetensors": "1", "sub/a": "1"}
NEW = {"config.json": "2", "model-1.safetensors": "2", "model-3.safetensors": "2"}


@pytest.fixture(scope="module")
def quantized():
    return kit.quantize("llama", kit.plain("w8a16"))


def write(folder, files):
    with staged_folder(folder, "config.json") as stage:
        for name, text in files.items():
            (stage / name).parent.mkdir(exist_ok=True)
            (stage / name).write_text(text)


def visible(folder):
    return {name: text.decode() for name, text in snapshot(folder).items() if not name.startswith(".")}


@pytest.mark.parametrize("fault", ["error", "signal", "look"])
def test_an_interruption_at_any_rename_leaves_one_whole_output(tmp_path, monkeypatch, fault):
    replace, stops = Path.replace, []
    handler = signal.signal(signal.SIGTERM, lambda *_: stops.append(visible(folder)))
    for moment in range(1, 9):
        write(folder := tmp_path / str(moment), OLD)
        calls = []

        def failing(source, destination, calls=calls, moment=moment, folder=folder):
            calls.append(source)
            if len(calls) == moment and fault == "error":
                raise OSError(errno.EIO, "Input/output error")
            if len(calls) == moment and fault == "signal":
                signal.raise_signal(signal.SIGTERM)
            if fault == "look":  # what a kill would leave
                assert visible(folder) in (OLD, NEW) or "config.json" not in visible(folder)
            return replace(source, destination)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", failing)
            if fault == "error":
                pytest.raises(fq.ExportError, write, folder, NEW)
            else:
                write(folder, NEW)
        assert visible(folder) == (OLD if fault == "error" else NEW)
    signal.signal(signal.SIGTERM, handler)
    assert stops == [NEW] * (8 if fault == "signal" else 0)


@pytest.mark.parametrize("name", ["config.json", "model-1.safetensors", "model-9.safetensors"])
def test_a_file_that_the_user_wrote_or_changed_stays(tmp_path, name):
    write(tmp_path, OLD)
    (tmp_path / name).write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(fq.ExportError, match=name):
        write(tmp_path, NEW)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["m.onnx", "m.gguf", "r.html", "r.json", "g.dot", "g.svg"])
def test_a_single_file_is_replaced_only_if_it_is_ours_and_keeps_its_mode(tmp_path, quantized, name):
    path, small = tmp_path / name, fq.quantize(torch.nn.Linear(4, 4), "w8a16", [torch.ones(2, 4)])
    writer = {
        "m.onnx": lambda: fq.export(small, path),
        "m.gguf": lambda: fq.export(quantized, path, verify=False),
        "r.html": lambda: fq.inspect(small).to_html(path),
        "r.json": lambda: fq.inspect(small).to_json(path),
        "g.dot": lambda: fq.graph(small).to_dot(path),
        "g.svg": lambda: fq.graph(small).to_svg(path),
    }[name]
    path.write_text("about fxquant")
    with pytest.raises(fq.ExportError, match="did not write it"):
        writer()
    assert path.read_text() == "about fxquant"
    path.unlink()
    writer()
    path.chmod(0o640)
    writer()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640 and list(tmp_path.iterdir()) == [path]


def test_a_folder_holds_only_this_models_tokenizer(tmp_path, quantized):
    fq.save(quantized, tmp_path, sources.tokenizer("a", "b", template="OLD"))
    fq.save(quantized, folder=tmp_path, tokenizer=sources.tokenizer("b", "a"))
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.chat_template is None and tokenizer("b").input_ids == [3]
    fq.save(quantized, tmp_path)
    assert not list(tmp_path.glob("tokenizer*"))
    (tmp_path / "chat_template.jinja").write_text("MINE")
    with pytest.raises(fq.ExportError, match="another tokenizer"):
        fq.save(quantized, tmp_path, sources.tokenizer("a"))


def test_the_users_tokenizer_wins_over_the_sources(tmp_path):
    quantized = fq.quantize(sources.published(tmp_path / "source"), kit.plain("w8a16"))
    for _ in range(2):
        fq.save(quantized, tmp_path / "out")
        sources.tokenizer("mine").save_pretrained(tmp_path / "out")
        assert b"mine" in fq.load(tmp_path / "out").program.carried.files["tokenizer.json"]


@pytest.mark.parametrize("options", [[], ["--format", "compressed-tensors"]])
def test_the_command_line_refuses_a_float_models_folder_before_the_work(tmp_path, options):
    source, other = (sources.published(tmp_path / name) for name in "ab")
    before = snapshot(tmp_path)
    with mock.patch("fxquant.prepare", side_effect=AssertionError):
        for output, message in ((source, "overwrite the float model"), (other, "holds another model")):
            result = CliRunner().invoke(
                main, ["quantize", str(source), "-o", str(output), "--scheme", "w8a16", *options]
            )
            assert result.exit_code and message in result.output
    assert snapshot(tmp_path) == before


def test_a_failed_reload_leaves_the_previous_model(tmp_path):
    command = [
        "quantize",
        str(sources.published(tmp_path / "a")),
        "-o",
        str(tmp_path / "out"),
        "--algorithms",
        "none",
    ]
    assert CliRunner().invoke(main, [*command, "--scheme", "w8a16"]).exit_code == 0
    before = snapshot(tmp_path / "out")
    with mock.patch("fxquant.backends.saved.weights_file._pieces", lambda x: [bytes(x.nbytes)]):
        result = CliRunner().invoke(main, [*command, "--scheme", "w4a16"])
    assert "failed its check" in result.output and snapshot(tmp_path / "out") == before


def test_a_file_system_without_modes(tmp_path, quantized):
    with mock.patch.object(os, "chmod", side_effect=PermissionError(1, "Operation not permitted")):
        for _ in range(2):
            fq.save(quantized, tmp_path / "out")
    assert kit.same_codes(fq.load(tmp_path / "out"), quantized)
