"""What an export leaves on disk, and what it says."""

import builtins
import os
import runpy

import onnx
import pytest
import torch
import zoo
from torch import nn

import fxquant as fq
from fxquant.backends.onnx import export_program, files
from fxquant.frontends.onnx import runtime
from fxquant.frontends.onnx.runtime import onnxruntime

X = torch.linspace(-1, 1, 192).reshape(3, 64)


def layer(outputs):
    return fq.quantize(nn.Linear(64, outputs), fq.preset("w8a8", algorithms=[]), [X])


def run(path):
    return torch.from_numpy(onnxruntime.InferenceSession(path).run(None, {"input": X.numpy()})[0])


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_external_data_is_replaced_whole_and_moves_with_its_folder(tmp_path):
    folder, large, small = tmp_path / "out", layer(500), layer(100)
    fq.export(large, folder / "model.onnx", external_data_threshold=0)
    (folder / "notes.data").write_text("mine")
    for _ in range(2):
        fq.export(small, folder / "model.onnx", external_data_threshold=0)
    moved = folder.rename(tmp_path / "moved")
    (data,) = moved.glob("model.onnx.*")
    assert data.stat().st_size == 64 * 100 and (moved / "model.onnx").stat().st_size < 64 * 100
    onnx.checker.check_model(moved / "model.onnx")
    assert zoo.distance(run(moved / "model.onnx"), zoo.logits(small, X)) < 1e-6

    fq.export(small, moved / "model.onnx")
    assert set(contents(moved)) == {"model.onnx", "notes.data"}


def test_the_data_of_a_renamed_model_stays(tmp_path):
    first = layer(100)
    fq.export(first, tmp_path / "model.onnx", external_data_threshold=0)
    (tmp_path / "model.onnx").rename(tmp_path / "old.onnx")
    fq.export(layer(50), tmp_path / "model.onnx", external_data_threshold=0)
    assert zoo.distance(run(tmp_path / "old.onnx"), zoo.logits(first, X)) < 1e-6


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError("No space left"), fq.ExportError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_export_leaves_the_previous_one(fault, raised, tmp_path, monkeypatch):
    fq.export(layer(100), tmp_path / "model.onnx", external_data_threshold=0)
    before, write = contents(tmp_path), files.write

    def write_and_fail(*arguments):
        write(*arguments)
        raise fault

    monkeypatch.setattr(files, "write", write_and_fail)
    with pytest.raises(raised):
        fq.export(layer(50), tmp_path / "model.onnx", external_data_threshold=0)
    assert contents(tmp_path) == before


def test_a_file_names_its_producer_and_no_path(tmp_path):
    class Rolled(nn.Linear):
        def forward(self, x):
            return super().forward(x).roll(1, -1)  # which torch.onnx translates, with stack traces

    export_program(
        fq.quantize(Rolled(64, 8), "w8a16", example_inputs=X).program, str(tmp_path / "model.onnx")
    )
    assert onnx.load(tmp_path / "model.onnx").producer_name == "fxquant"
    assert b".py" not in (tmp_path / "model.onnx").read_bytes()


def test_tensors_that_the_graph_never_reads_are_reported(tmp_path):
    model = nn.Linear(64, 8)
    model.tower = nn.Linear(4, 4)
    with pytest.warns(fq.FxQuantWarning, match="lacks 2 tensors.*tower"):
        fq.export(fq.quantize(model, "w8a16", example_inputs=X), tmp_path / "model.onnx")


@pytest.mark.parametrize(("chosen", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_unless_the_user_chose(chosen, expected, monkeypatch):
    seen, load = [], builtins.__import__

    def watch(name, *arguments, **options):
        seen.extend([os.environ.get("ORT_DISABLE_TELEMETRY")] * (name == "onnxruntime"))
        return load(name, *arguments, **options)

    monkeypatch.setattr(os, "environ", chosen.copy())
    monkeypatch.setattr(builtins, "__import__", watch)
    runpy.run_path(runtime.__file__)
    assert seen == [expected]


def test_bad_destinations_and_options_are_refused(tmp_path):
    module = layer(8)
    (tmp_path / "file").touch()
    for path, options, message in [
        (tmp_path, {"format": "onnx"}, "is a folder"),
        (tmp_path / "file" / "model.onnx", {}, "is a file"),
        (tmp_path / "model.onnx", {"verfy": True}, "Did you mean 'verify'"),
        (tmp_path / "model.onnx", {"external_data_threshold": "2GB"}, "number of bytes"),
        (tmp_path / "model.onnx", {"tokenizer": "gpt2"}, "tokenizer must be"),
    ]:
        with pytest.raises(fq.ExportError, match=message):
            fq.export(module, path, **options)
    assert set(contents(tmp_path)) == {"file"}
