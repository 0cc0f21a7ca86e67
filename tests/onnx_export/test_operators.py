"""Layers and plain operators, against PyTorch."""

import warnings

import onnxruntime
import pytest
import torch
import zoo
from torch import nn
from torch.nn import functional

import fxquant as fq
from fxquant import Dtype
from fxquant.backends.onnx import export_program, fallback
from fxquant.config.specs import per_channel, per_group
from fxquant.frontends import capture
from fxquant.numerics.grid import Grid
from fxquant.numerics.tensor import QuantizedTensor


class Apply(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def run_captured(model, example, other, path):
    """Exports a model as it was captured, with no pass run and no layer marked."""
    export_program(capture(model, (example,)), path, verify=False)
    session = onnxruntime.InferenceSession(path)
    with torch.no_grad():
        expected = model(other)
    actual = session.run(None, {"x": other.numpy()})
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        torch.testing.assert_close(torch.from_numpy(got), want, rtol=1e-4, atol=1e-5, msg=f"result {index}")


def arithmetic(_, x):
    whole = (x * 5).long()
    return [
        *(whole // 3, whole % -3, x % 0.7, 1 - x, x.add(whole, alpha=2), whole / 2, 2**x, x.abs().rsqrt()),
        *((whole > 0.5) | (x != 0), ~(x < 0), torch.where(x > 0, x > 1, x < -1), x.masked_fill(x > 0, 2)),
        *(x.clamp(-1, 0.5), x.clamp_max(0), whole.clamp_min(1), functional.hardswish(x), whole.relu()),
        *(
            functional.hardsigmoid(x),
            functional.leaky_relu(x, 0.2),
            functional.relu6(x * 9),
            x.log_softmax(1),
        ),
        *(x.sum(), x.mean(), x.mean((2, 3)), x.amax(1, True), (x > 2).any(1), (x > -2).all(), x.min()),
        *(x.argmax(1), whole.div(4, rounding_mode="floor"), x.triu(1), x.tril(-1)),
        *(whole.cumsum(-1), *x.topk(2, 1, False), *x.sort(-1, True), x * (x.shape[0] / 2)),
    ]


def layout(_, x):
    rows, columns = torch.arange(x.shape[0]), torch.tensor([[2], [-1]])
    return [
        *(x.flatten(1, 2), x.flatten(1), x.unflatten(1, (2, 2)), x.movedim(1, -1), x[:, :1].squeeze(1), x.mT),
        *(x.repeat(2, 1, 1, 1, 2), x.repeat_interleave(2, 1), x.narrow(2, -3, 2), x[:, -1, 1::2]),
        *(x[rows, :, columns], x[:, columns, columns - 1], x.index_select(1, columns[0]), *x.unbind(1)),
        *(
            torch.stack([x, -x], -1),
            *x.split(3, 1),
            x.gather(1, (x > 0).long()),
            x.new_full((x.shape[0],), 3),
        ),
        *(functional.pad(x, (1, 2, 0, 1), value=3), functional.pad(x, (1, 2, 2, 1), "reflect")),
    ]


def neural(self, x):
    attention, blind = (
        functional.scaled_dot_product_attention,
        (x[:, :1, :, :1] > 0) & (x[:, :1, :, :1].mT > 0),
    )
    return [
        *(functional.max_pool2d(x, 3, 2, 1, ceil_mode=True), functional.avg_pool2d(x, 3, 2, 1)),
        *(functional.avg_pool1d(x[:, 0], 2), functional.adaptive_avg_pool2d(x, (2, 3)), self.norm(x)),
        *(attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True), attention(x, x, x, blind)),
        *(functional.layer_norm(x.movedim(1, -1), (4,)), functional.rms_norm(x.movedim(1, -1), (4,))),
    ]


def vision(_, x):
    places, grid = (x[:, :2] > 0).long()[:, :1], x[:, :2].movedim(1, -1).tanh()
    return [
        *(functional.group_norm(x, 2), functional.softplus(x), functional.elu(x, 0.5), functional.mish(x)),
        *(functional.celu(x, 2.0), x.flip(1, 3), x.round(), x.floor(), x.fmod(0.7), x % -0.7, x.argmin(1)),
        *(x.prod(1), x.logsumexp((1, 2)), x.scatter(1, places, -x), x.scatter_add(1, places, x)),
        torch.einsum("bchw,bdhw->bcd", x, x),
        functional.grid_sample(x, grid, padding_mode="border", align_corners=False),
    ]


@pytest.mark.parametrize("function", [arithmetic, layout, neural, vision])
def test_plain_operators(function, tmp_path, monkeypatch):
    monkeypatch.setattr(fallback, "translate", lambda call: pytest.fail(f"no rule for {call.node.target}"))
    model = Apply(function, norm=zoo.randomize(nn.BatchNorm2d(4, affine=False))).eval()
    run_captured(model, torch.randn(2, 4, 5, 7), torch.randn(3, 4, 5, 7), tmp_path / "model.onnx")


def test_other_operators_are_translated_by_torch_onnx(tmp_path, capfd):
    def function(_, x):
        chosen = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return [functional.interpolate(x, size=(2 * x.shape[2], 3)), *chosen.max(1)]

    run_captured(Apply(function), torch.randn(2, 4, 5, 7), torch.randn(3, 4, 6, 7), tmp_path / "model.onnx")
    assert capfd.readouterr() == ("", "")


def test_an_operator_that_onnx_lacks_is_named(tmp_path):
    model = Apply(lambda self, x: torch.special.bessel_j0(self.layer(x)), layer=nn.Linear(8, 8))
    module = fq.quantize(model, "w8a16", example_inputs=torch.randn(2, 8))
    with pytest.raises(fq.ExportError, match="bessel_j0"):
        fq.export(module, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_module_that_calls_our_operators_itself(tmp_path):
    ours, grid = torch.ops.fxquant, "uint4 scope=group axes=1 group_size=32 symmetric=False"
    weight = QuantizedTensor.from_float(torch.randn(10, 768), Grid.parse(grid))

    def function(self, x):
        decoded = ours.dequantize_weight(self.packed, grid, [10, 768], x.dtype, self.scale, self.zero_point)
        return [ours.hadamard(x, 12), ours.hadamard(x, 384), (x @ decoded.T) / 32]

    buffers = zip(("packed", "scale", "zero_point"), (weight.packed, *weight.params), strict=False)
    model = Apply(function, **{name: nn.Buffer(tensor) for name, tensor in buffers})
    run_captured(model, torch.randn(2, 3, 768), torch.randn(1, 7, 768), tmp_path / "model.onnx")


STATIC = fq.QuantizationConfig(
    input_tensors=fq.QuantizationSpec(Dtype.int8),
    output_tensors=fq.QuantizationSpec(Dtype.int8),
    weight=per_channel(Dtype.int8),
    bias=per_channel(Dtype.int32),
)
GROUPED = fq.QuantizationConfig(weight=per_group(Dtype.uint4, 4))
CONVOLUTIONS = {
    "1d": (lambda: nn.Conv1d(8, 6, 4, padding="same", dilation=3), (2, 8, 9)),
    "3d": (lambda: nn.Conv3d(8, 6, (1, 2, 3), stride=2, padding=1), (2, 8, 3, 4, 5)),
    "transposed": (lambda: nn.ConvTranspose2d(8, 6, 3, 2, 1, output_padding=1, groups=2), (2, 8, 4, 5)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("rule", [STATIC, GROUPED], ids=["static", "grouped"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, rule, export):
    build, shape = CONVOLUTIONS[name]
    x = (torch.randn(shape),)
    module = fq.quantize(build(), fq.Config(rule), [x])
    file = export(module)
    assert file.error(module, x) < 1e-3
    assert file.kernels["QLinearConv"] == (rule is STATIC and name != "transposed")


@pytest.mark.parametrize(("mode", "padding_idx"), [("sum", None), ("mean", 2), ("max", 2)])
def test_embedding_bags(mode, padding_idx, export):
    def function(self, ids):
        factors = ids.float() if mode == "sum" else None
        return self.bag(ids, torch.tensor([0, 0, 1, 4]), factors)

    model = Apply(function, bag=nn.EmbeddingBag(9, 8, mode=mode, padding_idx=padding_idx))
    ids = (torch.tensor([2, 5, 2, 7, 0, 8, 8]),)
    config = fq.Config(GROUPED, layer_type_quant_config={nn.EmbeddingBag: GROUPED})
    module = fq.quantize(model, config, example_inputs=ids)
    file = export(module)
    assert file.error(module, ids) < 1e-6 and not file.kernels["DequantizeLinear"]


EXPERTS = {
    "batched": lambda self, x: torch.bmm(x.expand(4, -1, -1), self.experts.mT),
    "gathered": lambda self, x: torch.bmm(self.experts[x[:, :4].argmax(-1)], x[:, :, None]),
}


@pytest.mark.parametrize("spec", [per_channel(Dtype.int8), per_group(Dtype.uint4, 16), STATIC.input_tensors])
@pytest.mark.parametrize("name", EXPERTS)
def test_stacks_of_experts(name, spec, export):
    model, x = Apply(EXPERTS[name], experts=nn.Parameter(torch.randn(4, 10, 32))), (torch.randn(5, 32),)
    module = fq.quantize(model, fq.Config(fq.QuantizationConfig(weight=spec)), example_inputs=x)
    file = export(module)
    assert "FLOAT" not in file.stored(least=1280) and file.error(module, x) < 1e-6
    assert file.kernels["DequantizeLinear"] == (name == "batched")


@pytest.mark.parametrize(
    ("preset", "kernel"),
    [("w4a16", "MatMulNBits"), ("w8a8-dynamic", "MatMulIntegerToFloat"), ("fp8", None), ("nvfp4", None)],
)
def test_routed_experts_of_which_one_gets_no_token(preset, kernel, export):
    def function(self, x):
        return torch.ops.fxquant.expert_linear(x, self.experts, self.ends)

    ends = nn.Buffer(torch.tensor([1, 1, 2], dtype=torch.int32))
    model = Apply(function, experts=nn.Parameter(torch.randn(3, 12, 64)), ends=ends)
    x = (torch.randn(5, 64),)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fq.FxQuantWarning)  # about the expert that no token reaches
        module = fq.quantize(model, fq.preset(preset, algorithms=[]), [x])
    file = export(module)
    assert file.error(module, x, exact=True) < 1e-5
    assert kernel is None or file.kernels[kernel] == 3
