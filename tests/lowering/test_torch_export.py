"""torch.export of a converted model, and the runtimes that take it from there."""

import json
import os
import subprocess
import sys
from pathlib import Path

import edge_zoo
import kit
import pytest
import torch
import zoo
from export_kit import absent
from torch import nn

import fxquant as fq


def operators(exported):
    return {str(node.target) for node in exported.graph.nodes if node.op == "call_function"}


def converted(name, preset="w8a8", **options):
    return fq.quantize(edge_zoo.build(name), kit.plain(preset, **options), [edge_zoo.pictures(name, 16)])


@pytest.mark.parametrize("strict", [False, True])
def test_it_has_the_float_models_names_and_pytorchs_quantizers(strict):
    quantized, x = converted("unet"), edge_zoo.pictures("unet", 3, seed=1)
    shapes = {"x": {0: torch.export.Dim.DYNAMIC}}
    exported = torch.export.export(quantized, (), {"x": x[:2]}, dynamic_shapes=shapes, strict=strict)
    assert exported.graph_signature.user_inputs == ("x",)
    assert {name.partition(".")[0] for name in operators(exported)} == {"aten", "quantized_decomposed"}
    assert "quantized_decomposed.dequantize_per_channel.default" in operators(exported)
    assert zoo.distance(exported.module()(x=x), quantized(x)) < 2e-3


@pytest.mark.parametrize(
    "preset",
    ["w8a8", "xint8", "a16w8", "bf16", "w8a8-dynamic", "w4a16", "fp8", "mxfp4", "nvfp4", "gguf-iq4_nl"],
)
def test_every_kind_of_grid_decomposes(preset):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)), torch.randn(16, 64)
    quantized = fq.quantize(model, kit.plain(preset), [x])
    exported = torch.export.export(quantized, (x,)).run_decompositions()
    assert not any("fxquant" in name for name in operators(exported))
    assert zoo.distance(exported.module()(x), quantized(x)) < 2e-3


def test_a_loaded_model_takes_its_arguments_by_name_too(tmp_path):
    fq.save(quantized := converted("mobile"), tmp_path)
    loaded, x = fq.load(tmp_path), edge_zoo.pictures("mobile", 3, seed=1)
    exported = torch.export.export(loaded, (x[:2],), dynamic_shapes={"x": {0: torch.export.Dim.DYNAMIC}})
    assert zoo.distance(exported.module()(x), quantized(x)) < 5e-3


def test_a_recurrence_keeps_our_operator_and_says_so():
    quantized, x = (
        fq.quantize(nn.GRU(8, 8), kit.plain("w8a16"), example_inputs=torch.randn(5, 2, 8)),
        torch.randn(5, 2, 8),
    )
    with pytest.warns(fq.FxQuantWarning, match="gru, so the exported program needs fxquant"):
        exported = torch.export.export(quantized, (x,))
    torch.testing.assert_close(exported.module()(x), quantized(x))


def test_an_aot_inductor_package_runs_without_fxquant(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 3))
    quantized = fq.quantize(model, kit.plain("w8a8"), [x := torch.randn(2, 3, 16, 16)])
    torch._inductor.aoti_compile_and_package(
        torch.export.export(quantized, (x,)), package_path=str(tmp_path / "m.pt2")
    )
    torch.save(x, tmp_path / "x")
    code = (
        "import sys, torch, torch._inductor.codecache; sys.modules['fxquant'] = None; "
        "torch.save(torch._inductor.aoti_load_package('m.pt2')(torch.load('x')), 'y')"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert zoo.distance(torch.load(tmp_path / "y"), quantized(x)) < 0.01


def test_xnnpack_takes_every_convolution_in_int8(tmp_path):
    if not (python := os.environ.get("FXQUANT_EXECUTORCH_PYTHON")):
        absent("executorch")
    x, paths, expected = edge_zoo.pictures("unet", 1, seed=1), [tmp_path / "0.pt2", tmp_path / "1.pt2"], []
    unet = edge_zoo.build("unet")
    unet.fourth[2] = nn.ReLU()  # XNNPACK mixes up the layout around its PReLU
    models = [converted("residual"), fq.quantize(unet, kit.plain("w8a8"), [edge_zoo.pictures("unet", 16)])]
    for quantized, path in zip(models, paths, strict=True):
        torch.export.save(torch.export.export(quantized, (x,)), path)
        expected.append(
            (quantized(x), sum(layer.kind.startswith("conv") for layer in fq.inspect(quantized).layers))
        )
    script = Path(__file__).parents[2] / "benchmarks" / "in_executorch.py"
    run = subprocess.run(
        [python, script, *paths], env=os.environ | {"PYTHONPATH": ""}, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-3000:]
    lines = [json.loads(line) for line in run.stdout.splitlines() if line.startswith("{")]
    for line, path, (outputs, convolutions) in zip(lines, paths, expected, strict=True):
        assert line["int8_convolutions"] == convolutions and "convolution" not in line["outside"]
        assert zoo.distance(torch.load(path.with_suffix(".result")), outputs) < 0.02
