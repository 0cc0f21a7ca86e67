import copy
import json
import subprocess
import sys
from pathlib import Path

import kit
import pytest
import torch
import zoo

import fxquant as fq
from fxquant.backends.saved import load_program, save_program, weights_file
from fxquant.backends.saved.folder import VERSION, sealed
from fxquant.frontends import capture

SAMPLES = Path(__file__).parent.parent / "saved_samples"


@pytest.mark.parametrize("name", ["llama", "mixtral", "bert", "depthwise"])
def test_a_saved_or_copied_model_computes_the_same(name, tmp_path):
    quantized = kit.quantize(
        name, kit.plain("w8a8", kv_cache="fp8" if name in zoo.DECODERS else None), zoo.data(name, 1)
    )
    fq.save(quantized, tmp_path)
    batch, loaded = zoo.batch(name, 3, 7), fq.load(tmp_path)
    assert all(
        torch.equal(zoo.logits(other, batch), zoo.logits(quantized, batch))
        for other in (loaded, copy.deepcopy(quantized))
    )
    assert str(fq.inspect(loaded)) == str(fq.inspect(quantized))
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".md", ".safetensors"}


def test_loading_in_a_process_that_lacks_the_models_class(tmp_path):
    models = {name: kit.quantize(name, kit.plain("w4a16")) for name in ("depthwise", "llama")}
    for name, quantized in models.items():
        fq.save(quantized, tmp_path / name)
    script = (
        "import sys, torch, fxquant as fq\n"
        "assert 'pydantic' not in sys.modules\n"
        "print(fq.load(sys.argv[1])(torch.ones(1, 3, 9, 9)).tolist())\n"
        "assert 'transformers' not in sys.modules and 'onnx' not in sys.modules\n"
        "print(fq.load(sys.argv[2]).generate(torch.tensor([[5, 6]]), max_new_tokens=4).tolist())"
    )
    run = subprocess.run(
        [sys.executable, "-c", script, *models], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    scores, tokens = map(json.loads, run.stdout.splitlines())
    assert torch.allclose(torch.tensor(scores), models["depthwise"](torch.ones(1, 3, 9, 9)))
    assert tokens == models["llama"].generate(torch.tensor([[5, 6]]), max_new_tokens=4).tolist()


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_sample_of_every_format_version_loads(version):
    folder = SAMPLES / f"version-{version}"
    expected = json.loads((folder / "expected.json").read_text())
    logits = zoo.logits(fq.load(folder), torch.tensor(expected["input_ids"]))
    assert zoo.distance(logits[0, -1], torch.tensor(expected["last_logits"])) < 1e-2


def test_the_latest_sample_is_written_back_byte_for_byte(tmp_path):
    """If this fails, the format has changed. Once a version is released, that takes a new one."""
    folder = SAMPLES / f"version-{VERSION}"
    save_program(load_program(folder), tmp_path)
    assert (tmp_path / "fxquant.json").read_bytes() == (folder / "fxquant.json").read_bytes()


@pytest.mark.parametrize("name", ["rotated-decoder", "encoder-decoder", "static-cnn", "onnx-file"])
def test_what_the_release_saved_computes_the_same(name, tmp_path):
    """The expected values are the release's own. They must survive being saved again, too."""
    folder = SAMPLES / f"version-1-{name}"
    expected = json.loads((folder / "expected.json").read_text())
    inputs = {key: torch.tensor(value) for key, value in expected["inputs"].items()}
    fq.save(fq.load(folder), tmp_path)
    for model in (fq.load(folder), fq.load(tmp_path)):
        output = model(**inputs)
        output = output if isinstance(output, torch.Tensor) else output[0]
        assert zoo.distance(output, torch.tensor(expected["output"])) < 1e-2  # another CPU may flip a code
        if "generated" in expected:
            tokens = model.generate(inputs["input_ids"], max_new_tokens=6, do_sample=False)
            assert tokens.tolist() == expected["generated"]


@pytest.fixture
def folder(tmp_path):
    fq.save(kit.quantize("depthwise", kit.plain("w8a16")), tmp_path)
    return tmp_path


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
def test_truncated_and_missing_files(folder, pattern):
    path = next(folder.glob(pattern))
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(fq.LoadError, match=f"{path.name} is truncated"):
        fq.load(folder)
    path.unlink()
    with pytest.raises(fq.LoadError, match=path.name):
        fq.load(folder)


def first(description, op):
    return next(node for node in description["graph"] if node["op"].startswith(op))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.update(version=99), "Upgrade fxquant"),
        (lambda d: d.update(weights="../weights-00000000.safetensors"), "its own folder"),
        (lambda d: first(d, "aten").update(op="builtins.print"), "not an allowed operator"),
        (lambda d: first(d, "aten").update(op="aten.from_file.default"), "not an allowed operator"),
        (lambda d: first(d, "aten").update(kwargs={"x=print(1), y": 1}), "does not take"),
        (lambda d: first(d, "get_attr").update(target="a_b; print(1)"), "no plain identifier"),
        (lambda d: first(d, "get_attr").update(target="to_folder"), "no plain identifier"),
        (lambda d: first(d, "get_attr").update(target="not_there"), "lacks"),
        (lambda d: first(d, "fxquant")["args"].__setitem__(2, [5, 5]), "consistent model"),
        (lambda d: d.pop("signature"), "consistent model"),
    ],
)
def test_a_description_cannot_name_code_or_other_files(folder, edit, message):
    description = json.loads((folder / "fxquant.json").read_text())
    edit(description)
    (folder / "fxquant.json").write_text(json.dumps(sealed(description)))
    with pytest.raises(fq.LoadError, match=message):
        fq.load(folder)


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_previous_one_and_other_files(folder, failure, monkeypatch):
    (folder / "notes.txt").write_text("mine")
    before, other = (
        {path: path.read_bytes() for path in folder.iterdir()},
        kit.quantize("depthwise", kit.plain("w4a16")),
    )

    def fail(tensors, path):
        path.write_bytes(b"half")
        raise failure

    with monkeypatch.context() as patch, pytest.raises((fq.ExportError, KeyboardInterrupt)):
        patch.setattr(weights_file, "write", fail)
        fq.save(other, folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    fq.save(other, folder)
    assert len(list(folder.iterdir())) == 4 and kit.same_codes(fq.load(folder), other)


def test_the_wrong_thing_to_save_or_the_wrong_place(tmp_path):
    quantized = kit.quantize("depthwise", kit.plain("w8a16"))
    for model, message in (
        (zoo.model("vit"), "not a ViT"),
        (kit.prepare("vit", "w8a8"), "fq.convert"),
    ):
        with pytest.raises(fq.InputError, match=message):
            fq.save(model, tmp_path)
    (tmp_path / "file").write_text("mine")
    with pytest.raises(fq.ExportError, match="is a file"):
        fq.save(quantized, tmp_path / "file")
    assert fq.inspect(fq.lower(quantized)).quantized_fraction == fq.inspect(quantized).quantized_fraction


def test_every_preset_passes_the_loaders_checks(tmp_path):
    model, x = torch.nn.Linear(256, 4), torch.randn(4, 256)
    program, bias = capture(model, x), kit.Spec("int32")
    per_channel = kit.Spec("uint8", qscheme="per_channel", ch_axis=-1)
    configs = [kit.plain(name) for name in fq.PRESETS]
    configs += [
        kit.config(kit.Spec("int8"), kit.Spec("uint8"), per_channel, bias),
        kit.config(kit.Spec("float16")),
    ]
    for config in configs:
        with kit.tracing_gives(lambda *_: program):
            quantized = fq.quantize(model, config, [x])
        fq.save(quantized, tmp_path)
        assert torch.equal(fq.load(tmp_path)(x), quantized(x))
