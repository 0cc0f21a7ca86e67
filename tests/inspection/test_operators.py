"""The operators between the layers: their rows, their blame, and the rules that name them."""

import dataclasses

import edge_zoo
import kit
import pytest
import torch
import zoo
from torch import nn

import fxquant as fq
from fxquant.ir.pattern import Op, rewrite

aten = torch.ops.aten


class Detector(nn.Module):
    """It joins features near 1 with coordinates near 640, on which its head hardly depends."""

    def __init__(self):
        super().__init__()
        self.body, self.second, self.head = nn.Linear(16, 28), nn.Linear(28, 28), nn.Linear(32, 8)
        self.head.weight.data[:, 28:] = 0

    def forward(self, x, boxes):
        return self.head(torch.cat([self.second(self.body(x).relu()), boxes * 640], 1).unsqueeze(1))


def batches(seed):
    generator = torch.Generator().manual_seed(seed)
    return [
        (torch.randn(64, 16, generator=generator), torch.rand(64, 4, generator=generator)) for _ in range(2)
    ]


def error(model, config):
    quantized, (batch, _) = fq.quantize(model, config, batches(0)), batches(1)
    return zoo.distance(quantized(*batch), model(*batch))


CONFIG = kit.plain("w8a8", all_operators=True)


def test_a_concatenation_that_ruins_a_range_is_blamed_and_the_advice_works():
    model = Detector().requires_grad_(False)
    report = fq.inspect(fq.quantize(model, CONFIG, batches(0)), reference=model, data=batches(1))
    rows = {row.name: row for row in report.ranking}
    assert report.ranking[0].name == "cat" and rows.keys() == {"cat", "mul", "body", "second", "head"}
    assert rows["cat"].kind == "operator" and rows["cat"].effect > 100 * rows["head"].effect
    assert set(rows["cat"].outlier_channels) <= {28, 29, 30, 31} and "cat" in report.to_html()
    advice = next(piece for piece in report.advice if "--exclude=cat" in piece.command)
    assert error(model, CONFIG) > 0.3 and error(model, advice.config) < 0.06


def test_a_rule_can_widen_an_operators_result():
    wide = fq.QuantizationConfig(output_tensors=fq.QuantizationSpec(fq.Dtype.uint16))
    model, config = (
        Detector().requires_grad_(False),
        dataclasses.replace(CONFIG, layer_quant_config={"cat": wide}),
    )
    assert error(model, config) < 0.06
    layers = {layer.name: layer.inputs for layer in fq.inspect(fq.quantize(model, config, batches(0))).layers}
    assert (layers["second"], layers["head"]) == ("static uint8 per tensor", "static uint16 per tensor")


def test_an_operator_can_be_named_without_all_operators_too():
    model = Detector().requires_grad_(False)
    assert error(model, kit.plain("w8a8")) > 0.3 and error(model, kit.plain("w8a8", exclude=["cat"])) < 0.04


def test_a_name_that_lacks_its_module_is_refused_with_the_whole_one():
    model = nn.Sequential(edge_zoo.build("unet"))
    with pytest.raises(fq.ConfigError, match=r"nearest are '0\.cat'"):
        fq.prepare(model, kit.plain("w8a8", exclude=["cat"]), edge_zoo.pictures("unet"))


def test_a_pattern_that_matches_layers_names_no_operator():
    model, rule = Detector().requires_grad_(False), CONFIG.global_quant_config
    assert error(model, dataclasses.replace(CONFIG, layer_quant_config={"*": rule})) == error(model, CONFIG)


def test_dumps_show_scales_and_what_native_calls_hold():
    x = edge_zoo.pictures("residual")
    quantized = fq.quantize(edge_zoo.build("residual"), kit.plain("w8a8"), [x])
    first = next(node for node in fq.graph(quantized).nodes if node.operator == "quantize")
    scale = float(x.max() - x.min()) / 255
    assert f"scale {scale:.6g}, zero point {round(-float(x.min()) / scale)}" in str(first)
    lowered = str(fq.graph(fq.lower(quantized)))
    assert "observer" not in lowered and all(name in lowered for name in ("= native(", "stem.0", "second.0"))


def test_a_pass_that_builds_a_broken_node_is_named():
    class Mismatch(fq.Pass):
        name = "mismatch"

        def run(self, program, context):
            rule = Op(aten.relu.default, "x"), lambda p, node, x: p.insert_before(node, aten.mm.default, x, x)
            rewrite(program, [rule])

    pipeline = fq.pipeline("w8a16").insert(Mismatch(), after="canonicalize")
    with pytest.raises(fq.PassError, match=r"'mismatch' built a broken node: .* in %mm"):
        fq.prepare(Detector(), "w8a16", batches(0)[0], pipeline=pipeline)
