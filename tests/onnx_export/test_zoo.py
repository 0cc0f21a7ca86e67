"""Whole models in a default ONNX Runtime session, against the frozen graph."""

import dataclasses

import numpy as np
import pytest
import torch
import zoo
from torch import nn

import fxquant as fq

SIZES = [(1, 1), (2, 2), (7, 7), (1, 7), (7, 1)]
# A code that flips at a tie, or MatMulNBits rounding its input, moves a tiny model by about this much.
FLIPS = 0.03


def count(module, target):
    return sum(target in str(node.target) for node in module.graph_module.graph.nodes)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_static_int8_runs_on_integer_kernels_at_every_size(name, quantized, export, tmp_path):
    module = quantized(name, "w8a8")
    fq.save(module, tmp_path / "saved")
    file = export(fq.load(tmp_path / "saved"))
    errors = [file.error(module, zoo.batch(name, *size), exact=True) for size in SIZES]
    assert max(errors) < FLIPS and np.median(errors) < 1e-5
    assert file.error(module, zoo.batch(name)) < FLIPS

    floats = {"FLOAT"} if name == "vit" else set()  # its position table is no layer's weight
    assert set(file.stored(least=1024)) <= {"INT8", "UINT8", *floats}
    assert {node.domain for node in file.model.graph.node} == {""}
    kernels, routers = file.kernels, 2 * (name == "mixtral")
    products = count(module, "aten.linear") - routers + 4 * count(module, "expert_linear")
    assert sum(kernels[op] for op in ("MatMulIntegerToFloat", "QLinearMatMul", "MatMulNBits")) == products
    assert kernels["QLinearConv"] == count(module, "aten.conv2d") and not kernels["Gemm"]


@pytest.mark.parametrize(("name", "adds"), [("resnet", 3), ("depthwise", 2)])
def test_a_cnn_stays_in_integers_from_its_input_on(name, adds, quantized, export):
    kernels = export(quantized(name, "w8a8")).kernels
    assert (kernels["QuantizeLinear"], kernels["DequantizeLinear"]) == (1, 0)
    assert (kernels["QLinearAdd"], kernels["QLinearGlobalAveragePool"]) == (adds, 1)


@pytest.mark.parametrize(("name", "products"), [("llama", 15), ("gpt2", 9)])
def test_four_bit_weights_fuse_and_a_tied_table_is_stored_once(name, products, quantized, export):
    module = quantized(name, "w4a16")
    file = export(module)
    assert file.kernels["MatMulNBits"] == products and not file.kernels["DequantizeLinear"]
    tables = [tensor for tensor in file.model.graph.initializer if sorted(tensor.dims) == [64, zoo.VOCAB]]
    assert len(tables) == 1
    assert set(file.stored(least=1024)) == {"UINT4", "INT8"}
    for size in SIZES:
        assert file.error(module, zoo.batch(name, *size), exact=True) < 1e-5
    assert file.error(module, zoo.batch(name)) < FLIPS


def test_dynamic_int8_uses_integer_products_with_a_scale_for_each_token(quantized, export):
    module = quantized("bert", "w8a8-dynamic")
    file = export(module)
    assert file.kernels["MatMulIntegerToFloat"] == 14
    errors = [file.error(module, zoo.batch("bert", *size), exact=True) for size in SIZES]
    assert max(errors) < FLIPS and np.median(errors) < 1e-5


@pytest.mark.parametrize(("dtype", "edge"), [(torch.float16, "float16"), (torch.bfloat16, "float")])
@pytest.mark.parametrize(("name", "preset"), [("llama", "w4a16"), ("depthwise", "w8a8")])
def test_half_precision_models(name, preset, dtype, edge, quantized, export):
    module, inputs = quantized(name, preset, dtype), zoo.batch(name)
    inputs = tuple(x.to(dtype) for x in inputs) if isinstance(inputs, tuple) else inputs
    file = export(module)
    assert file.session.get_outputs()[0].type == f"tensor({edge})"
    assert file.kernels["MatMulNBits"] == 15 or file.kernels["QLinearConv"] == 7
    assert file.error(module, inputs) < FLIPS


def test_names_and_axes_are_the_models_own(quantized, export):
    session = export(quantized("t5", "w8a8")).session
    inputs = {entry.name: entry.shape for entry in session.get_inputs()}
    assert {"input_ids", "attention_mask", "decoder_input_ids"} <= set(inputs)
    logits = session.get_outputs()[0]
    assert (logits.name, logits.shape) == ("logits", [*inputs["decoder_input_ids"], zoo.VOCAB])
    assert inputs["input_ids"][0] == logits.shape[0] and inputs["input_ids"][1] != logits.shape[1]


def test_decoders_have_the_conventional_interface(quantized, export):
    session = export(quantized("llama", "w4a16")).session
    cached = [f"{layer}.{part}" for layer in (0, 1) for part in ("key", "value")]
    assert {entry.name: entry.shape for entry in session.get_inputs()} == {
        "input_ids": ["batch_size", "sequence_length"],
        "attention_mask": ["batch_size", "total_sequence_length"],
        "position_ids": ["batch_size", "sequence_length"],
        **{f"past_key_values.{name}": ["batch_size", 2, "past_sequence_length", 16] for name in cached},
    }
    assert {entry.name: entry.shape for entry in session.get_outputs()} == {
        "logits": ["batch_size", "sequence_length", zoo.VOCAB],
        **{f"present.{name}": ["batch_size", 2, "total_sequence_length", 16] for name in cached},
    }


def dynamic_cache(dtype, **fields):
    return fq.QuantizationSpec(dtype, is_dynamic=True, **fields)


CACHES = {
    "float": None,
    "int8": "int8",
    "fp8": "fp8",
    "dynamic int8": dynamic_cache(fq.Dtype.int8, symmetric=False),
    "dynamic fp8 groups": dynamic_cache(
        fq.Dtype.fp8_e4m3, qscheme=fq.QSchemeType.per_group, ch_axis=-1, group_size=8
    ),
}


@pytest.mark.parametrize(("name", "cache"), [*(("llama", cache) for cache in CACHES), ("gemma", "float")])
def test_generating_with_the_cache_from_a_padded_batch(name, cache, quantized, export):
    module = quantized(name, "w4a16", **({"kv_cache": CACHES[cache]} if CACHES[cache] else {}))
    file, ids = export(module), zoo.tokens(2, 5)
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    expected = module.generate(
        ids,
        attention_mask=mask,
        do_sample=False,
        max_new_tokens=6,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    arrays = file.arrays({"input_ids": ids, "attention_mask": mask, "position_ids": positions})
    past_names = [key for key in arrays if key.startswith("past_key_values")]
    assert len(expected.logits) == 6
    for step, wanted in enumerate(expected.logits):
        logits, *present = file.exact_session.run(None, arrays)
        assert zoo.distance(torch.from_numpy(logits[:, -1]), wanted) < (1e-5 if cache == "float" else 2e-3)
        assert logits[:, -1].argmax(-1).tolist() == expected.sequences[:, 5 + step].tolist()
        arrays = dict(zip(past_names, present, strict=True)) | {
            "input_ids": logits[:, -1:].argmax(-1),
            "attention_mask": np.pad(arrays["attention_mask"], [(0, 0), (0, 1)], constant_values=1),
            "position_ids": arrays["position_ids"][:, -1:] + 1,
        }
    assert {array.dtype.name for array in present} == {"float32" if cache == "float" else "uint8"}


def test_a_model_in_eager_mode(export):
    config = fq.preset("w8a8-dynamic", algorithms=[])
    config = dataclasses.replace(config, quant_mode=fq.QuantizationMode.eager_mode)
    x = (torch.randn(2, 5, 32),)
    module = fq.quantize(nn.Sequential(nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 40)), config, [x])
    file = export(module)
    assert file.kernels["MatMulIntegerToFloat"] == 2 and file.stored(least=1024) == {"UINT8": 48 * 72}
    assert file.error(module, (torch.randn(7, 1, 32),)) < 1e-3
