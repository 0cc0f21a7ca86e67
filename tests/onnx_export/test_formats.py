"""Every kind of grid, on weights and on activations."""

import dataclasses

import numpy as np
import onnx
import pytest
import torch
import zoo
from onnx.reference import ReferenceEvaluator
from torch import nn

import fxquant as fq
from fxquant import Dtype, RoundType, ScaleType
from fxquant import QuantizationSpec as Spec
from fxquant.config.dtypes import ScaleRule
from fxquant.config.specs import mx, nvfp4, per_channel, per_group, per_token

WIDTH = 80  # leaves a short last group of 32


def config(**rule):
    rule = fq.QuantizationConfig(**rule)
    return fq.Config(rule, layer_type_quant_config={nn.Embedding: rule})


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(33, WIDTH), nn.Linear(WIDTH, 33)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids))


def gguf(name):
    return fq.preset(f"gguf-{name}").global_quant_config.weight


WEIGHTS = {
    "int2 with an odd number of outputs": (per_group(Dtype.int2, 16), "INT4", True),
    "int3": (per_channel(Dtype.int3), "INT4", True),
    "int4 per tensor": (Spec(Dtype.int4), "INT4", True),
    "uint4 in odd groups": (per_group(Dtype.uint4, 7), "UINT4", False),
    "uint4 in groups of rows": (dataclasses.replace(per_group(Dtype.uint4, 8), ch_axis=0), "UINT4", False),
    "int8 per column": (dataclasses.replace(per_channel(Dtype.int8), ch_axis=1), "INT8", False),
    "asymmetric int8": (per_channel(Dtype.int8, symmetric=False, scale_type=ScaleType.pof2), "INT8", True),
    "uint16": (per_channel(Dtype.uint16, scale_type=ScaleType.bfloat16), "UINT16", False),
    "int32": (per_channel(Dtype.int32), "INT32", False),
    "uint32": (per_group(Dtype.uint32, 32), "UINT32", False),
    "bfloat16": (Spec(Dtype.bfloat16), "BFLOAT16", False),
    "fp8": (Spec(Dtype.fp8_e4m3), "FLOAT8E4M3FN", False),
    "fp8 e5m2": (per_channel(Dtype.fp8_e5m2), "FLOAT8E5M2", False),
    "mxfp6": (mx(Dtype.fp6_e3m2), "FLOAT8E4M3FN", False),
    "mxint8": (mx(Dtype.int8), "INT8", True),
    "q4_0": (gguf("q4_0"), "INT4", True),
    "q4_1": (gguf("q4_1"), "UINT4", True),
    "q4_k": (gguf("q4_k"), "UINT4", True),
    "q6_k": (gguf("q6_k"), "INT8", True),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_weights_keep_their_codes_in_one_copy(name, export):
    spec, stored, fuses = WEIGHTS[name]
    ids = (torch.randint(33, (3, 5)),)
    module = fq.quantize(Tied(), config(weight=spec), example_inputs=ids)
    file = export(module)
    assert file.stored(least=33 * WIDTH) == {stored: 33 * WIDTH}
    assert file.error(module, ids, exact=True) < 1e-6
    assert not fuses or file.kernels["MatMulNBits"] == 1


@pytest.mark.parametrize("dtype", [Dtype.int2, Dtype.uint2])
def test_two_bit_weights_take_two_bits(dtype, export):
    x = (torch.randn(3, WIDTH),)
    module = fq.quantize(nn.Linear(WIDTH, 256), config(weight=per_group(dtype, 32)), example_inputs=x)
    file = export(module)
    (codes,) = (tensor for tensor in file.model.graph.initializer if tensor.dims == [WIDTH, 256])
    assert len(codes.raw_data) == WIDTH * 256 // 4 and file.kernels["MatMulNBits"] == 1
    assert file.error(module, x) < 0.02 and file.error(module, x, exact=True) < 1e-6


@pytest.mark.parametrize(("spec", "scales"), [(mx(Dtype.fp4), "FLOAT8E8M0"), (nvfp4(), "FLOAT8E4M3FN")])
def test_fp4_is_widened_for_onnx_runtime_unless_it_is_asked_for(spec, scales, export, capsys):
    ids = (torch.randint(33, (3, 5)),)
    module = fq.quantize(Tied(), config(weight=spec), example_inputs=ids)
    file = export(module, widen_fp4=False)
    assert "each layer matches" in capsys.readouterr().out
    assert file.stored()["FLOAT4E2M1"] == 33 * WIDTH and scales in file.stored()
    (logits,) = ReferenceEvaluator(file.model).run(None, {"ids": ids[0].numpy()})
    assert zoo.distance(torch.from_numpy(logits), zoo.logits(module, ids)) < 1e-6
    assert export(module).error(module, ids) < 1e-6


def static_per_channel(dtype, **fields):
    return dataclasses.replace(per_channel(dtype, **fields), ch_axis=-1)


ACTIVATIONS = {
    "int8": Spec(Dtype.int8),
    "int8 reduced": Spec(Dtype.int8, reduce_range=True),
    "int8 floor": Spec(Dtype.int8, round_method=RoundType.floor),
    "uint8 offset": Spec(Dtype.uint8, float_offset=True),
    "uint4 per channel": static_per_channel(Dtype.uint4),
    "int4 halves away": Spec(Dtype.int4, round_method=RoundType.round, scale_type=ScaleType.pof2),
    "int16": Spec(Dtype.int16, reduce_range=True),
    "uint32": Spec(Dtype.uint32),
    "float16": Spec(Dtype.float16),
    "dynamic bfloat16": Spec(Dtype.bfloat16, is_dynamic=True),
    "fp8": Spec(Dtype.fp8_e4m3),
    "fp8 e5m2 floor": static_per_channel(Dtype.fp8_e5m2, round_method=RoundType.floor),
    "fp4": Spec(Dtype.fp4, scale_type=ScaleType.pof2),
    "dynamic uint8 per tensor": Spec(Dtype.uint8, is_dynamic=True),
    "int4 per token": per_token(Dtype.int4, symmetric=False, scale_type=ScaleType.float16),
    "symmetric uint8 per token": per_token(Dtype.uint8, symmetric=True, round_method=RoundType.round),
    "fp8 per token": per_token(Dtype.fp8_e4m3, scale_type=ScaleType.bfloat16),
    "dynamic per channel": static_per_channel(Dtype.int8, is_dynamic=True),
    "signed scales": per_group(Dtype.int4, 32, signed_scale=True, is_dynamic=True),
    "offsets": per_group(Dtype.uint4, 32, float_offset=True, scale_type=ScaleType.float16, is_dynamic=True),
    "groups of tokens": dataclasses.replace(per_group(Dtype.int8, 2, is_dynamic=True), ch_axis=1),
    "mxfp8": mx(Dtype.fp8_e4m3, is_dynamic=True),
    "mxfp6 floor": mx(Dtype.fp6_e2m3, is_dynamic=True, scale_rule=ScaleRule.floor),
    "mxfp4": mx(Dtype.fp4, is_dynamic=True),
    "mxint8 ceil": mx(Dtype.int8, is_dynamic=True, scale_rule=ScaleRule.ceil),
    "nvfp4": nvfp4(is_dynamic=True),
}


def awkward(*shape):
    """Noise, with tokens of zeros, of ties and powers of two, and of tiny values."""
    x = torch.randn(*shape, WIDTH)
    x[0, 0], x[0, 1], x[0, 2] = 0, torch.arange(-40, 40) / 8, x[0, 2] * 1e-8
    return x


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_round_to_the_same_values(name, export):
    layer = nn.Linear(WIDTH, WIDTH, bias=False)
    nn.init.eye_(layer.weight)
    module = fq.quantize(layer, config(input_tensors=ACTIVATIONS[name]), [awkward(2, 4)])
    x = awkward(3, 5) * 2  # beyond the calibrated range
    torch.testing.assert_close(export(module).logits((x,)), zoo.logits(module, x), rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("keep_int8", [False, True])
@pytest.mark.parametrize(
    "spec", [Spec(Dtype.int8), Spec(Dtype.uint8), per_token(Dtype.int8, symmetric=False)]
)
def test_integer_products_cannot_saturate_without_vnni(spec, keep_int8, export):
    layer, x = nn.Linear(WIDTH, 16), (torch.randn(2, 5, WIDTH),)
    module = fq.quantize(layer, config(input_tensors=spec, weight=per_channel(Dtype.int8)), [x])
    file = export(module, keep_int8=keep_int8)
    assert file.stored(least=16 * WIDTH) == {"INT8" if keep_int8 else "UINT8": 16 * WIDTH}
    assert file.kernels["MatMulIntegerToFloat"] == 1
    if not keep_int8:
        assert file.error(module, x) < 1e-5


def test_seven_bit_weights_stay_signed_for_the_faster_kernel(quantized, export):
    tensors = export(quantized("resnet", "w8a8")).model.graph.initializer
    filters = [onnx.numpy_helper.to_array(tensor) for tensor in tensors if len(tensor.dims) == 4]
    assert len(filters) == 12
    assert all(codes.dtype == np.int8 and np.abs(codes.astype(int)).max() <= 64 for codes in filters)


class SharedRange(nn.Module):
    """The ReLU's output takes a symmetric grid, so deleting the ReLU would let negative values through."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 8)

    def forward(self, x):
        return self.layer(x.relu().transpose(0, 1)) + self.layer(x.relu()).transpose(0, 1)


@pytest.mark.parametrize("spec", [Spec(Dtype.fp8_e4m3), Spec(Dtype.int4), Spec(Dtype.uint4, symmetric=True)])
def test_a_relu_before_a_symmetric_grid_survives(spec, export):
    x = (torch.randn(2, 3, 16),)
    module = fq.quantize(SharedRange(), config(input_tensors=spec, weight=Spec(Dtype.fp8_e4m3)), [x])
    assert export(module).error(module, x) < 1e-6


def test_the_runtime_rounds_nothing_of_its_own_accord(export):
    """Its optimizer would quantize the excluded layer, and merge each output's grid with the next input's."""
    model = nn.Sequential(*(nn.Conv2d(8, 8, 1) for _ in range(4)))
    rule = fq.QuantizationConfig(
        input_tensors=Spec(Dtype.uint8),
        output_tensors=Spec(Dtype.int8),
        weight=per_channel(Dtype.int8),
        bias=per_channel(Dtype.int32),
    )
    x = (torch.randn(2, 8, 5, 5),)
    module = fq.quantize(model, fq.Config(rule, exclude=["1"]), [x])
    assert export(module).error(module, x) < 1e-6


@pytest.mark.parametrize("bias", [per_channel(Dtype.int32), None], ids=["int32", "float"])
def test_the_bias_of_a_dead_channel_does_not_overflow(bias, export):
    layer, x = nn.Conv2d(8, 8, 3), (torch.randn(2, 8, 5, 5),)
    with torch.no_grad():
        layer.weight[0] *= 1e-12
        layer.bias[0] = 1
    bytes_ = Spec(Dtype.uint8)
    rule = config(input_tensors=bytes_, output_tensors=bytes_, weight=per_channel(Dtype.int8), bias=bias)
    file = export(fq.quantize(layer, rule, [x]))
    assert file.error(layer, x) < 0.02
    assert file.kernels["QLinearConv"] == (bias is not None)


UINT8, FP8 = Spec(Dtype.uint8), Spec(Dtype.fp8_e4m3)
BY_CHANNEL = dataclasses.replace(per_channel(Dtype.uint8), ch_axis=1)
# (inputs, weight, outputs) that look like an integer kernel's, but that none can read.
LOOKALIKES = {
    "zero points for each output": (UINT8, per_channel(Dtype.uint8), UINT8),
    "weight scales for each input": (UINT8, BY_CHANNEL, UINT8),
    "weight groups": (UINT8, per_group(Dtype.int8, 16), UINT8),
    "input scales for each channel": (BY_CHANNEL, per_channel(Dtype.int8), UINT8),
    "output scales for each channel": (UINT8, per_channel(Dtype.int8), BY_CHANNEL),
    "16 bits": (Spec(Dtype.int16), per_channel(Dtype.int8), UINT8),
    "fp8": (FP8, FP8, FP8),
}


@pytest.mark.parametrize("name", LOOKALIKES)
@pytest.mark.parametrize("shape", [(4, 32), (2, 32, 3, 3)], ids=["linear", "conv"])
def test_grids_with_no_integer_kernel_are_computed_correctly(name, shape, export):
    inputs, weight, outputs = LOOKALIKES[name]
    layer = nn.Linear(32, 32, bias=False) if len(shape) == 2 else nn.Conv2d(32, 32, 1, bias=False)
    x = (torch.randn(shape),)
    module = fq.quantize(layer, config(input_tensors=inputs, weight=weight, output_tensors=outputs), [x])
    assert export(module).error(module, x, exact=True) < 1e-3
