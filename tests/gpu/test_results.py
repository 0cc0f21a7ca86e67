"""A quantized model moves to the device and back, and is saved, exported and measured from there."""

import copy
import functools
import io

import export_kit
import kit
import pytest
import torch
import transformers as hf
import zoo
from device_kit import CPU, ROWS, TEXT, Gated, build_llama, llama, on, output, quantize
from source_kit import snapshot
from torch import nn

import fxquant as fq
from fxquant.config.targets import get_target
from fxquant.models.module import program_modules

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
GREEDY = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
REWRITTEN = fq.preset("w4a16", algorithms=["smoothquant", fq.RotationConfig(r4=True)])


def branching():
    def forward(self, x):
        positions = lambda x: x + torch.arange(32, device=x.device)  # noqa: E731
        return self.layer(torch.cond(x.sum() > -1e4, positions, torch.neg, (x,)))

    return kit.Function(forward, layer=nn.Linear(32, 8))


MODELS = {
    "graph": (build_llama, REWRITTEN, TEXT, {}),
    "cache": (build_llama, kit.plain("w8a16", kv_cache="int8"), TEXT, {}),
    "eager": (build_llama, kit.eager(REWRITTEN), TEXT, {}),
    "eager experts": (
        lambda: zoo.build("mixtral"),
        kit.plain("w8a16", kv_cache="int8", eager=True),
        TEXT,
        {},
    ),
    "blocks": (build_llama, kit.plain("w4a16"), TEXT, {"regions": True}),
    "regions": (Gated, kit.plain("w8a16"), ROWS, {}),
    "cond": (branching, kit.plain("w8a16"), ROWS, {}),
}


@functools.cache
def converted(name):
    build, config, data, options = MODELS[name]
    if name in ("graph", "cache"):
        return quantize(llama(), config)
    return fq.quantize(build(), config, data, **options)


def assert_same(model, device, name):
    """As the model of this name does on the CPU."""
    batch, expected = MODELS[name][2][0], converted(name)
    assert zoo.distance(output(model, batch, device), output(expected, batch)) < 5e-3
    if isinstance(batch, dict):
        tokens = model.generate(batch["input_ids"].to(device), **GREEDY)
        assert torch.equal(tokens.cpu(), expected.generate(batch["input_ids"], **GREEDY))


@pytest.fixture
def lowering(device, monkeypatch):
    monkeypatch.setattr(type(get_target("gpu")), "device_type", device.type)


@pytest.mark.parametrize("name", MODELS)
def test_there_and_back(device, name):
    model = copy.deepcopy(converted(name))
    assert_same(model, CPU, name)  # whatever it works out on first use is for the CPU
    assert model.to(device) is model
    assert_same(model, device, name)
    assert_same(copy.deepcopy(model), device, name)
    assert_same(model.cpu(), CPU, name)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "eager experts"])
def test_saving_from_the_device_and_loading_onto_it(device, name, tmp_path):
    fq.save(copy.deepcopy(converted(name)).to(device), tmp_path / "ours", example_inputs=MODELS[name][2][0])
    if name not in ("eager", "blocks"):  # which are traced now, on the device's own code paths
        fq.save(converted(name), tmp_path / "theirs", example_inputs=MODELS[name][2][0])
        assert snapshot(tmp_path / "ours") == snapshot(tmp_path / "theirs")
    loaded = fq.load(tmp_path / "ours", model=Gated().to(device) if name == "regions" else None)
    if name != "regions":
        assert_same(loaded, CPU, name)
    assert_same(loaded.to(device), device, name)


@pytest.mark.parametrize("name", ["graph", "eager", "blocks"])
def test_pickles_and_state_dicts_cross_over(device, name):
    model, file = copy.deepcopy(converted(name)).to(device), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    assert_same(back := torch.load(file, map_location="cpu", weights_only=False), CPU, name)
    back.load_state_dict(model.state_dict())
    model.load_state_dict(back.state_dict())
    assert_same(back, CPU, name)
    assert_same(model, device, name)


@pytest.mark.parametrize("options", [{"eager": True}, {}])
def test_a_tied_weight_is_moved_and_copied_once(device, options):
    def size(model):
        storages = [
            x.untyped_storage() for run in program_modules(model) for x in run.program.weights.values()
        ]
        return sum({own.data_ptr(): own.nbytes() for own in storages}.values())

    config = kit.plain("gguf-q8_0", **options)
    model = fq.quantize(export_kit.build("llama"), config, TEXT, regions=None if options else True)
    assert size(model) == size(copy.deepcopy(model)) == size(model.to(device))


def test_the_models_own_python_follows(device):
    model, ids = copy.deepcopy(converted("graph")), zoo.tokens()
    expected = model.model(ids).last_hidden_state
    weight = model.model.layers[0].mlp.down_proj.weight.clone()
    model.to(device)
    assert zoo.distance(model.model(ids.to(device)).last_hidden_state.cpu(), expected) < 1e-3
    assert zoo.distance((model.model.layers[0].mlp.down_proj.weight + 0).cpu(), weight) < 1e-3


EXPORTS = [
    ("compressed-tensors", "w4a16", {}),
    ("compressed-tensors", "fp8", {"kv_cache": "fp8"}),
    ("compressed-tensors", "nvfp4", {"eager": True}),
    ("quark", "w8a8", {}),
    ("quark", "mxfp4", {}),
    ("gguf", "gguf-q4_1", {}),
    ("gguf", "gguf-q8_0", {"eager": True}),
    ("onnx", "w4a16", {}),
    ("onnx", "w8a8", {"kv_cache": "int8"}),
]


@pytest.mark.parametrize(("format", "preset", "options"), EXPORTS, ids=str)
def test_exports_are_the_cpus(device, format, preset, options, tmp_path):
    model = fq.quantize(export_kit.build("llama"), kit.plain(preset, target=format, **options), TEXT)
    results = {}
    for place in (CPU, device):
        (folder := tmp_path / place.type).mkdir()
        tokenizer = {} if format == "onnx" else {"tokenizer": export_kit.tokenizer()}
        results[place] = fq.export(model.to(place), folder / f"model.{format}", format, **tokenizer)
    assert snapshot(tmp_path / device.type) == snapshot(tmp_path / "cpu")


def test_a_convolutional_network_to_onnx_and_from_it(device, tmp_path):
    data = zoo.data("depthwise", 2)
    model = fq.quantize(zoo.build("depthwise").to(device), kit.plain("w8a8", all_operators=True), data)
    fq.export(model, tmp_path / "quantized.onnx")
    torch.onnx.export(zoo.model("depthwise"), data[0], tmp_path / "float.onnx", dynamo=False)
    imported = fq.quantize(tmp_path / "float.onnx", "w8a8", data, device=device).to(device)
    (got,) = imported(*on(device, data[0]))
    assert got.device == device and zoo.distance(got.cpu(), output(model, data[0], device)) < 0.1
    fq.export(imported, tmp_path / "again.onnx")


@pytest.mark.parametrize("name", ["graph", "eager", "blocks", "regions"])
@pytest.mark.parametrize("is_reference_there", [True, False])
def test_measuring(device, name, is_reference_there):
    build, _, data, _ = MODELS[name]
    model = copy.deepcopy(converted(name)).to(device)
    reference = build().to(device if is_reference_there else CPU)
    ours, theirs = (
        fq.evaluate(model, data, reference=reference),
        fq.evaluate(converted(name), data, reference=build()),
    )
    assert (ours.sqnr_db or ours.kl_divergence) == pytest.approx(
        theirs.sqnr_db or theirs.kl_divergence, rel=0.05
    )
    ours, theirs = fq.inspect(model, reference, data[:1]), fq.inspect(converted(name), build(), data[:1])
    assert ours.comparison.output_error == pytest.approx(theirs.comparison.output_error, rel=0.02)


def test_inspecting_activations_on_the_cpu_against_a_reference_that_is_not(device):
    model = kit.quantize(llama(), kit.plain("w8a8"), TEXT)
    assert str(fq.inspect(model, build_llama().to(device), on(device, TEXT[:1])))
    assert str(fq.inspect(model.to(device), build_llama().to(device), TEXT[:1]))


def test_planning_and_searching(device):
    model, candidates = build_llama().to(device), [kit.plain("w4a16"), kit.plain("w8a16")]
    assert str(fq.plan(model, "w4a16")) == str(fq.plan(llama(), "w4a16"))
    assert fq.search(model, candidates, TEXT, bits=6) == fq.search(llama(), candidates, TEXT, bits=6)


def test_from_pretrained(device, lowering, tmp_path):
    import fxquant.hf  # noqa: F401

    converted("cache").save_pretrained(tmp_path)
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=str(device))
    assert model.device == device
    assert zoo.distance(output(model, TEXT[0], device), output(converted("cache"), TEXT[0])) < 0.05


def test_the_compile_backend(device, lowering):
    model = Gated().to(device).eval()
    compiled = torch.compile(model, backend="fxquant", options={"config": "w8a16"})
    for x in (ROWS[0], ROWS[1][:, :5]):
        assert 0 < zoo.distance(output(compiled, x, device), output(model, x, device)) < 0.05


def test_the_compile_backend_leaves_tensors_where_the_model_does(device, lowering):
    def forward(self, x):
        y = self.layer(x.to(device) + torch.arange(32).to(device))
        return y, y.sum(-1).cpu()

    model = kit.Function(forward, layer=nn.Linear(32, 32)).to(device).eval()
    compiled = torch.compile(model, backend="fxquant", options={"config": "w8a16"})
    with torch.no_grad():
        for ours, theirs in zip(compiled(ROWS[0]), model(ROWS[0]), strict=True):
            assert ours.device == theirs.device and 0 < zoo.distance(ours.cpu(), theirs.cpu()) < 0.05
