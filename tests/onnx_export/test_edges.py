"""Arguments, sizes and values at which the usual form of an operator goes wrong."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import fxquant as fq
from fxquant.backends.onnx import export_program
from fxquant.backends.onnx.translation import RULES
from fxquant.frontends import capture
from fxquant.frontends.onnx.runtime import onnxruntime


class Then(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer(x))


def run(session, *inputs):
    arrays = {entry.name: x.numpy() for entry, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(y) for y in session.run(None, arrays)]


def captured(model, example, path):
    export_program(capture(model, example), path / "model.onnx")
    return onnxruntime.InferenceSession(path / "model.onnx")


BETWEEN = [
    nn.ZeroPad2d((0, 1, 2, 1)),
    nn.ReflectionPad2d((1, 2, -1, 1)),
    nn.CircularPad2d((1, 2, 0, 3)),
    nn.Sequential(nn.ZeroPad2d(1), nn.MaxPool2d(2)),
    nn.Sequential(nn.ZeroPad2d(1), nn.AvgPool2d(3, 2, 1, count_include_pad=False)),
    nn.AvgPool2d(3, 2, 1, ceil_mode=True),
    nn.AvgPool2d(3, 2, 1, ceil_mode=True, divisor_override=2),
    nn.MaxPool2d(2, 3, 1, dilation=2, ceil_mode=True),
    nn.ReLU6(),
    nn.ConvTranspose2d(16, 16, 2, 2, 1, output_padding=2, dilation=3),
]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Conv2d(3, 16, 1), b, nn.Conv2d(16, 4, 1)) for b in BETWEEN
        )

    def forward(self, x):
        return [branch(x) for branch in self.branches]


@pytest.mark.parametrize("preset", ["w8a16", "w8a8", "fp8"])
def test_operators_between_convolutions(preset, export):
    module = fq.quantize(Branches().eval(), fq.preset(preset, algorithms=[]), [torch.randn(4, 3, 8, 9)])
    session = export(module, verify=False).session
    for x in (torch.randn(1, 3, size, size + 1) for size in (6, 7, 8)):
        for between, got, want in zip(BETWEEN, run(session, x), module(x), strict=True):
            assert got.shape == want.shape and (got - want).norm() < 0.01 * want.norm(), between


def test_functions_keep_their_digits_at_extremes(tmp_path):
    def functions(x):
        pairs = torch.logaddexp(x, x - 1), torch.logaddexp2(x, x), x // 0.1, functional.softplus(x, 2.0, 5.0)
        return [functional.logsigmoid(x), x.expm1(), x.abs().log1p(), x.sigmoid().log(), *pairs]

    sizes = torch.tensor([0, 1e-20, 1e-7, 1e-3, 0.5, 1, 9, 30, 80])
    x = torch.stack([sizes, -sizes])
    session = captured(Then(nn.Identity(), functions), (torch.randn(2, 9),), tmp_path)
    for index, (got, want) in enumerate(zip(run(session, x), functions(x), strict=True)):
        torch.testing.assert_close(got, want, rtol=1e-5, atol=2e-7 if index in (3, 5, 7) else 1e-30)


def test_a_wrong_translation_by_torch_onnx_is_refused(tmp_path, monkeypatch):
    monkeypatch.delitem(RULES, torch.ops.aten.log_sigmoid.default)
    with pytest.raises(fq.ExportError, match="log_sigmoid.*translation is off"):
        captured(Then(nn.Identity(), functional.logsigmoid), (torch.randn(2, 9),), tmp_path)


@pytest.mark.parametrize("preset", ["w8a16", "w8a8", "w8a8-dynamic"])
@pytest.mark.parametrize("squeeze", [lambda x: x.squeeze(0), torch.squeeze])
def test_a_batch_of_one_is_squeezed(preset, squeeze, export):
    model = nn.Sequential(Then(nn.Linear(32, 32), squeeze), nn.Linear(32, 8), nn.Softmax(-1))
    module = fq.quantize(model, fq.preset(preset, algorithms=[]), [torch.randn(1, 32) for _ in range(40)])
    session = export(module).session
    for x in (torch.randn(1, 32), torch.randn(3, 32)):
        for y in (run(session, x)[0], module(x), fq.lower(module)(x)):
            torch.testing.assert_close(y, model(x), rtol=0, atol=0.03)


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x: x.sin() if x.shape[1] <= 1024 else x.cos(), (3, 1024), (3, 1025)),
        (lambda x: x.sin() if x.shape[0] * x.shape[1] != 4096 else x.cos(), (3, 1024), (4, 1024)),
        (lambda x: x.squeeze(0).transpose(0, -1), (3, 5), (1, 5)),
    ],
)
def test_a_file_fails_at_sizes_for_which_it_does_not_hold(function, good, bad, tmp_path):
    session = captured(Then(nn.Identity(), function), (torch.randn(2, 10),), tmp_path)
    x = torch.randn(good)
    torch.testing.assert_close(run(session, x)[0], function(x))
    with pytest.raises(Exception, match="this model needs"):
        run(session, torch.randn(bad))


def test_a_write_to_an_input_is_no_output(tmp_path):
    session = captured(Then(nn.ReLU(inplace=True), torch.neg), (torch.randn(2, 5),), tmp_path)
    x = torch.randn(3, 4)
    torch.testing.assert_close(run(session, x), [-x.relu()])


def test_inputs_that_share_a_size_must_agree_or_broadcast(tmp_path):
    class Product(nn.Module):
        def forward(self, x, y):
            return x * y.expand_as(x)

    session = captured(Product(), (torch.randn(2, 5), torch.randn(2, 5)), tmp_path)
    x, y = torch.randn(3, 4), torch.randn(1, 4)
    torch.testing.assert_close(run(session, x, y)[0], x * y)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(session, x, torch.randn(2, 4))
