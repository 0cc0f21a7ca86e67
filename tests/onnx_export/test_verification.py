"""Planted faults fail an export's check, and change nothing on disk."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from torch import nn

import fxquant as fq
from fxquant.backends.onnx import files, pieces, verification

WIDTH, DEPTH = 64, 8
X = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(0))
PRESETS = ["w8a16", "w4a16", "w8a8", "w8a8-dynamic", "fp8", "mxfp4"]


class Residual(nn.Module):
    """Each layer adds little, so a fault in one hardly shows in the result."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))

    def forward(self, x):
        for layer in self.layers:
            x = x + 0.01 * layer(x).tanh()
        return x


def rounded(model, preset, x=X):
    return fq.quantize(model, fq.preset(preset, algorithms=[]), [x])


def of_layer(converted, layer, is_wanted):
    (name,) = (
        n
        for n in converted.initializers
        if f"layers_{layer}_" in n and is_wanted(n, converted.initializers[n])
    )
    return name


def codes(converted, layer):
    return of_layer(converted, layer, lambda _, item: item.shape == (WIDTH, WIDTH))


def swap_layers(converted):
    first, second, stored = codes(converted, 2), codes(converted, 3), converted.initializers
    stored[first], stored[second] = stored[second], stored[first]


def change_scale(converted):
    """By 10%, or by the least that its type can."""
    name = of_layer(converted, 3, lambda name, _: name.endswith("_scale") and "weight" in name)
    item = converted.initializers[name]
    dtype = helper.tensor_dtype_to_np_dtype(item.dtype)
    scales = item.data.view(dtype).astype(np.float32) * (2 if dtype.itemsize == 1 else 1.1)
    converted.initializers[name] = item._replace(data=scales.astype(dtype).view(np.uint8))


def drop_tensor(converted):
    del converted.initializers[codes(converted, 5)]


def plant(fault, monkeypatch):
    write = files.write

    def write_wrongly(converted, *arguments):
        fault(converted)
        return write(converted, *arguments)

    monkeypatch.setattr(files, "write", write_wrongly)


@pytest.mark.parametrize("preset", PRESETS)
def test_planted_faults_leave_the_earlier_file(preset, tmp_path, monkeypatch):
    module, path = rounded(Residual(), preset), tmp_path / "model.onnx"
    fq.export(module, path)
    before = path.read_bytes()
    for fault in (swap_layers, change_scale, drop_tensor):
        with monkeypatch.context() as patch, pytest.raises(fq.ExportError, match="failed its check"):
            plant(fault, patch)
            fq.export(module, path)
        assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


@pytest.mark.parametrize("threshold", [0, 2**30])
def test_a_large_file_is_checked_in_pieces(threshold, tmp_path, monkeypatch):
    monkeypatch.setattr(verification, "WHOLE_BYTES", 0)
    monkeypatch.setattr(pieces, "PIECE_BYTES", WIDTH * WIDTH)
    held, open_session = [], pieces.open_session

    def watch(model, *arguments, **options):
        held.append(sum(map(files.nbytes, onnx.ModelProto.FromString(model).graph.initializer)))
        return open_session(model, *arguments, **options)

    monkeypatch.setattr(pieces, "open_session", watch)
    module = rounded(Residual(), "w8a8")
    assert fq.export(module, tmp_path / "model.onnx", external_data_threshold=threshold).check.error < 1e-3
    assert len(held) >= DEPTH and max(held) < 2 * WIDTH * WIDTH
    plant(swap_layers, monkeypatch)
    with pytest.raises(fq.ExportError, match="layers.2"):
        fq.export(module, tmp_path / "model.onnx", external_data_threshold=threshold)


@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_a_loaded_model_is_checked_too(name, quantized, tmp_path, capfd):
    fq.save(quantized(name, "w8a8"), tmp_path / "saved")
    error = fq.export(fq.load(tmp_path / "saved"), tmp_path / "model.onnx").check.error
    assert f"{error:.2e}" in capfd.readouterr().out


def test_ties_between_experts_are_no_fault(tmp_path):
    class Routed(nn.Linear):
        def forward(self, x):
            scores = (super().forward(x) + 4).sigmoid()  # many are equal in bfloat16
            return x.gather(-1, scores.topk(8).indices)

    module = rounded(Routed(WIDTH, WIDTH).bfloat16(), "w8a16", X.bfloat16())
    assert fq.export(module, tmp_path / "model.onnx").check.error > 0.25  # it chooses others, as float32 does


def test_a_model_that_magnifies_rounding_errors_is_written_only_unchecked(tmp_path):
    class Chaotic(nn.Linear):
        def forward(self, x):
            return (super().forward(x) * 1e6).sin()

    module = fq.quantize(Chaotic(WIDTH, WIDTH), fq.preset("w8a16", algorithms=[]), example_inputs=X)
    with pytest.raises(fq.ExportError, match="magnifies rounding errors.*verify=False"):
        fq.export(module, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
    assert fq.export(module, tmp_path / "model.onnx", verify=False).check is None


@pytest.mark.parametrize("has_example", [True, False])
def test_loud_features_that_a_layer_ignores_do_not_drown_the_rest(has_example, export, tmp_path):
    model, x = nn.Sequential(nn.Linear(WIDTH, WIDTH)), X.clone()
    model[0].weight.data[:, ::16], x[:, ::16] = 0, x[:, ::16] * 1000
    module = rounded(model, "w8a16", x)
    if not has_example:
        fq.save(module, tmp_path / "saved")
        module = fq.load(tmp_path / "saved")
    file = export(module)
    assert file.error(module, (x,)) < 0.01 and file.kernels["MatMulNBits"] == 1


def test_only_the_layer_that_rounding_would_harm_runs_in_float(export):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    model[0].weight.data = (
        torch.eye(WIDTH) - torch.eye(WIDTH).roll(1, 0)
    ) / 2  # it cancels the inputs' offset
    module = fq.quantize(model, fq.preset("w8a16", algorithms=[]), example_inputs=X + 1000)
    with pytest.warns(fq.FxQuantWarning, match="1 of the layers in float, 0 first"):
        file = export(module)
    assert file.error(module, (X + 1000,)) < 0.01 and file.kernels["MatMulNBits"] == 1
    exact = export(module, round_activations=False)
    assert exact.error(module, (X,)) < 1e-6 and not exact.kernels["MatMulNBits"]


def test_a_cut_between_two_readers_of_the_same_codes_fails_no_good_file(tmp_path, monkeypatch):
    class Forked(torch.nn.ModuleList):
        def forward(self, x):
            return self[0](x) * self[1](x)

    monkeypatch.setattr(pieces, "PIECE_BYTES", 1)
    model, x = Forked(torch.nn.Linear(64, 64) for _ in range(2)), torch.randn(2, 8, 64)
    assert fq.export(fq.quantize(model, fq.preset("w8a8", algorithms=[]), [x]), tmp_path / "m.onnx") < 1e-5
