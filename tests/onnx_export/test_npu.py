"""The form for NPUs, against an independent reading of their rules. No NPU is run."""

import functools
import itertools
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import edge_zoo
import export_kit
import npu_rules
import numpy as np
import onnx
import pytest
import torch
import zoo
from torch import nn

import fxquant as fq

pytestmark = pytest.mark.filterwarnings("ignore:An NPU needs fixed shapes")


def config(preset="w8a8", **options):
    return fq.preset(preset, **{"algorithms": [], "target": "npu"} | options)


@functools.cache
def converted(name, preset="w8a8"):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*stays float")
        return fq.quantize(edge_zoo.build(name), config(preset), [edge_zoo.pictures(name, 32)])


def constants(path):
    graph = onnx.load(path).graph
    return graph, {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}


@pytest.mark.parametrize("preset", ["w8a8", "xint8", "a16w8", "bf16"])
@pytest.mark.parametrize("name", edge_zoo.MODELS)
def test_no_float_operator_is_left(name, preset, tmp_path):
    quantized, x, path = converted(name, preset), edge_zoo.pictures(name, 1, seed=1), tmp_path / "m.onnx"
    exported = fq.export(quantized, path)
    assert exported.format == "npu" and npu_rules.findings(path) == []
    assert not any("float operators" in notice for notice in exported.notices)
    assert zoo.distance(torch.from_numpy(npu_rules.run_unoptimized(path, x)[0]), quantized(x)) < 0.01
    allowed = {"w8a8": 0.06, "xint8": 0.15}.get(preset, 0.03)
    assert zoo.distance(quantized(x), edge_zoo.build(name)(x)) < allowed


def test_xint8_has_the_scales_of_fixed_point_hardware(tmp_path):
    fq.export(converted("unet", "xint8"), tmp_path / "m.onnx")
    graph, values = constants(tmp_path / "m.onnx")
    readers = {node.input[0]: node for node in graph.node}
    makers = {node.output[0]: node for node in graph.node}
    for node in graph.node:
        if node.op_type.endswith("Linear"):
            scale, *zero_point = (values[name] for name in node.input[1:])
            assert scale.shape == () and np.log2(scale) % 1 == 0
            assert all(own == 0 and own.dtype == np.int8 for own in zero_point)
            assert node.input[0] not in values or values[node.input[0]].dtype == np.int8
        elif node.op_type in ("Concat", "AveragePool", "MaxPool"):
            around = [*(makers[name] for name in node.input), readers[node.output[0]]]
            assert len({float(values[quantizer.input[1]]) for quantizer in around}) == 1


@pytest.mark.parametrize(("preset", "opset"), [("w8a8", 17), ("a16w8", 21)])
def test_weights_have_all_eight_bits_and_biases_the_scale_of_the_sums(preset, opset, tmp_path):
    fq.export(converted("unet", preset), tmp_path / "m.onnx")
    graph, values = constants(tmp_path / "m.onnx")
    assert onnx.load(tmp_path / "m.onnx").opset_import[0].version == opset
    makers = {node.output[0]: node for node in graph.node}
    for layer in (node for node in graph.node if node.op_type.startswith("Conv")):
        x, weight, bias = (makers[name].input for name in layer.input)
        assert values[weight[0]].dtype == np.int8 and abs(values[weight[0]].astype(int)).max() == 127
        assert values[bias[0]].dtype == np.int32
        np.testing.assert_allclose(values[bias[1]], values[x[1]] * values[weight[1]], rtol=1e-6)


def test_the_options_shape_the_file(tmp_path):
    quantized, path = converted("mobile"), tmp_path / "m.onnx"
    with pytest.warns(fq.FxQuantWarning, match=r"the file takes x \(1, 3, 16, 16\)"):
        fq.export(quantized, path)
    fq.export(quantized, path, input_shapes={"x": (2, 3, 19, 22)}, integer_io=True, opset=14)
    model = onnx.load(path)
    assert npu_rules.findings(path) == [] and model.opset_import[0].version == 14
    edges = [value.type.tensor_type for value in (*model.graph.input, *model.graph.output)]
    assert [[dim.dim_value for dim in edge.shape.dim] for edge in edges] == [[2, 3, 19, 22], [2, 10]]
    assert {edge.elem_type for edge in edges} == {onnx.TensorProto.UINT8}
    assert "Pad" not in [node.op_type for node in model.graph.node][:6]  # the convolution pads
    assert fq.evaluate(path, [torch.randn(5, 3, 19, 22)], quantized).sqnr_db > 40
    with pytest.warns(fq.FxQuantWarning, match="float operators to the CPU: HardSigmoid in wide"):
        fq.export(quantized, path, opset=13)


class Roots(nn.Sequential):
    def forward(self, x):
        return self[2](self[1](self[0](x).abs().sqrt()))


def test_what_stays_float_is_said_before_calibration_and_is_in_the_file(tmp_path):
    model, x = Roots(*(nn.Conv2d(3, 3, 1) for _ in range(3))), torch.randn(4, 3, 8, 8)
    prepared, said = export_kit.said(lambda: fq.prepare(model, config(exclude=["2"]), x))
    assert "sqrt (stays float" in said and "2 (stays float" in said
    with pytest.warns(fq.FxQuantWarning, match="float operators to the CPU: Conv in 2"):
        fq.export(fq.convert(fq.calibrate(prepared, [x])), tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("name", "preset", "cause"),
    [
        ("resnet", "w8a8-dynamic", "static 8- or 16-bit"),
        ("resnet", "fp8", "static 8- or 16-bit"),
        ("resnet", "w4a16", "no groups"),
        ("resnet", "w8a16", "weight-only"),
        ("llama", "w8a8", "language model"),
    ],
)
def test_other_schemes_are_refused_before_the_work(name, preset, cause):
    with pytest.raises(fq.ConfigError, match=cause):
        fq.prepare(zoo.model(name), config(preset), zoo.batch(name))


def test_a_model_for_another_target_is_refused_unless_it_has_every_range(quantized, tmp_path):
    with pytest.raises(fq.ExportError, match="target='npu'"):
        fq.export(quantized("resnet", "w8a8"), tmp_path / "m.onnx", "npu")
    fq.export(quantized("resnet", "xint8"), tmp_path / "m.onnx", "npu")
    assert npu_rules.findings(tmp_path / "m.onnx") == []


def test_a_saved_model_and_an_onnx_source_give_such_files_too(tmp_path):
    fq.save(converted("mixed"), tmp_path / "saved")
    fq.export(fq.load(tmp_path / "saved"), tmp_path / "loaded.onnx")
    assert npu_rules.findings(tmp_path / "loaded.onnx") == []
    x, source = edge_zoo.pictures("unet"), tmp_path / "float.onnx"
    torch.onnx.export(
        edge_zoo.build("unet"), (x,), source, dynamo=False, input_names=["x"], dynamic_axes={"x": [0]}
    )
    fq.export(fq.quantize(source, config(), [x]), tmp_path / "m.onnx")
    assert npu_rules.findings(tmp_path / "m.onnx") == []


def test_qualcomms_compiler_takes_each_graph_whole(tmp_path):
    if not (folder := os.environ.get("FXQUANT_QNN_PATH")):
        export_kit.absent("onnxruntime-qnn")
    paths = []
    for name, preset in itertools.product(edge_zoo.MODELS, ["w8a8", "a16w8"]):
        paths.append(
            fq.export(converted(name, preset), tmp_path / f"{name}-{preset}.onnx", verify=False).path
        )
    script = Path(__file__).parents[2] / "benchmarks" / "qnn_compile.py"
    run = subprocess.run(
        [sys.executable, script, *paths],
        env=os.environ | {"PYTHONPATH": folder},
        capture_output=True,
        text=True,
    )
    lines = [json.loads(line) for line in run.stdout.splitlines() if line.startswith("{")]
    assert [line["operators"] for line in lines] == [{"EPContext": 1}] * len(paths), run.stderr[-2000:]
