"""A plan against what quantizing then does."""

import dataclasses
import json

import export_kit
import kit
import pytest
import torch
import transformers as hf
import zoo
from torch import nn

import fxquant as fq


def formats(report):
    return [(layer.name, layer.weight, layer.inputs, layer.nbytes) for layer in report.layers]


def folder_bytes(folder, pattern="*"):
    return sum(file.stat().st_size for file in folder.glob(pattern))


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llama", kit.plain("w4a16", exclude=["*.1.mlp"])),
        ("llama", kit.plain("nvfp4", kv_cache="int8")),
        ("llama", fq.preset("w8a16", algorithms=["rotation"])),
        ("depthwise", kit.plain("w8a8")),
    ],
)
def test_the_plan_is_what_results(name, config, tmp_path):
    plan, quantized = fq.plan(zoo.model(name), config), kit.quantize(name, config)
    report = fq.inspect(quantized)
    fq.save(quantized, tmp_path)
    assert formats(plan) == formats(report)
    assert plan.quantized_fraction == pytest.approx(report.quantized_fraction)
    assert plan.nbytes == pytest.approx(report.nbytes, rel=0.002)
    # In so small a model the description outweighs the weights.
    assert plan.file_bytes == pytest.approx(folder_bytes(tmp_path), rel=0.15)
    assert not any(weight.is_meta for weight in zoo.model(name).parameters())


@pytest.mark.parametrize(
    ("preset", "target"),
    [("gguf-q4_k", "gguf"), ("w4a16", "compressed-tensors"), ("mxfp4", "quark"), ("w3a16", "onnx")],
)
def test_an_export_has_the_planned_size(preset, target, tmp_path):
    shape = zoo.DECODER | {"hidden_size": 256, "intermediate_size": 1056, "num_hidden_layers": 1}
    model, config = hf.LlamaForCausalLM(hf.LlamaConfig(**shape)).eval(), kit.plain(preset, target=target)
    path = tmp_path / f"model.{target}" if target in ("gguf", "onnx") else tmp_path
    fq.export(export_kit.quantize(model, config), path, target)
    plan = fq.plan(model, config)
    assert plan.format == target
    assert plan.file_bytes == pytest.approx(folder_bytes(tmp_path, "model.*"), rel=0.02)


def test_a_folder_needs_only_its_config(tmp_path):
    zoo.model("llama").config.save_pretrained(tmp_path)
    rules = {"*.mlp.*": fq.preset("w8a16").global_quant_config}
    config = dataclasses.replace(fq.preset("w4a16", exclude=["*.0.mlp.up_proj"]), layer_quant_config=rules)
    plan = fq.plan(tmp_path, config)
    excluded, ruled = plan.patterns
    assert excluded.layers == ruled.overruled == ("model.layers.0.mlp.up_proj",) and len(ruled.layers) == 6
    assert (plan.leftovers[0].nbytes, plan.leftovers[0].reason) == (
        4 * 64 * 96,
        "excluded by '*.0.mlp.up_proj'",
    )
    assert plan.recipe == ("refit",) and len(plan.scale_groups) == 8
    assert [site.name[:2] for site in plan.rotation_sites] == ["r1", "r2", "r2", "r3", "r3"]
    assert plan.streamed_memory_bytes < plan.memory_bytes
    assert json.loads(plan.to_json())["nbytes"] == plan.nbytes
    assert "model.layers.1.self_attn.k_proj" in plan.to_text(every_layer=True)


@pytest.mark.parametrize("name", ["mixtral", "gpt2", "vit"])
def test_a_model_on_the_meta_device(name):
    with torch.device("meta"):
        model = zoo.ZOO[name].build()
    plan = fq.plan(model, "w8a16")
    assert plan.float_bytes == sum(weight.nbytes for weight in model.parameters())
    assert plan.quantized_fraction > 0.95 and not [
        event for event in plan.events if event.outcome == "fallback"
    ]


def test_all_that_the_target_refuses_is_listed():
    config = fq.preset("w8a8", algorithms=[fq.RotationConfig(r4=True)], kv_cache="fp8", target="gguf")
    plan = fq.plan(zoo.model("llama"), config)
    for refusal, subject in zip(
        plan.refusals, ("rotation with r4", "KV cache", "the activations"), strict=True
    ):
        assert subject in refusal and refusal in str(plan)
    with pytest.raises(fq.ConfigError) as raised:
        kit.prepare("llama", config)
    assert str(raised.value) == plan.refusals[0]


def test_plain_modules_with_and_without_an_example():
    assert fq.plan(nn.Sequential(nn.Linear(64, 8, bias=False)), "w8a16").nbytes == 8 * (64 + 4)
    two_inputs = kit.Function(lambda self, x, y: self.layer(x) + y, layer=nn.Linear(64, 8))
    with pytest.raises(fq.CaptureError, match="example_inputs"):
        fq.plan(two_inputs, "w8a16")
    assert len(fq.plan(two_inputs, "w8a16", (torch.randn(2, 64), torch.randn(2, 8))).layers) == 1


def test_eager_mode():
    config, model = kit.eager(kit.plain("w4a16", exclude=["*.0.mlp"])), zoo.build("llama")
    plan = fq.plan(model, config)
    report = fq.inspect(fq.quantize(model, config))
    assert plan.quantized_fraction == pytest.approx(report.quantized_fraction)
    assert plan.nbytes == pytest.approx(report.nbytes, rel=0.01)
    assert plan.leftovers[0].reason == "excluded by '*.0.mlp'"


def test_eager_mode_plans_the_same_export_as_graph_mode():
    config = kit.plain("w4a16", target="compressed-tensors")
    graph, eager = (fq.plan(zoo.build("llama"), own) for own in (config, kit.eager(config)))
    assert eager.format == graph.format and eager.file_bytes == pytest.approx(graph.file_bytes, rel=0.01)


def test_eager_mode_lists_what_the_target_refuses():
    plan = fq.plan(zoo.build("llama"), kit.eager(kit.plain("w8a8", target="gguf")))
    assert "the activations" in plan.refusals[0] and plan.quantized_fraction > 0.9


def test_each_float_weight_has_its_reason_once():
    def forward(self, x):
        return self.b(self.a(x)) * self.table

    table = nn.Parameter(torch.ones(2, 8))
    model = kit.Function(forward, a=nn.Linear(64, 64), b=nn.Linear(64, 8), table=table)
    plan = fq.plan(model, fq.preset("w8a16", exclude=["a"]), torch.randn(2, 64))
    reasons = {leftover.name: leftover.reason for leftover in plan.leftovers}
    assert reasons["a.weight"] == "excluded by 'a'" and reasons["a.bias"] == "a bias or a norm's weight"
    assert reasons["table"] == "it is read by mul.Tensor, not by a layer"
    assert str(plan).count("excluded by") == str(plan).count("not by a layer") == 1


def test_faults(tmp_path):
    with pytest.raises(fq.ConfigError, match="nearest are '0'"):
        fq.plan(nn.Sequential(nn.Linear(4, 4)), fq.preset("w8a16", exclude=["00"]))
    with pytest.raises(fq.LoadError, match="Cannot load"):
        fq.plan(tmp_path, "w8a16")
    with pytest.raises(fq.CaptureError, match="nn.Module"):
        fq.plan(42, "w8a16")
