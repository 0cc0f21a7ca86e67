"""Models that are several programs inside their own Python."""

import copy
import functools
import json
import pickle
import threading
import warnings

import export_kit
import kit
import onnxruntime
import pytest
import torch
import transformers as hf
import zoo
from torch import nn

import fxquant as fq
from fxquant.backends.saved.folder import sealed
from fxquant.regions import prepared as region_conversion
from fxquant.regions.module import runs_of

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
TOWER = zoo.ENCODER | {"num_hidden_layers": 1}


@functools.cache
def clip():
    torch.manual_seed(0)
    text = TOWER | {"vocab_size": zoo.VOCAB, "eos_token_id": 2, "bos_token_id": 1, "pad_token_id": 0}
    vision = TOWER | {"image_size": 32, "patch_size": 8}
    config = hf.CLIPConfig(text_config=text, vision_config=vision, projection_dim=32)
    return zoo.randomize(hf.CLIPModel(config)).eval()


def pairs(size=4, length=9, seed=0):
    return {"input_ids": zoo.tokens(size, length, seed), "pixel_values": zoo.images(size, seed=seed)[0]}


@functools.cache
def quantized_clip():
    return fq.quantize(clip(), "w8a8-dynamic", [pairs(seed=seed) for seed in range(4)])


@torch.no_grad()
def features(model):
    """Each tower by its own method, at other sizes than the example's and with padding."""
    mask = torch.ones(3, 14, dtype=torch.long)
    mask[0, 11:] = 0
    text = model.get_text_features(input_ids=zoo.tokens(3, 14, 7), attention_mask=mask)
    image = model.get_image_features(pixel_values=zoo.images(1, seed=7)[0])
    return [getattr(output, "pooler_output", output) for output in (text, image)]


def test_both_of_clips_towers_are_regions():
    quantized = quantized_clip()
    assert isinstance(quantized, hf.CLIPModel) and quantized.dtype is torch.float32
    assert set(runs_of(quantized)) == {"text_model", "vision_model", "text_projection", "visual_projection"}
    report = fq.inspect(quantized)
    linears = {name for name, module in clip().named_modules() if isinstance(module, nn.Linear)}
    assert linears <= {layer.name for layer in report.layers} and report.quantized_fraction > 0.95
    lowered = fq.lower(quantized)
    for ours, fast, theirs in zip(*map(features, (quantized, lowered, clip())), strict=True):
        assert 1e-4 < zoo.distance(ours, theirs) < 0.05 and zoo.distance(fast, ours) < 0.02
    assert {layer.runs_on for layer in fq.inspect(lowered).layers if layer.name in linears} == {"kernel"}


def test_regions_get_the_codes_of_one_graph():
    """The text tower alone could take groups of 64, and each pattern matches in one tower only."""
    config = kit.plain("w4a16", exclude=["text_model.*.fc1", "visual_projection"])
    apart, whole = (fq.quantize(clip(), config, [pairs()], regions=flag) for flag in (True, False))
    assert "visual_projection" not in runs_of(apart)
    assert kit.same_codes(apart, whole)


def test_clip_is_saved_and_loaded_without_being_given_its_class(tmp_path):
    fq.save(quantized_clip(), tmp_path)
    loaded = fq.load(tmp_path)
    assert isinstance(loaded, hf.CLIPModel)
    assert all(map(torch.equal, features(loaded), features(quantized_clip())))
    assert torch.equal(loaded(**pairs()).logits_per_image, quantized_clip()(**pairs()).logits_per_image)


def test_a_saved_config_cannot_name_code(tmp_path):
    fq.save(quantized_clip(), tmp_path)
    description = json.loads((tmp_path / "fxquant.json").read_text())
    description["metadata"]["hf_config"]["attn_implementation"] = "no_such_attention"
    (tmp_path / "fxquant.json").write_text(json.dumps(sealed(description)))
    assert all(map(torch.equal, features(fq.load(tmp_path)), features(quantized_clip())))
    description["metadata"]["hf_class"] = "pipeline"
    (tmp_path / "fxquant.json").write_text(json.dumps(sealed(description)))
    with pytest.raises(fq.LoadError, match="not part of transformers"):
        fq.load(tmp_path)


def test_clip_still_has_one_graph_for_onnx_and_for_the_report(tmp_path):
    quantized, batch = quantized_clip(), pairs(3, 6, 9)
    fq.export(quantized, tmp_path / "clip.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "clip.onnx")
    feed = batch | {"attention_mask": torch.ones_like(batch["input_ids"])}
    (got,) = session.run(["image_embeds"], {name: x.numpy() for name, x in feed.items()})
    assert zoo.distance(torch.from_numpy(got), quantized(**batch).image_embeds) < 0.02
    errors = {layer.name: layer.weight_error for layer in fq.inspect(quantized, clip(), [batch]).layers}
    assert 0 < errors["vision_model.encoder.layers.0.mlp.fc2"] < 0.05
    assert isinstance(quantized.graph_module, torch.fx.GraphModule)


class Gated(nn.Module):
    """The branch follows the values, so no graph holds `forward`."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64))
        self.usual = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 16))
        self.rare = nn.Linear(64, 16)
        self.gate = nn.Parameter(torch.ones(16))

    def forward(self, x):
        x = self.first(x.to(self.first[0].weight.dtype))
        return (self.rare(x) if x.abs().max() > 50 else self.usual(x)) * self.gate

    def embed(self, x):
        return self.first(x)

    def halfway(self, x):
        return self.first[0](x)


def gated():
    torch.manual_seed(0)
    return Gated().eval()


ROWS = list(torch.randn(8, 24, 32, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_a_branch_on_values_stays_python(scheme):
    model = gated()
    before = copy.deepcopy(model.state_dict())
    quantized, said = export_kit.said(fq.quantize, model, scheme, ROWS)
    assert (
        "3 traced regions" in said
        and "x.abs().max() > 50" in said
        and "no calibration batch reached it" in said
    )
    assert fq.inspect(quantized).quantized_fraction > 0.9
    limit = 0.04 if scheme == "w8a8" else 0.2
    for x in (ROWS[0], ROWS[1][:1]):
        assert 0 < zoo.error(quantized, model, x) < limit
        assert 0 < zoo.distance(quantized.embed(x), model.embed(x)) < limit
    if scheme == "w4a16":
        assert 0 < zoo.error(quantized, model, 1000 * ROWS[0]) < limit
    quantized.load_state_dict({name: x * (name != "gate") for name, x in quantized.state_dict().items()})
    assert type(model) is Gated and all(
        torch.equal(x, before[name]) for name, x in model.state_dict().items()
    )
    assert 0 < zoo.distance(quantized.halfway(ROWS[0]), model.halfway(ROWS[0])) < limit


def test_one_graph_can_be_demanded():
    with pytest.raises(fq.CaptureError, match="eager_mode"):
        fq.prepare(gated(), "w8a16", ROWS[0], regions=False)


@pytest.mark.parametrize("turns", [12, 1])
def test_solvers_see_what_each_region_is_given(turns, monkeypatch):
    monkeypatch.setattr(region_conversion, "_MOST_TURNS", turns)
    mixing = torch.randn(4, 32)
    data, model = [x[:, :4] @ mixing for x in ROWS], gated()
    solved, rounded = (fq.quantize(model, config, data[:6]) for config in ("w3a16", kit.plain("w3a16")))
    assert zoo.error(solved, model, data[7]) < 0.6 * zoo.error(rounded, model, data[7])


class Spoils(fq.Pass):
    """It moves only the output that the model ignores, or only the one that it uses."""

    name = "spoils"

    def __init__(self):
        self.errors = []

    def run(self, program, context):
        if len(program.results) == 2:
            forward = functools.partial(fq.ir.interpreter.run_program, program)
            for place in range(2):
                self.errors.append(
                    context.model_error(lambda x, p=place: [y * (i != p) for i, y in enumerate(forward(x))])
                )


def test_a_recipe_is_validated_on_the_models_output():
    heads = kit.Function(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(32, 8), b=nn.Linear(32, 8))
    model = kit.Function(lambda m, x: m.heads(x)[0] if x.sum() < 1e6 else x, heads=heads)
    probe = Spoils()
    fq.quantize(model, "w4a16", ROWS, pipeline=fq.pipeline("w4a16").insert(probe, after="best_recipe"))
    assert probe.errors == pytest.approx([1.0, 0.0], abs=1e-3)


def test_saving_copying_and_pickling(tmp_path):
    quantized = fq.quantize(gated(), "w8a8", ROWS)
    quantized.gate.mul_(2)
    fq.save(quantized, tmp_path)
    with pytest.raises(fq.LoadError, match="model=model"):
        fq.load(tmp_path)
    with pytest.raises(fq.LoadError, match="Gated"):
        fq.load(tmp_path, model=nn.Linear(2, 2))
    with torch.device("meta"):
        empty = Gated()
    lowered = fq.lower(quantized)
    for other in (
        fq.load(tmp_path, model=empty),
        copy.deepcopy(quantized),
        pickle.loads(pickle.dumps(quantized)),
    ):
        assert isinstance(other, Gated) and torch.equal(other(ROWS[0]), quantized(ROWS[0]))
    assert torch.equal(pickle.loads(pickle.dumps(lowered))(ROWS[0]), lowered(ROWS[0]))
    with pytest.raises(fq.InputError, match="dtypes are fixed"):
        quantized.half()
    assert quantized.gate.dtype is torch.float32
    with pytest.raises(fq.ExportError, match="needs one graph"):
        fq.export(quantized, tmp_path / "model.onnx")
    report = fq.inspect(lowered, gated(), ROWS[:2])
    assert "first.0" in str(report) and not hasattr(quantized, "graph_module")


def test_weights_that_stay_float_are_reported():
    inner = kit.Function(lambda m, x: m.fc(x), fc=nn.Linear(32, 32), unused=nn.Linear(32, 32))
    model = kit.Function(
        lambda m, x: m.inner(x) @ m.table if x.sum() < 1e6 else x, inner=inner, table=torch.randn(32, 32)
    )
    _, said = export_kit.said(fq.quantize, model, "w8a16", ROWS)
    assert "table (stays float" in said and "inner.unused.weight (stays float" in said


def test_towers_that_cannot_be_cut_apart_are_reported():
    model = copy.deepcopy(clip())
    model.lock = threading.Lock()
    quantized, said = export_kit.said(fq.quantize, model, "w8a16", [pairs()])
    assert "traced whole" in said and not quantized.program.regions and quantized.lock is model.lock


def test_a_closure_follows_the_copy_but_what_hides_the_float_modules_is_refused():
    inner = nn.Linear(32, 8)
    model = kit.Function(lambda _, x: inner(x) if x.sum() < 1e6 else x, fc=inner)
    lowered = fq.lower(fq.quantize(model, "w8a16", ROWS))
    assert (
        torch.equal(lowered(ROWS[0]), lowered.fc(ROWS[0])) and 0 < zoo.error(lowered, model, ROWS[0]) < 0.02
    )
    hidden = [inner]
    model = kit.Function(lambda _, x: hidden[0](x) if x.sum() < 1e6 else x, fc=inner)
    with pytest.raises(fq.CaptureError) as caught:
        fq.quantize(model, "w8a16", ROWS)
    assert "still calls the original" in caught.value.__notes__[0]


def test_regions_resume_from_their_own_checkpoints(tmp_path):
    first = fq.quantize(gated(), "w4a16", ROWS, work_dir=tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        second = fq.quantize(gated(), "w4a16", ROWS, work_dir=tmp_path)
    assert kit.same_codes(first, second) and not [w for w in caught if "another" in str(w.message)]


def _branch(module, args, output):
    return output if output.abs().max() < 1e6 else output.clamp(-1e6, 1e6)


@functools.cache
def branching_decoder():
    model = export_kit.build("llama")
    model.model.layers[0].register_forward_hook(_branch)
    return model


def test_a_decoder_that_does_not_trace_generates_and_exports(tmp_path):
    model, config = branching_decoder(), kit.plain("w8a16")
    quantized, whole = fq.quantize(model, config), fq.quantize(export_kit.model("llama"), config)
    assert "model.layers.0" in runs_of(quantized) and kit.same_codes(quantized, whole)
    assert fq.inspect(quantized).nbytes == pytest.approx(
        fq.inspect(whole).nbytes, rel=0.01
    )  # the head is still tied
    ids, mask = zoo.tokens(2, 8), torch.ones(2, 8, dtype=torch.long)
    mask[0, :3] = 0
    texts = [
        m.generate(ids, attention_mask=mask, max_new_tokens=6, do_sample=False)
        for m in (quantized, whole, fq.lower(quantized, round_activations=False))
    ]
    assert torch.equal(texts[0], texts[1]) and torch.equal(texts[0], texts[2])
    fq.export(quantized, tmp_path / "out", "compressed-tensors")
    assert zoo.error(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), quantized, ids) < 1e-4
    fq.save(quantized, tmp_path / "saved")
    with pytest.raises(fq.LoadError, match="model=model"):  # its class alone would lack the hook
        fq.load(tmp_path / "saved")
    assert zoo.error(fq.load(tmp_path / "saved", model=model), quantized, ids) == 0


def test_layers_that_servers_fuse_share_a_scale_across_regions():
    config = kit.plain("nvfp4", target="compressed-tensors")
    weights = kit.weights(fq.quantize(branching_decoder(), config, [export_kit.BATCH]))
    scales = [float(weights[f"model.layers.0.self_attn.{side}_proj"].params.outer_scale) for side in "qkvo"]
    assert scales[0] == scales[1] == scales[2] != scales[3]


def test_a_vision_language_model_calibrates_on_images_and_generates_from_one():
    vision = hf.CLIPVisionConfig(**zoo.ENCODER, image_size=32, patch_size=8)
    text = hf.LlamaConfig(**export_kit.SMALL)
    model = hf.LlavaForConditionalGeneration(
        hf.LlavaConfig(vision_config=vision, text_config=text, image_token_id=600)
    ).eval()
    chat = pairs(2, 24)
    chat["input_ids"][:, 2:18] = 600
    quantized = fq.quantize(model, fq.preset("w8a16", tower="same"), [chat])
    assert "model.vision_tower" in runs_of(quantized) and 0 < zoo.error(quantized, model, chat) < 0.03
    options = {
        "max_new_tokens": 3,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    answer = quantized.generate(**chat, **options)
    expected = zoo.logits(model, chat | {"input_ids": answer.sequences[:, :-1]})[:, -3:]
    assert zoo.distance(torch.stack(answer.logits, 1), expected) < 0.03
