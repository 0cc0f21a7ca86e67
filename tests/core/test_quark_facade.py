import copy

import kit
import onnxruntime
import pytest
import torch
import zoo
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

import fxquant as fq

FP8 = fq.Config(global_quant_config=fq.DEFAULT_W_FP8_A_FP8_PER_TENSOR_CONFIG, exclude=["lm_head"])
MODES = pytest.mark.parametrize("mode", [lambda config: config, kit.eager], ids=["graph", "eager"])


@MODES
def test_the_original_the_returned_and_the_frozen_model_are_one(mode, tmp_path):
    model, ids = zoo.build("llama"), zoo.tokens(4, 16)
    expected = kit.quantize("llama", FP8, list(ids.split(1)))
    quantizer = fq.ModelQuantizer(mode(FP8))
    returned = quantizer.quantize_model(model, DataLoader(ids))
    assert returned is model and zoo.error(model, expected, ids) < 0.01
    frozen = quantizer.freeze(model)
    assert frozen is model and zoo.error(copy.deepcopy(model), expected, ids) < 0.01
    assert not any(p.is_floating_point() and p.shape == (96, 64) for p in model.state_dict().values())
    assert zoo.distance(model.lm_head(model.model(ids)[0]), expected(ids).logits) < 0.01
    assert model.generate(ids[:1], max_new_tokens=2, min_new_tokens=2).shape == (1, 18)

    config = fq.ExporterConfig(json_export_config=fq.JsonExporterConfig())
    config.json_export_config.kv_cache_group = []
    with pytest.warns(fq.FxQuantWarning):
        fq.ModelExporter(config=config, export_dir=tmp_path).export_safetensors_model(model, quant_config=FP8)
    written = load_file(tmp_path / "model.safetensors")["model.layers.1.mlp.up_proj.weight"]
    assert torch.equal(written.view(torch.uint8), kit.weights(expected)["model.layers.1.mlp.up_proj"].codes())


@MODES
def test_onnx_export(mode, tmp_path):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)), torch.randn(8, 16)
    config = fq.Config(global_quant_config=fq.DEFAULT_W_INT8_A_INT8_PER_TENSOR_CONFIG)
    fq.ModelQuantizer(mode(config)).quantize_model(model, [x])
    fq.ModelExporter(str(tmp_path)).export_onnx_model(model, x)
    session = onnxruntime.InferenceSession(tmp_path / "quark_model.onnx")
    (output,) = session.run(None, {session.get_inputs()[0].name: x[:3].numpy()})
    assert zoo.distance(torch.from_numpy(output), model(x[:3])) < 0.01


def test_a_model_with_no_example_or_no_graph_goes_to_eager_mode():
    quantizer = fq.ModelQuantizer(fq.Config(global_quant_config=fq.DEFAULT_W_UINT4_PER_GROUP_CONFIG))
    assert fq.inspect(quantizer.quantize_model(nn.Linear(256, 8, bias=False))).quantized_fraction == 1
    model = kit.Function(lambda m, x: m.fc(x) if x.sum() > 0 else x, fc=nn.Linear(8, 8))
    with pytest.warns(fq.FxQuantWarning, match="in eager mode. Cannot trace"):
        assert list(kit.weights(quantizer.quantize_model(model, iter([torch.rand(2, 8)])))) == ["fc"]
