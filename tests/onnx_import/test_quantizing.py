"""Schemes, algorithms and rules on models from ONNX files."""

import dataclasses

import numpy as np
import onnx
import pytest
import torch
import zoo
from kit import Spec, config, events, plain, weights
from onnxruntime.quantization import CalibrationDataReader

import fxquant as fq

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
D = fq.Dtype
ROWS = {"qscheme": "per_channel", "ch_axis": 0}


def texts(kit):
    return [kit.text(seed=seed) for seed in range(4)]


def check_export(kit, model, quantized, arrays, bound):
    """The file is near the float model, and nearer still to the simulation."""
    path = kit.export(quantized)
    got = kit.run(path, arrays)[0]
    assert 0 < kit.error(got, kit.run(model, arrays)[0]) < bound
    assert kit.error(got, quantized(arrays)[0]) < max(bound / 2, 0.02)
    return path


def test_the_most_effort_distills_a_file(kit):
    model = kit.transformer()
    quantized = fq.quantize(model, fq.preset("w4a16", effort="max"), texts(kit))
    assert events(quantized, "distill") and not events(quantized, "distill", "fallback")
    check_export(kit, model, quantized, kit.text(2, 9), 0.25)


@pytest.mark.parametrize(
    ("scheme", "stored", "bound"),
    [
        ("w8a8", "INT8", 0.06),
        ("w8a8-dynamic", "INT8", 0.04),
        ("w8a16", "INT8", 0.03),
        ("w4a16", "UINT4", 0.25),
        (config(Spec(D.int8), Spec(D.uint8, is_dynamic=True)), "UINT8", 0.06),
        (config(Spec(D.int8, **ROWS), Spec(D.int16)), "INT8", 0.02),
        (config(Spec(D.int16), Spec(D.uint16), bias=Spec(D.int32)), "INT16", 1e-3),
        (config(Spec(D.int32), Spec(D.int32)), "INT32", 1e-3),
        (config(Spec(D.float16), Spec(D.float16)), "FLOAT16", 3e-3),
        (config(Spec(D.bfloat16), Spec(D.bfloat16)), "BFLOAT16", 2e-2),
    ],
)
def test_schemes(kit, scheme, stored, bound):
    model = kit.transformer()
    path = check_export(kit, model, fq.quantize(model, scheme, texts(kit)), kit.text(2, 9), bound)
    matrices = [
        t.data_type for t in onnx.load(path).graph.initializer if t.dims == [32, 32] and t.name[0] == "w"
    ]
    assert matrices == [onnx.TensorProto.DataType.Value(stored)] * 7


def test_power_of_two_scales(kit):
    spec, model = Spec(D.int8, scale_type="pof2"), kit.cnn()
    path = check_export(
        kit, model, fq.quantize(model, config(spec, spec, spec), [kit.images()]), kit.images(), 0.1
    )
    graph = onnx.load(path).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    scales = [stored[node.input[1]] for node in graph.node if node.op_type.endswith("uantizeLinear")]
    assert len(scales) > 10 and all(np.log2(scale) % 1 == 0 for scale in scales)


@pytest.mark.parametrize(
    ("algorithm", "subjects"),
    [
        ("smoothquant", ["/n1/n/Div -> /q/p/MatMul, /k/p/MatMul, /v/p/MatMul", "/v/p/MatMul -> /o/p/MatMul"]),
        ("awq", []),
        (fq.RotationConfig(r2=True), ["the stream into /n1/n/Div", "/v/p/MatMul -> /o/p/MatMul"]),
        ("cle", ["/v/p/MatMul -> /o/p/MatMul"]),
        ("bias_correction", ["/down/p/MatMul"]),
        ("gptq", ["/down/p/MatMul"]),
        ({"name": "adaround", "iterations": 20}, ["/down/p/MatMul"]),
        ({"name": "adaquant", "iterations": 20, "granularity": "block"}, ["/down/p/MatMul"]),
    ],
)
def test_algorithms_find_their_places(kit, algorithm, subjects):
    model = kit.transformer()
    quantized = fq.quantize(model, fq.preset("w8a8", algorithms=[algorithm]), texts(kit))
    changed = {
        e.subject for e in events(quantized, outcome="changed") if e.step not in ("freeze", "insert_qdq")
    }
    assert set(subjects) <= changed
    assert not [event for event in events(quantized) if "undone" in event.detail]
    check_export(kit, model, quantized, kit.text(2, 9), 0.08)


def test_onnx_runtime_fuses_the_files(kit):
    model = kit.cnn()
    quantized = fq.quantize(model, "w8a8", [kit.images(seed=seed) for seed in range(4)])
    kernels = kit.kernels(check_export(kit, model, quantized, kit.images(2, 20, 24), 0.05))
    assert kernels["QLinearConv"] == 4 and not kernels["Pad"] and not kernels["BatchNormalization"]
    kernels = kit.kernels(kit.export(fq.quantize(kit.transformer(), "w8a8-dynamic")))
    assert kernels["MatMulIntegerToFloat"] == 7 and not kernels["Erf"] and not kernels["ReduceMean"]


@pytest.mark.parametrize("scheme", ["w8a8", "w8a8-dynamic", "w4a16"])
@pytest.mark.parametrize("token", [0, -1])
def test_a_classifiers_last_layers_run_on_its_one_token(kit, scheme, token):
    model = kit.transformer()
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64(token), "token"))
    model.graph.node.append(onnx.helper.make_node("Gather", ["y", "token"], ["label"], axis=1))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("label", 1, ["batch", 32]))
    path = check_export(kit, model, fq.quantize(model, scheme, texts(kit)), kit.text(2, 9), 0.25)
    operators = [node.op_type for node in onnx.load(path).graph.node]
    assert "Slice" in operators[operators.index("Softmax") : operators.index("Gelu")]
    assert kit.kernels(path)["MatMulNBits" if scheme == "w4a16" else "MatMulIntegerToFloat"] == 7


def test_only_onnx_files_get_seven_bits_and_only_from_presets(kit):
    def largest(model, scheme, **options):
        layers = weights(fq.quantize(model, scheme, **options))
        return {codes.grid.highest for name, codes in layers.items() if "Gather" not in name}

    preset = fq.preset("w8a8-dynamic")
    assert largest(kit.transformer(), preset) == {63}
    assert largest(kit.transformer(), dataclasses.replace(preset, reduce_range_for_onnx=False)) == {127}
    assert largest(torch.nn.Linear(8, 8), preset, example_inputs=torch.randn(2, 8)) == {127}


def test_patterns_match_node_names(kit):
    model = kit.transformer()
    layers = weights(fq.quantize(model, plain("w8a16", exclude=["/q", "/k/p/MatMul", "*/do*"])))
    assert set(layers) == {"/e/Gather", *(f"/{name}/p/MatMul" for name in ("v", "o", "up", "y"))}
    with pytest.raises(fq.ConfigError, match="nearest are '/down/p/MatMul'"):
        fq.quantize(model, plain("w8a16", exclude=["/dwon/p/MatMul"]))
    by_type = fq.Config(layer_type_quant_config={"Gemm": fq.QuantizationConfig(weight=Spec(D.int8))})
    assert list(weights(fq.quantize(kit.cnn(), by_type))) == ["/y/Gemm"]


def test_padding_stays_out_of_the_ranges(kit):
    short, padded = kit.text(2, 5), kit.text(2, 9, seed=1)
    padded["ids"][:, :5], padded["attention_mask"][:, 5:] = short["ids"], 0
    results = [fq.quantize(kit.transformer(), plain("w8a8"), [batch])(short)[0] for batch in (short, padded)]
    assert torch.equal(*results)


def test_a_reader_and_names_of_any_characters(kit):
    model, name = kit.cnn(), "in put.1:0/'\n"
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    model.graph.output[0].name = model.graph.node[-1].output[0] = "self"

    class Reader(CalibrationDataReader):
        batches = iter([{name: kit.images(seed=seed)["x"]} for seed in range(2)])

        def get_next(self):
            return next(self.batches, None)

    quantized, arrays = fq.quantize(model, plain("w8a8"), Reader()), {name: kit.images()["x"]}
    check_export(kit, model, quantized, arrays, 0.05)
    assert torch.equal(quantized(**arrays)["self"], quantized(arrays[name])[0])


def voice(kit):
    """Like a speech model: it draws noise, and predicts how long its output is."""
    return kit.build(
        """g (float[n, 16] x, float[1] loudness) => (float[t, 16] y) {
        h = MatMul(x, w1) z = RandomNormalLike(h) zs = Mul(z, loudness) hz = Add(h, zs)
        a = Abs(hz) many = Mul(a, rate) total = ReduceSum<keepdims=0>(many) frames = Cast<to=7>(total)
        places = Range(zero, frames, one) s = Shape(x) n = Gather(s, zero) rows = Mod(places, n)
        picked = Gather(hz, rows) seq = Unsqueeze(picked, axes) r = GRU<hidden_size=16, clip=9.0>(seq, wg, wg)
        flat = Reshape(r, shape) y = MatMul(flat, w2) }""",
        w1=(16, 16),
        w2=(16, 16),
        wg=(1, 48, 16),
        rate=np.float32(3),
        zero=np.int64(0),
        one=np.int64(1),
        axes=[1],
        shape=[-1, 16],
    )


@pytest.mark.parametrize("algorithms", [None, ["gptq"], ["smoothquant", "bias_correction"]])
def test_random_operators_and_sizes_that_follow_the_data(kit, tmp_path, algorithms):
    model, random = voice(kit), np.random.default_rng(0)
    data = [
        {"x": random.normal(size=(8, 16)).astype("float32"), "loudness": np.float32([0.1])} for _ in range(5)
    ]
    with pytest.warns(fq.FxQuantWarning, match="RandomNormalLike stays as it is"):
        quantized = fq.quantize(model, fq.preset("w8a8", algorithms=algorithms), data)
    assert {"/z/RandomNormalLike", "/r/GRU", "wg"} <= {
        event.subject for event in fq.inspect(quantized).events
    }
    session, quiet = kit.session(kit.export(quantized, verify=True)), data[0] | {"loudness": np.float32([0])}
    assert not np.array_equal(*(session.run(None, data[0])[0][:9] for _ in range(2)))
    assert kit.error(session.run(None, quiet)[0][:50], kit.run(model, quiet)[0][:50]) < 0.1
    with pytest.raises(fq.ExportError):
        fq.save(quantized, tmp_path / "saved")


def float_operators(path):
    """The operators that take a float which is no DequantizeLinear's, or give one to anything but a Q."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    floats = {v.name for v in (*graph.value_info, *graph.input) if v.type.tensor_type.elem_type == 1}
    floats |= {tensor.name for tensor in graph.initializer if tensor.data_type == 1}
    exact = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    read = {
        name for node in graph.node if node.op_type not in ("QuantizeLinear", "Shape") for name in node.input
    }
    return [
        node.op_type
        for node in graph.node
        if not node.op_type.endswith(("uantizeLinear", "Shape"))
        and (
            floats & {*node.input[: 1 if node.op_type == "Resize" else None]} - exact
            or floats & read & {*node.output}
        )
    ]


@pytest.mark.parametrize("activations", [Spec(D.uint8), Spec(D.int8, scale_type="pof2"), Spec(D.uint16)])
def test_all_operators_leaves_no_float_in_a_cnn(kit, activations):
    model, scheme = kit.cnn(), config(Spec(D.int8, **ROWS), activations, all_operators=True)
    path = check_export(kit, model, fq.quantize(model, scheme, [kit.images()]), kit.images(), 0.1)
    # A signed grid cannot do a ReLU's work, so that stays behind its convolution, where NPUs fuse it.
    assert set(float_operators(path)) == ({"Conv", "Relu"} if activations.symmetric else set())


def test_all_operators_spares_masks_and_obeys_exclude(kit):
    model, padded = kit.transformer(), kit.text(3, 9)
    padded["attention_mask"][0, 3:] = 0
    quantized = fq.quantize(model, plain("w8a8", all_operators=True, exclude=["/r2"]), texts(kit))
    left = float_operators(check_export(kit, model, quantized, padded, 0.1))
    assert "Softmax" in left and not {"LayerNormalization", "Gelu", "Gemm", "Transpose"} & set(left)
    skipped = {event.subject: event.detail for event in events(quantized, "insert_observers", "skipped")}
    assert "mask" in skipped["add in /a/m/Add"] and "excluded" in skipped["add in /r2/Add"]


@pytest.mark.parametrize("name", ["resnet", "llama"])
def test_all_operators_on_pytorch_models(kit, name):
    model, data = zoo.model(name), zoo.data(name, count=2)
    quantized = fq.quantize(model, plain("w8a8", all_operators=True), data)
    assert zoo.distance(zoo.logits(quantized, data[0]), zoo.logits(model, data[0])) < 0.15
    assert fq.export(quantized, kit.export(quantized), verify=True).check.error < 0.08
    assert name == "llama" or not float_operators(kit.export(quantized))


def test_all_operators_needs_static_activations(kit):
    with pytest.raises(fq.ConfigError, match="static, per-tensor"):
        fq.quantize(kit.cnn(), fq.preset("w8a8-dynamic", all_operators=True))
    with pytest.raises(fq.ConfigError, match="holds only layers"):
        fq.preset("w8a8", all_operators=True, target="quark")
