"""A consumer is one Target: it can be added from outside, and no other code knows its name."""

import ast
import copy
import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fxquant as fq
from fxquant.backends.lowering.target import target_on
from fxquant.config import targets

IDS = torch.arange(12).reshape(2, 6)
MODES = pytest.mark.parametrize("mode", ["fx_graph_mode", "eager_mode"])

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")


class Npz(fq.Target):
    """NumPy's archives, with linear layers as int8 codes and a scale for each row."""

    name, suffix = "npz", ".npz"

    def fit(self, table, config):
        for entry in table.quantized:
            if entry.plan.input:
                self.refuse(entry.name, "it holds only weights", "Choose 'w8a16'.")
            if entry.layer.kind != "linear":
                entry.keep_float("it holds only linear layers")

    def write(self, job, *, compressed=False):
        arrays = {}
        for name, weight in job.weights.items():
            if isinstance(weight.value, torch.Tensor):
                arrays[name] = weight.value
            else:
                arrays |= {name: weight.value.codes(), f"{name}.scale": weight.value.affine().scale}
        (np.savez_compressed if compressed else np.savez)(job.path, **arrays)

    def verify(self, job, written):
        with np.load(job.path) as file:
            errors = [abs(decoded(file, name) - w.floats().numpy()).max() for name, w in job.weights.items()]
        return fq.Check("NumPy", float(max(errors)), tolerance=0.0)


def decoded(file, name):
    return file[name] * file.get(f"{name}.scale", 1)


@pytest.fixture(autouse=True)
def registry(monkeypatch):
    monkeypatch.setattr(targets, "_registered", {})
    fq.register_target(Npz)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(40, 256), nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 64)).eval()


def config(mode="fx_graph_mode", preset="w8a16", target="npz", algorithms=()):
    return dataclasses.replace(fq.preset(preset, algorithms=algorithms, target=target), quant_mode=mode)


def quantize(*args, **options):
    return fq.quantize(network(), config(*args, **options), example_inputs=IDS)


@MODES
def test_a_new_target_adjusts_weighs_writes_and_verifies(tmp_path, mode):
    with pytest.warns(fq.FxQuantWarning, match="stays float: it holds only linear layers"):
        quantized = quantize(mode)
    exported = fq.export(quantized, tmp_path / "model.npz")
    assert (exported.format, exported.check.consumer, exported.check.error) == ("npz", "NumPy", 0.0)
    with np.load(tmp_path / "model.npz") as file:
        assert (file["0.weight"].dtype, file["1.weight"].dtype) == (np.float32, np.int8)
        rebuilt = network()
        rebuilt.load_state_dict({name: torch.tensor(decoded(file, name)) for name in rebuilt.state_dict()})
    torch.testing.assert_close(rebuilt(IDS), quantized(IDS))
    forecast = fq.plan(network(), config(mode), IDS)
    assert exported.nbytes == (tmp_path / "model.npz").stat().st_size
    assert forecast.format == "npz" and forecast.file_bytes == pytest.approx(exported.nbytes, rel=0.02)
    assert forecast.leftovers[0].reason == "it holds only linear layers"


@MODES
def test_a_new_target_refuses_before_the_work(mode):
    with pytest.raises(fq.ConfigError, match="'npz' cannot hold 1: it holds only weights. Choose 'w8a16'"):
        fq.prepare(network(), config(mode, "w8a8"), IDS)
    assert "it holds only weights" in fq.plan(network(), config(mode, "w8a8"), IDS).refusals[0]
    with pytest.raises(fq.ConfigError, match="adds operators"):
        fq.prepare(network(), config(mode, algorithms=[fq.AWQConfig(online_scales=True)]), IDS)


def test_a_new_target_gets_the_whole_flow(tmp_path, monkeypatch):
    quantized, path = quantize(), tmp_path / "model.npz"
    plain = fq.export(quantized, path).nbytes
    assert fq.export(quantized, path, compressed=True).nbytes < plain
    before = path.read_bytes()
    with pytest.raises(fq.ExportError, match="no option 'compresed'. Did you mean 'compressed'"):
        fq.export(quantized, path, compresed=True)
    monkeypatch.setattr(np, "savez", lambda path, **arrays: None)
    with pytest.raises(fq.ExportError, match="wrote no model.npz"):
        fq.export(quantized, path)
    monkeypatch.setattr(
        np, "savez", lambda path, **own: np.savez_compressed(path, **own | {"1.weight.scale": 1.0})
    )
    with pytest.raises(fq.ExportError, match="failed its check"):
        fq.export(quantized, path)
    assert path.read_bytes() == before
    path.write_bytes(b"the user's own")
    with pytest.raises(fq.ExportError, match="would be overwritten"):
        fq.export(quantized, path, compressed=True)


def test_a_folder_without_a_check_is_announced(tmp_path):
    @fq.register_target
    class Listing(fq.Target):
        name, main_file = "listing", "names.txt"

        def write(self, job):
            (job.path / "names.txt").write_text(" ".join(job.weights))

    quantized = quantize(target="listing")
    with pytest.raises(fq.ExportError, match="has no check"):
        fq.export(quantized, tmp_path / "out", "listing", verify="consumer")
    for _ in range(2):
        assert "not verified" in fq.export(quantized, tmp_path / "out", "listing").notices[0]
    assert "1.weight" in (tmp_path / "out" / "names.txt").read_text().split()


def test_a_checked_onnx_export_is_its_error_too(tmp_path):
    exported = fq.export(quantize(target="onnx"), tmp_path / "model.onnx", round_activations=False)
    for result in (exported, copy.deepcopy(exported)):
        assert result == result.check.error < 1e-5 and f"{result}" == f"{result.check.error}"
        assert isinstance(result, fq.Exported) and result.nbytes == result.path.stat().st_size


def test_a_model_outlives_its_target(tmp_path, monkeypatch):
    quantized = quantize()
    fq.save(quantized, tmp_path)
    monkeypatch.setattr(targets, "_registered", {})
    assert torch.equal(fq.load(tmp_path)(IDS), quantized(IDS))
    with pytest.raises(fq.ConfigError, match="allowed values are None, 'cpu'"):
        config()


def test_lowering_goes_by_the_device():
    assert [target_on(torch.device(kind)).name for kind in ("cpu", "cuda")] == ["cpu", "gpu"]
    with pytest.raises(fq.InputError, match="cannot lower a model on mps"):
        target_on(torch.device("mps"))
    fq.register_target(type("Metal", (fq.Target,), {"name": "metal", "device_type": "mps"}))
    assert target_on(torch.device("mps")).name == "metal"


@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (Npz(), "a subclass"),
        (fq.Target, "needs a name"),
        (type("Own", (fq.Target,), {"name": "GGUF"}), "fxquant's own"),
    ],
)
def test_a_bad_target_is_not_registered(cls, message):
    with pytest.raises(fq.ConfigError, match=message):
        fq.register_target(cls)


def test_naming_a_target_imports_none_of_its_libraries():
    code = (
        "import sys, fxquant as fq; from fxquant.config.targets import all_targets;"
        "[fq.preset('w4a16', target=target.name).runs_online_ops for target in all_targets()];"
        "print(*{'onnx', 'onnx_ir', 'onnxruntime', 'gguf', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.split() == []


def compared_strings(source):
    """(line, string) for each that is compared, matched or searched for, itself or through a constant's name."""
    tree = ast.parse(source)
    constants = {
        target.id: node.value
        for node in tree.body
        if isinstance(node, ast.Assign)
        and isinstance(node.value, (ast.Constant, ast.Tuple, ast.List, ast.Set))
        for target in node.targets
        if isinstance(target, ast.Name)
    }
    for node in ast.walk(tree):
        is_search = isinstance(node, ast.Call) and getattr(node.func, "attr", "") in (
            "startswith",
            "endswith",
        )
        if is_search or isinstance(node, (ast.Compare, ast.MatchValue)):
            parts = list(ast.walk(node))
            named = [constants[x.id] for x in parts if isinstance(x, ast.Name) and x.id in constants]
            for part in [*parts, *(inner for value in named for inner in ast.walk(value))]:
                if isinstance(part, ast.Constant) and isinstance(part.value, str):
                    yield node.lineno, part.value


def test_comparisons_are_found():
    source = "A = ('a', 'b')\nif x in A or x == 'c' or x.endswith('d'):\n    y = 'e'"
    assert sorted(text for _, text in compared_strings(source)) == list("abcd")


def test_no_format_is_known_by_name_outside_its_folder():
    homes = {
        name: Path(sys.modules[type(target).__module__].__file__).parent
        for name, target in targets.export_formats().items()
        if name != "npz"
    }
    package = Path(fq.__file__).parent
    folders = {package, *map(Path, fq.passes.__path__)}
    found = []
    for file in (file for folder in folders for file in folder.rglob("*.py")):
        for line, text in compared_strings(file.read_text(encoding="utf-8")):
            name = text.lower().strip(".-")
            is_input = name == "onnx" and package / "frontends" in file.parents
            if name in homes and homes[name] not in file.parents and not is_input:
                found.append(f"{file}:{line}: {text!r}")
    assert not found
